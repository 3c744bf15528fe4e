"""Checks the arguments. No check depends on the rank, so ranks that make the same call raise the same error."""

import inspect
from typing import Any, NamedTuple

from torch import Tensor

from unattn.arguments.scalars import read_layout
from unattn.arguments.table import ARGUMENTS, Options
from unattn.distributed.sharding import Sharding
from unattn.errors import UnsupportedError
from unattn.fp8.module import Fp8
from unattn.frontend.attention import attention
from unattn.frontend.call import read_named_call
from unattn.frontend.tensors import check_tensor, read_lengths, read_qkv
from unattn.ops.library import are_plain
from unattn.ops.normalise import normalise, view_mask
from unattn.ops.validate import check_integers, check_mask, check_qkv
from unattn.problem import Inputs

_SIGNATURE = inspect.signature(attention)
_REFUSALS = {argument.name: argument.unsharded for argument in ARGUMENTS}


class ShardedCall(NamedTuple):
    shards: Inputs  # without lengths
    options: Options
    sharding: Sharding
    layout: str
    fp8: Fp8 | None


def read_sharded_call(args: tuple[Any, ...], kwargs: dict[str, Any], seqlens: Any, ranks: int) -> ShardedCall:
    bound = _SIGNATURE.bind(*args, **kwargs)
    _refuse_unsharded_options(bound.arguments)
    bound.apply_defaults()
    given = bound.arguments
    layout = read_layout("layout", given["layout"])
    query, key, value = read_qkv(given["query"], given["key"], given["value"], layout, False)
    check_qkv(query, key, value, layout)
    batch, tokens = query.shape[:2]
    if key.shape[:2] != (batch, tokens):
        raise UnsupportedError(
            "context parallelism is for self-attention, so key must have query's batch and tokens, "
            f"{(batch, tokens)}, got {tuple(key.shape[:2])}"
        )
    sharding = read_shard_lengths("query", tokens, seqlens, ranks)
    is_packed = len(sharding.lengths) != 1
    if is_packed and batch != 1:
        raise ValueError(
            f"seqlens must have one entry for a dense batch, got {len(sharding.lengths)} with a batch of {batch}; "
            "packed sequences need a batch of 1"
        )
    mask = None if given["attn_mask"] is None else _read_mask_rows(given["attn_mask"], query, sharding)
    # The front end checks the rest as a call on the shard alone. One column of the mask fits that call too.
    local = {
        "query": query,
        "key": key,
        "value": value,
        "layout": "bshd",
        "seqlens_Q": [2 * sharding.chunk(length) for length in sharding.lengths] if is_packed else None,
        "attn_mask": None if mask is None else mask[..., : min(1, tokens)],
    }
    inputs, options, _ = read_named_call(given | local)
    if not are_plain(inputs):
        raise TypeError("context parallelism takes plain tensors, got a meta tensor or a subclass such as DTensor")
    _, inputs = normalise(inputs._replace(mask=None), options)
    inputs = inputs._replace(mask=mask, q_offsets=None, kv_offsets=None)
    return ShardedCall(inputs, options, sharding, layout, given["fp8"])


def _refuse_unsharded_options(given: dict[str, Any]) -> None:
    for name, value in given.items():
        default = _SIGNATURE.parameters[name].default
        if (reason := _REFUSALS[name]) and not (
            value is default or (isinstance(value, (int, float)) and value == default)
        ):
            raise UnsupportedError(f"{name} must be {default} under context parallelism, got {value!r}: {reason}")


def _read_mask_rows(mask: Any, query: Tensor, sharding: Sharding) -> Tensor:
    check_tensor("attn_mask", mask, query.device)
    longest = max(sharding.lengths, default=0)
    if len(sharding.lengths) != 1 and mask.ndim:
        mask = mask[..., :longest]
    try:
        check_mask(mask, (query.shape[0], query.shape[2], query.shape[1], longest), False, query.device)
    except ValueError as error:
        raise ValueError(f"{error}; its rows are this rank's, and its columns those of a whole sequence") from None
    return view_mask(mask.resolve_neg(), mask.requires_grad)


def read_dim(x: Any, dim: Any) -> int:
    check_tensor("x", x)
    if isinstance(dim, bool) or not isinstance(dim, int):
        raise TypeError(f"dim must be an int, got {dim!r}")
    if not -x.ndim <= dim < x.ndim:
        raise ValueError(f"dim must be an axis of x, whose shape is {tuple(x.shape)}, got {dim}")
    return dim % x.ndim


def read_whole_lengths(tokens: int, seqlens: Any, ranks: int) -> Sharding:
    lengths = (tokens,) if seqlens is None else _read_seqlens(seqlens)
    if sum(lengths) != tokens:
        raise ValueError(f"seqlens must sum to the {tokens} tokens of x, got {sum(lengths)}")
    return Sharding(lengths, ranks)


def read_shard_lengths(name: str, tokens: int, seqlens: Any, ranks: int) -> Sharding:
    if seqlens is None and tokens % 2:
        raise ValueError(f"{name} must be a shard, which has an even number of tokens, got {tokens}")
    sharding = Sharding((tokens * ranks,) if seqlens is None else _read_seqlens(seqlens), ranks)
    if sharding.shard_tokens != tokens:
        raise ValueError(
            f"{name} must have the {sharding.shard_tokens} tokens that shard gives each of {ranks} ranks for these "
            f"seqlens, got {tokens}; seqlens holds the lengths of whole sequences"
        )
    return sharding


def _read_seqlens(seqlens: Any) -> tuple[int, ...]:
    if isinstance(seqlens, Tensor) and not seqlens.is_cpu:
        raise ValueError(f"seqlens must be on the host, got a tensor on {seqlens.device}")
    checked = read_lengths("seqlens", seqlens)
    if isinstance(checked, Tensor):
        check_integers("seqlens", checked, 1, checked.device)
    lengths = tuple(checked.tolist() if isinstance(checked, Tensor) else checked or ())
    if min(lengths, default=0) < 0:
        raise ValueError(f"seqlens must not be negative, got {min(lengths)}")
    return lengths
