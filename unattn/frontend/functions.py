"""Reads `score_mod`, `mask_mod`, `block_mask` and `block_size`."""

import numbers
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from unattn import _torch
from unattn.frontend.tensors import check_tensor
from unattn.kernels.triton.utility import runs_on, try_tabulate
from unattn.mods.trace import Functions

_HIDDEN, _PARTIAL, _FULL = range(3)  # in a table that is made from a BlockMask
_Lists = list[tuple[Tensor, Tensor]]  # the counts and the indices of each row's partial blocks, and of any full ones


def read_functions(
    query: Tensor, score_mod: Any, mask_mod: Any, block_mask: Any, block_size: Any
) -> tuple[Functions, tuple[int, ...]]:
    """With the option `block_shape`. A block mask joins the mask function, and is its first capture."""
    check_tensor("query", query)
    for argument, function in (("score_mod", score_mod), ("mask_mod", mask_mod)):
        if function is not None and not callable(function):
            raise TypeError(f"{argument} must be a function or None, got {type(function).__name__}")
    if block_mask is None:
        if block_size is not None:
            raise ValueError(f"block_size is the size of block_mask's blocks, but there is none; got {block_size!r}")
        return Functions(score_mod, mask_mod, None), ()
    table, block_shape, own_mask_mod = _read_block_mask(block_mask, block_size, query.device)
    mask_mod = _with_blocks(table, block_shape[0], block_shape[1], own_mask_mod, mask_mod)
    return Functions(score_mod, mask_mod, table), block_shape


def _read_block_mask(block_mask: Any, block_size: Any, device: torch.device) -> tuple[Tensor, tuple[int, ...], Any]:
    """A table with four axes, its `block_shape`, and the function for its partial blocks."""
    if isinstance(block_mask, Tensor):
        check_tensor("block_mask", block_mask, device)
        if block_mask.dtype != torch.bool:
            raise TypeError(
                f"block_mask must be a bool tensor (True is visible) or a BlockMask, got {block_mask.dtype}"
            )
        if block_mask.ndim > 4:
            raise ValueError(f"block_mask must broadcast to four axes, got shape {tuple(block_mask.shape)}")
        table = block_mask if block_mask.ndim == 4 else block_mask[(None,) * (4 - block_mask.ndim)]
        return table, _read_block_size(block_size), None
    if not hasattr(block_mask, "kv_num_blocks"):
        raise TypeError(f"block_mask must be a bool tensor or torch's BlockMask, got {type(block_mask).__name__}")
    size = _read_block_size(block_mask.BLOCK_SIZE)
    if block_size is not None and _read_block_size(block_size) != size:
        raise ValueError(f"block_size must be left out, or be the BlockMask's own, {size}; got {block_size!r}")
    lists, (queries, keys) = _read_lists(block_mask, device), block_mask.seq_lengths
    return _table_of(lists, (keys + size[1] - 1) // size[1]), (*size, queries, keys), block_mask.mask_mod


def _read_block_size(block_size: Any) -> tuple[int, ...]:
    sizes = tuple(block_size) if isinstance(block_size, (tuple, list)) else (block_size, block_size)
    if len(sizes) != 2 or any(isinstance(size, bool) or not isinstance(size, numbers.Integral) for size in sizes):
        raise TypeError(
            f"block_size must come with a block_mask tensor, as (rows, columns) or an int, got {block_size!r}"
        )
    if sizes[0] < 1 or sizes[1] < 1:
        raise ValueError(f"block_size must be positive, got {block_size!r}")
    return int(sizes[0]), int(sizes[1])


def _read_lists(block_mask: Any, device: torch.device) -> _Lists:
    lists = [(block_mask.kv_num_blocks, block_mask.kv_indices)]
    if block_mask.full_kv_num_blocks is not None:
        lists.append((block_mask.full_kv_num_blocks, block_mask.full_kv_indices))
    for counts, indices in lists:
        for tensor in (counts, indices):
            check_tensor("block_mask", tensor, device)
            if tensor.dtype not in (torch.int32, torch.int64):
                raise TypeError(f"block_mask's counts and indices must be int32 or int64, got {tensor.dtype}")
        if not (1 <= counts.ndim <= 3 and counts.shape == indices.shape[:-1] == lists[0][0].shape):
            shapes = [tuple(tensor.shape) for pair in lists for tensor in pair]
            raise ValueError(
                f"block_mask's counts must be [B, H, rows], and its indices [B, H, rows, n], got shapes {shapes}"
            )
    return [(counts.contiguous(), indices.contiguous()) for counts, indices in lists]


def _table_of(lists: _Lists, columns: int) -> Tensor:
    """An index that is out of range names no block. A block that is in both lists is full."""
    counts = lists[0][0]
    if not _torch.is_traced() and runs_on(counts.device) and all(type(x) is Tensor for pair in lists for x in pair):
        table = counts.new_empty((*(1,) * (3 - counts.ndim), *counts.shape, columns), dtype=torch.int8)
        if try_tabulate(table, *lists):
            return table
    table = counts.new_zeros((*counts.shape, columns + 1), dtype=torch.int8)  # the last column takes unused entries
    for kind, (counts, indices) in zip((_PARTIAL, _FULL), lists, strict=False):
        is_used = (torch.arange(indices.shape[-1], device=indices.device) < counts[..., None]) & (indices >= 0)
        table = table.scatter(-1, torch.where(is_used, indices.clamp(max=columns), columns).long(), kind)
    return table[(None,) * (4 - table.ndim)][..., :columns]


def _with_blocks(table: Tensor, rows: int, columns: int, own_mask_mod: Any, mask_mod: Any) -> Callable[..., Any]:
    def is_visible(b: Any, h: Any, q: Any, kv: Any) -> Any:
        # An index is clamped, so an axis of size 1 broadcasts. Heads that share a mask can share a tile too.
        visible = table[b, h if table.shape[1] > 1 else 0, q // rows, kv // columns]
        if own_mask_mod is not None:
            visible = (visible == _FULL) | ((visible != _HIDDEN) & own_mask_mod(b, h, q, kv))
        return visible if mask_mod is None else visible & mask_mod(b, h, q, kv)

    return is_visible
