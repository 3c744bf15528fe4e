"""Checks the arguments, but for the values of lengths, so that torch.compile can trace it.

No check depends on the rank, so ranks that make the same call raise the same error.
"""

import inspect
from typing import Any, NamedTuple

import torch
from torch import Tensor

from unattn.arguments.scalars import read_layout
from unattn.arguments.table import ARGUMENTS, Options
from unattn.errors import UnsupportedError
from unattn.fp8.module import Fp8
from unattn.frontend.attention import DEFAULTS, attention
from unattn.frontend.call import read_named_call
from unattn.frontend.tensors import check_tensor, read_lengths, read_qkv
from unattn.ops.lengths import count_entries
from unattn.ops.validate import check_integers, check_mask, check_qkv, with_gradient_needs
from unattn.problem import Inputs

_POSITIONAL = [name for name, x in inspect.signature(attention).parameters.items() if x.kind != x.KEYWORD_ONLY]
_REFUSALS = {argument.name: argument.unsharded for argument in ARGUMENTS}
ROWS_AND_COLUMNS = "its rows are this rank's, and its columns those of a whole sequence"


class ShardedCall(NamedTuple):
    shards: Inputs  # its lengths are those of whole sequences; a side that has none has no padding
    options: Options
    replicated: int
    is_exact: bool  # the lengths are those that `shard` was given
    is_contiguous: bool
    layout: str = "bshd"
    fp8: Fp8 | None = None


def read_sharded_call(
    args: tuple[Any, ...], kwargs: dict[str, Any], seqlens: Any, replicated: Any, is_contiguous: bool
) -> ShardedCall:
    given = _bind(args, kwargs)
    layout = read_layout("layout", given["layout"])
    query, key, value = read_qkv(given["query"], given["key"], given["value"], layout, False)
    check_qkv(query, key, value, layout)
    q_lens, kv_lens = _read_sides(query, key, seqlens, given["seqlens_Q"], given["seqlens_KV"])
    batch, entries = query.shape[0], count_lengths(q_lens, kv_lens)
    if seqlens is not None and entries != 1 and batch != 1:
        raise ValueError(
            f"seqlens must have one entry for a dense batch, got {entries} with a batch of {batch}; "
            "packed sequences need a batch of 1, and a right-padded batch takes seqlens_Q"
        )
    has_side_lengths = given["seqlens_Q"] is not None or given["seqlens_KV"] is not None
    _check_replicated(replicated, query, key, has_side_lengths or entries != 1)
    mask = given["attn_mask"]
    if mask is not None:
        _check_mask_rows(mask, query, entries)
    # The front end checks the rest as a call on the shard alone, for which only the number of lengths matters.
    local = {"query": query, "key": key, "value": value, "layout": "bshd", "attn_mask": None}
    local["seqlens_Q"] = None if entries == 1 else q_lens
    local["seqlens_KV"] = None if entries == 1 or given["seqlens_KV"] is None else kv_lens
    inputs, options, _ = read_named_call(given | local)
    inputs = Inputs(**{**inputs._asdict(), "mask": mask, "q_lens": q_lens, "kv_lens": kv_lens})
    options = options if mask is None else with_gradient_needs(inputs, options)
    return ShardedCall(inputs, options, replicated, seqlens is not None, is_contiguous, layout, given["fp8"])


def count_lengths(q_lens: Any, kv_lens: Any) -> int:
    """One stands for all the rows of a dense batch."""
    return 1 if q_lens is None and kv_lens is None else count_entries(kv_lens if q_lens is None else q_lens)


def read_dim(x: Any, dim: Any) -> int:
    check_tensor("x", x)
    if isinstance(dim, bool) or not isinstance(dim, int):
        raise TypeError(f"dim must be an int, got {dim!r}")
    if not -x.ndim <= dim < x.ndim:
        raise ValueError(f"dim must be an axis of x, whose shape is {tuple(x.shape)}, got {dim}")
    return dim % x.ndim


def check_fill(x: Tensor, fill: Any) -> None:
    if not isinstance(fill, (int, float)):
        raise TypeError(f"fill must be a number, got {fill!r}")
    if not (x.is_floating_point() or x.is_complex()):
        low, high = (0, 1) if x.dtype == torch.bool else (torch.iinfo(x.dtype).min, torch.iinfo(x.dtype).max)
        if not low <= fill <= high or fill != int(fill):
            raise ValueError(f"fill must be a value of x's {x.dtype}, got {fill}")


def read_host_lengths(name: str, lengths: Any) -> Tensor | list[int] | None:
    if isinstance(lengths, Tensor):
        if not lengths.is_cpu:
            raise ValueError(f"{name} must be on the host, got a tensor on {lengths.device}")
        check_integers(name, lengths, 1, lengths.device)
    return read_lengths(name, lengths)


def _bind(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """As `inspect.Signature.bind`, which not every supported torch can trace."""
    if len(args) > len(_POSITIONAL):
        raise TypeError(f"attention takes up to {len(_POSITIONAL)} positional arguments, got {len(args)}")
    given = {_POSITIONAL[index]: value for index, value in enumerate(args)}
    for name in kwargs:
        if name in given or name not in DEFAULTS:
            raise TypeError(f"got {'a repeated' if name in given else 'an unexpected'} keyword argument {name!r}")
    given = given | kwargs
    for name, value in given.items():
        reason, default = _REFUSALS[name], DEFAULTS[name]
        if reason and not (value is default or (isinstance(value, (int, float)) and value == default)):
            raise UnsupportedError(f"{name} must be {default} under context parallelism, got {value!r}: {reason}")
    return DEFAULTS | given


def _read_sides(query: Tensor, key: Tensor, seqlens: Any, q_lens: Any, kv_lens: Any) -> tuple[Any, Any]:
    if query.shape[0] != key.shape[0]:
        raise ValueError(f"query and key must have the same batch size, got {query.shape[0]} and {key.shape[0]}")
    if seqlens is not None and not (q_lens is None and kv_lens is None):
        raise ValueError("seqlens serves queries and keys alike, so give either it or seqlens_Q and seqlens_KV")
    name = "seqlens_Q" if seqlens is None else "seqlens"
    q_lens = read_host_lengths(name, q_lens if seqlens is None else seqlens)
    kv_lens = read_host_lengths("seqlens_KV", kv_lens)
    if q_lens is not None and kv_lens is None:
        if query.shape[1] != key.shape[1]:
            raise UnsupportedError(
                f"{name} alone is for self-attention, so key must have query's {query.shape[1]} tokens, "
                f"got {key.shape[1]}; give seqlens_Q and seqlens_KV"
            )
        return q_lens, q_lens
    if q_lens is not None and kv_lens is not None and count_entries(q_lens) != count_entries(kv_lens):
        raise ValueError(
            "seqlens_Q and seqlens_KV must have equally many entries, "
            f"got {count_entries(q_lens)} and {count_entries(kv_lens)}"
        )
    return q_lens, kv_lens


def _check_replicated(replicated: Any, query: Tensor, key: Tensor, has_other_lengths: bool) -> None:
    if isinstance(replicated, bool) or not isinstance(replicated, int):
        raise TypeError(f"replicated must be an int, got {replicated!r}")
    if not 0 <= replicated <= query.shape[1]:
        raise ValueError(f"replicated must be from 0 to query's {query.shape[1]} tokens, got {replicated}")
    if replicated and (has_other_lengths or query.shape[1] != key.shape[1]):
        raise UnsupportedError(
            "replicated is for self-attention in a dense batch, with at most one length in seqlens; "
            "hide any other padding with attn_mask"
        )


def _check_mask_rows(mask: Any, query: Tensor, entries: int) -> None:
    check_tensor("attn_mask", mask, query.device)
    batch, tokens, heads, _ = query.shape
    if entries != 1 and batch != 1:
        raise UnsupportedError(
            "context parallelism runs a right-padded batch as one packed row, over which attn_mask would be written "
            "out in full; give one length, and hide the padding in the mask"
        )
    try:
        check_mask(mask, (batch, heads, tokens, mask.shape[-1] if mask.ndim else 1), False, query.device)
    except ValueError as error:
        raise ValueError(f"{error}; {ROWS_AND_COLUMNS}") from None
