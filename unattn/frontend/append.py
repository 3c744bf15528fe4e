"""`append_kv`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from unattn import _torch
from unattn.arguments.scalars import read_bound, read_flag, read_number
from unattn.frontend.tensors import check_tensor, read_lengths
from unattn.kernels.append import TENSORS, Append
from unattn.ops.append import run_append
from unattn.ops.append_checks import validate
from unattn.ops.autograd import PLAIN_TENSORS
from unattn.ops.lengths import Lengths
from unattn.problem import FLOAT8

_NAMES = (
    "key_cache", "value_cache", "key", "value", "query", "seqlens_KV", "cumulative_seqlen_Q", "page_table",
    "rotary[0]", "rotary[1]", "descale[0]", "descale[1]",
)  # fmt: skip
_REQUIRED = ("key_cache", "key", "seqlens_KV")
_PLAIN = {*PLAIN_TENSORS, type(None)}
_NO_DESCALES = (None, None, 1.0, 1.0)


def append_kv(
    key_cache: Tensor,
    value_cache: Tensor | None,
    key: Tensor,
    value: Tensor | None,
    seqlens_KV: Lengths,
    *,
    page_table: Tensor | None = None,
    cumulative_seqlen_Q: Lengths | None = None,
    query: Tensor | None = None,
    rotary: Sequence[Tensor] | None = None,
    rotary_interleaved: bool = False,
    rotary_offset: int = 0,
    descale: Sequence[Tensor | float | None] | None = None,
) -> Tensor | None:
    """Write new tokens into a KV cache, in place and in one launch. It is for inference.

    Args:
        key_cache, value_cache: `[n, S, Hkv, D]`, or `[pages, page_size, Hkv, D]` with `page_table`; any strides.
        key, value: `[n, new, Hkv, D]`, or `[tokens, Hkv, D]` with `cumulative_seqlen_Q`. For MLA both values are None.
        seqlens_KV: each sequence's length before the call, where its first new token goes. It is not changed.
        page_table: `[n, max_pages]`.
        cumulative_seqlen_Q: where each sequence's new tokens start, then where the last ones end.
        query: like `key`, with any number of heads, to be rotated with it.
        rotary: `(cos, sin)`, each `[positions, r / 2]`, to rotate `r` dims of `key` and `query` by their positions.
        rotary_interleaved: pair adjacent dims, not the two halves.
        rotary_offset: the first dim that is rotated.
        descale: `(k, v)`, each None, a number, or broadcasting to `[n, Hkv]`. A float8 cache stores `x / descale`.

    Returns:
        The rotated query, or None if none was given.
    """
    is_pair = isinstance(rotary, (tuple, list)) and len(rotary) == 2 and rotary[0] is not None and rotary[1] is not None
    if rotary is not None and not is_pair:
        raise TypeError(f"rotary must be a pair of tensors (cos, sin), got {type(rotary).__name__}")
    if type(rotary_offset) is not int or rotary_offset < 0:
        rotary_offset = read_bound("rotary_offset", rotary_offset) or 0
    call = Append._make((
        key_cache, value_cache, key, value, query, _as_tensor("seqlens_KV", seqlens_KV),
        _as_tensor("cumulative_seqlen_Q", cumulative_seqlen_Q), page_table, *(rotary or (None, None)),
        *(_NO_DESCALES if descale is None else _read_descales(descale, key_cache, value_cache)),
        read_flag("rotary_interleaved", rotary_interleaved), rotary_offset,
    ))  # fmt: skip
    _check_tensors(call)
    if _torch.is_traced() or key.is_meta or not _PLAIN.issuperset(map(type, call[:TENSORS])):
        validate(call)
        rotated = torch.ops.unattn.append_kv.default(*call)
    else:
        rotated = run_append(call)
    return query if rotary is None or query is None else rotated


def _as_tensor(name: str, lengths: Any) -> Any:
    if lengths is None or isinstance(lengths, Tensor):
        return lengths
    return torch.tensor(read_lengths(name, lengths), dtype=torch.int64, device="cpu")


def _read_descales(descale: Any, *caches: Any) -> tuple[Any, ...]:
    """Two tensors or Nones, then two numbers."""
    if not isinstance(descale, (tuple, list)) or len(descale) != 2:
        raise TypeError(f"descale must be a pair (k, v), got {descale!r}")
    fields: list[Any] = list(_NO_DESCALES)
    for index, (given, cache) in enumerate(zip(descale, caches, strict=True)):
        if given is None:
            continue
        if (dtype := getattr(cache, "dtype", None)) not in FLOAT8:
            raise ValueError(f"descale[{index}] is for a float8 {_NAMES[index]}, got {dtype}")
        if isinstance(given, Tensor):
            fields[index] = given
        else:
            fields[2 + index] = read_number(f"descale[{index}]", given)
            if given == 0:
                raise ValueError(f"descale[{index}] divides the new tokens, so it must not be 0")
    return tuple(fields)


def _check_tensors(call: Sequence[Any]) -> None:
    records, has_tangents = torch.is_grad_enabled(), _torch.is_forward_ad_active()
    for name, tensor in zip(_NAMES, call, strict=False):
        if tensor is None and name not in _REQUIRED:
            continue
        check_tensor(name, tensor)
        if (records and tensor.requires_grad) or (has_tangents and _has_tangent(tensor)):
            raise ValueError(
                f"append_kv is for inference, but {name} requires a derivative; call it under torch.no_grad(), "
                "or detach the inputs"
            )


def _has_tangent(tensor: Any) -> bool:
    return torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None
