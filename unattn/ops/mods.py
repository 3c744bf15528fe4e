"""Checks a call's functions against its sizes, and finds what the Problem holds of them."""

import functools
from collections.abc import Sequence

from torch import Tensor

from unattn.arguments.table import Options
from unattn.mods.graph import in_order
from unattn.mods.mods import Mods, mods_of
from unattn.ops.lengths import Sequences
from unattn.problem import UNBOUNDED, Inputs, Side, lse_dtype
from unattn.rounding import ceil_div


def describe_mods(
    inputs: Inputs, options: Options, leading: tuple[int, int], q: Side, kv: Side, can_take_band: bool
) -> tuple[Mods | None, tuple[int, int]]:
    """With the call's band, which takes in that of the mask if both are aligned top-left.

    `leading` are the numbers of sequences and heads.
    """
    captures: Sequence[Tensor] = inputs.captures or ()
    if options.block_shape:
        check_blocks(tuple(captures[0].shape), options.block_shape, leading, q, kv)
    mods = mods_of(options.tape, lse_dtype(inputs.query.dtype))
    if [x.ndim for x in captures] != list(mods.capture_axes) or [x.dtype for x in captures] != list(
        mods.capture_dtypes
    ):
        raise ValueError("this program's score_mod or mask_mod was recorded with tensors of other dtypes or ranks")
    if q.longest and kv.longest and leading[0] and (empty := [x for x in _indexed(mods) if not captures[x].numel()]):
        raise ValueError(f"score_mod or mask_mod indexes an empty tensor, of shape {tuple(captures[empty[0]].shape)}")
    band = options.left, options.right
    if can_take_band:
        band = tighter(band[0], mods.band[0]), tighter(band[1], mods.band[1])
    mods = mods_of(mods.tape, mods.score_dtype, differentiated_captures(mods, options), can_take_band)
    return mods if mods.score or mods.mask else None, band


def differentiated_captures(mods: Mods, options: Options) -> frozenset[int]:
    return frozenset(x for x in range(len(mods.capture_axes)) if options.capture_grads >> x & 1 and mods.score)


def fit_blocks(inputs: Inputs, block_shape: tuple[int, ...], q: Sequences, kv: Sequences) -> tuple[Side, Side]:
    """A block mask is a tighter bound on lengths that cannot be read."""
    assert inputs.captures is not None
    q_side, kv_side = (
        each.side._replace(longest=min(each.side.longest, blocks * size))
        if blocks > 1 and each.host_lens is None and each.side.form != "dense"
        else each.side
        for each, blocks, size in zip((q, kv), inputs.captures[0].shape[2:], block_shape, strict=False)
    )
    return q_side, kv_side


def check_blocks(
    shape: tuple[int, ...], block_shape: tuple[int, ...], leading: tuple[int, int], q: Side, kv: Side
) -> None:
    rows, columns, *lengths = block_shape
    is_dense = q.form == kv.form == "dense"
    if lengths and not is_dense:
        raise ValueError(
            "block_mask can be a BlockMask only without lengths or pages; give a bool tensor or a mask_mod"
        )
    if lengths and lengths != [q.tokens, kv.tokens]:
        raise ValueError(
            f"block_mask was made for {lengths[0]} queries and {lengths[1]} keys, got {q.tokens} and {kv.tokens}"
        )
    needed = (*leading, ceil_div(q.longest, rows), ceil_div(kv.longest, columns))
    may_exceed = (False, False, not is_dense or bool(lengths), not is_dense)
    broadcasts = (True, True, not lengths, not lengths)
    for size, least, is_free, can_be_one in zip(shape, needed, may_exceed, broadcasts, strict=True):
        if not (size == least or (size == 1 and can_be_one) or (size > least and is_free)):
            raise ValueError(
                f"block_mask must broadcast to [B, H, query blocks, key blocks] = {needed} "
                f"for blocks of {rows} x {columns}, got shape {shape}"
            )


@functools.lru_cache(maxsize=1024)
def _indexed(mods: Mods) -> frozenset[int]:
    """The captures that a kernel loads from."""
    graphs = [function.graph for function in (mods.score, mods.mask) if function and function.graph]
    return frozenset(each.value for each in in_order(graphs) if each.operation == "load")


def tighter(bound: int, other: int) -> int:
    return max(bound, other) if UNBOUNDED in (bound, other) else min(bound, other)
