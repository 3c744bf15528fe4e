"""Fills in the results of the tokens that lie between sequences, without a pass over all the others."""

import triton
import triton.language as tl
from torch import Tensor

from unattn.kernels.triton.utility import early_launch

_PROGRAMS = 1024
_MOST_PER_GAP = 128
_BLOCK = 1024


def clear(first: Tensor, second: Tensor | None, lse: Tensor | None, offsets: Tensor, lens: Tensor | None) -> None:
    """`first` and `second` are contiguous [batch, tokens, heads, dim], and get 0; `lse` gets -inf."""
    batch, tokens, heads, _ = first.shape
    sequences = len(offsets) - 1
    gaps = 2 if lens is None else sequences + 1
    clear_kernel[gaps, min(max(_PROGRAMS // gaps, 1), _MOST_PER_GAP)](
        offsets, lens, first, second, lse, sequences, batch * tokens, tokens, heads,
        heads * first.shape[3], 0 if second is None else heads * second.shape[3],
        *((0, 0, 0) if lse is None else lse.stride()), BLOCK=_BLOCK, **early_launch(first.device),
    )  # fmt: skip


@triton.jit(do_not_specialize=["sequences", "total", "tokens", "batch_stride", "head_stride", "token_stride"])
def clear_kernel(
    offsets: tl.tensor, lens: tl.tensor, first: tl.tensor, second: tl.tensor, lse: tl.tensor, sequences: tl.tensor,
    total: tl.tensor, tokens: tl.tensor, heads: tl.tensor, first_width: tl.tensor, second_width: tl.tensor,
    batch_stride: tl.tensor, head_stride: tl.tensor, token_stride: tl.tensor, BLOCK: tl.constexpr,
    IS_EARLY: tl.constexpr,
) -> None:  # fmt: skip
    if IS_EARLY:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()
    gap = tl.program_id(0)  # the one before that sequence
    if lens is None:  # there are two: before the first sequence and after the last
        begin = tl.load(offsets + sequences)
    else:
        before = tl.maximum(gap - 1, 0)
        begin = tl.load(offsets + before) + tl.load(lens + before)
    begin = tl.where(gap == 0, 0, tl.maximum(begin, 0))
    end = tl.where(gap == tl.num_programs(0) - 1, total, tl.minimum(tl.load(offsets + gap), total))

    for token in range(begin + tl.program_id(1), end, tl.num_programs(1)):
        row = tl.cast(token, tl.int64)
        _fill(first + row * first_width, 1, first_width, 0.0, BLOCK)
        if second is not None:
            _fill(second + row * second_width, 1, second_width, 0.0, BLOCK)
        if lse is not None:
            start = lse + row // tokens * batch_stride + row % tokens * token_stride
            _fill(start, head_stride, heads, float("-inf"), BLOCK)


@triton.jit
def _fill(pointer: tl.tensor, stride: int, count: int, value: float, BLOCK: tl.constexpr) -> None:
    for start in range(0, count, BLOCK):
        index = start + tl.arange(0, BLOCK).to(tl.int64)
        tl.store(pointer + index * stride, value, index < count)
