"""`flex_attention`: torch's signature and meaning, on our dispatch."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from unattn.frontend.attention import attention
from unattn.frontend.max_scores import max_scores
from unattn.frontend.tensors import check_tensor
from unattn.problem import FLOAT8, out_dtype

_WHOLE = 1 << 30  # the block size of a BlockMask that torch accepts for any lengths


class _Blocks(NamedTuple):
    """What `attention` reads of a BlockMask."""

    kv_num_blocks: Tensor
    kv_indices: Tensor
    full_kv_num_blocks: Tensor | None
    full_kv_indices: Tensor | None
    BLOCK_SIZE: tuple[int, int]
    seq_lengths: tuple[int, int]
    mask_mod: Callable[..., Any]


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Any] | None = None,
    block_mask: Any = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Mapping[str, Any] | None = None,
    *,
    return_aux: Any = None,
) -> Any:
    """Stand in for `torch.nn.attention.flex_attention.flex_attention`. It needs no `torch.compile`.

    Args:
        query, key, value: `[batch, heads, tokens, dim]`; key and value may have a batch of 1.
        score_mod: `(score, b, h, q, kv)` -> the new score.
        block_mask: torch's `BlockMask`.
        scale: multiplies the dot products; `dim ** -0.5` by default.
        enable_gqa: let key and value have any number of heads that divides the query's.
        return_lse: return `(out, lse)`, where `lse` is `[batch, heads, tokens]`.
        kernel_options: these tune torch's kernels, and have no effect here.
        return_aux: torch's `AuxRequest`, to return `(out, AuxOutput)`. Its `max_scores` costs a slow second pass.
    """
    _check_tensors(query, key, value, enable_gqa)
    _check_options(block_mask, return_lse, kernel_options, return_aux)
    given_dtype, was_contiguous = query.dtype, query.is_contiguous()
    query, key, value = _in_one_dtype(query, key, value)
    key, value = _for_each_row(key, query), _for_each_row(value, query)
    blocks = None if block_mask is None else _fit_blocks(block_mask, query, key)
    options: dict[str, Any] = {"scale": scale, "layout": "bhsd", "score_mod": score_mod, "block_mask": blocks}

    needs_lse = bool(return_lse if return_aux is None else return_aux.lse)
    results: Any = attention(query, key, value, return_lse=needs_lse, **options)
    out, lse = (results[0], results[1].squeeze(3)) if needs_lse else (results, None)
    # torch lays the result out like the query, and callers rely on that when they `view` it.
    out = out.contiguous() if was_contiguous else out
    out = out.to(given_dtype) if given_dtype in FLOAT8 else out
    if return_aux is None:
        return (out, lse) if return_lse else out

    from torch.nn.attention.flex_attention import AuxOutput  # which imports Dynamo, as the caller's AuxRequest did

    return out, AuxOutput(lse, max_scores(query, key, value, **options) if return_aux.max_scores else None)


def _check_tensors(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> None:
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        check_tensor(name, tensor)
        if tensor.ndim != 4:
            raise ValueError(f"{name} must be [batch, heads, tokens, dim], got shape {tuple(tensor.shape)}")
        if not tensor.is_floating_point():
            raise TypeError(f"{name} must have a float dtype, got {tensor.dtype}")
        if tensor.shape[0] != query.shape[0] and tensor.shape[0] != 1:
            raise ValueError(f"{name} must have the query's batch, {query.shape[0]}, or 1; got {tensor.shape[0]}")
    if not enable_gqa and query.shape[1] != key.shape[1]:
        raise ValueError(
            f"query and key must have as many heads unless enable_gqa=True, got {query.shape[1]} and {key.shape[1]}"
        )


def _check_options(block_mask: Any, return_lse: bool, kernel_options: Any, return_aux: Any) -> None:
    if block_mask is not None and not hasattr(block_mask, "kv_num_blocks"):
        raise TypeError(f"block_mask must be torch's BlockMask or None, got {type(block_mask).__name__}")
    if kernel_options is not None and not isinstance(kernel_options, Mapping):
        raise TypeError(f"kernel_options must be a dict or None, got {type(kernel_options).__name__}")
    if return_aux is not None and not (hasattr(return_aux, "lse") and hasattr(return_aux, "max_scores")):
        raise TypeError(f"return_aux must be torch's AuxRequest or None, got {type(return_aux).__name__}")
    if return_aux is not None and return_lse:
        raise ValueError("return_lse must be False with return_aux; ask for it with AuxRequest(lse=True)")


def _in_one_dtype(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """torch computes in the query's dtype. `attention` reads float8 keys and values as they are, but only to infer."""
    trains = torch.is_grad_enabled() and (query.requires_grad or key.requires_grad or value.requires_grad)
    if key.dtype in FLOAT8 and value.dtype in FLOAT8 and not trains:
        return query, key, value
    dtype = out_dtype(query.dtype)
    return query.to(dtype), key.to(dtype), value.to(dtype)


def _for_each_row(tensor: Tensor, query: Tensor) -> Tensor:
    return tensor if tensor.shape[0] == query.shape[0] else tensor.expand(query.shape[0], -1, -1, -1)


def _fit_blocks(mask: Any, query: Tensor, key: Tensor) -> _Blocks:
    """torch's kernels count a mask's batch rows and heads modulo their numbers, so it may have more or fewer."""
    lists = [mask.kv_num_blocks, mask.kv_indices, mask.full_kv_num_blocks, mask.full_kv_indices]
    for axis in range(2 if mask.kv_indices.ndim == 4 else 0):
        own, needed = mask.kv_indices.shape[axis], query.shape[axis]
        if own > 1 and own != needed:
            chosen = torch.arange(needed, device=mask.kv_indices.device) % own
            lists = [None if each is None else each.index_select(axis, chosen) for each in lists]
    fits_any = mask.BLOCK_SIZE[0] == _WHOLE and mask.BLOCK_SIZE[1] == _WHOLE
    lengths = (query.shape[2], key.shape[2]) if fits_any else mask.seq_lengths
    return _Blocks(lists[0], lists[1], lists[2], lists[3], mask.BLOCK_SIZE, lengths, mask.mask_mod)
