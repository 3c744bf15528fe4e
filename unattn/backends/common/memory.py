"""What torch's fused GPU kernels assume of a tensor's memory, and do not check."""

import torch
from torch import Tensor

from unattn.problem import Problem
from unattn.rounding import round_up

OFFSET_LIMIT = 2**31


def aligned(tensor: Tensor) -> Tensor:
    """A 4-D tensor, or a copy, whose last axis is dense and 16-byte aligned and whose batch rows fit 32-bit offsets."""
    batch_stride, second_stride, third_stride, last_stride = tensor.stride()
    _, second, third, _ = tensor.shape
    is_aligned = (tensor.data_ptr() | (batch_stride | second_stride | third_stride) * tensor.itemsize) % 16 == 0
    if last_stride == 1 and is_aligned and second * second_stride + third * third_stride < OFFSET_LIMIT:
        return tensor
    return fresh_copy(tensor)


def fresh_copy(tensor: Tensor) -> Tensor:
    # contiguous() would keep a misaligned pointer, and odd strides on axes of size 1.
    return tensor.clone(memory_format=torch.contiguous_format)


def size_refusals(problem: Problem) -> list[str]:
    # Backward passes hold the gradients of key and value for every query head.
    heads_kv = problem.heads if problem.backward else problem.heads_kv
    rows = max(problem.q.batch * problem.q.tokens * problem.heads, problem.kv.batch * problem.kv.tokens * heads_kv)
    elements = rows * max(problem.dim, problem.dim_v)
    return [f"takes tensors of under 2**31 elements, not {elements}"] if elements >= OFFSET_LIMIT else []


def accumulator_refusals(problem: Problem, rows: int) -> list[str]:
    """For a backward pass that sums the query's gradient in a buffer of `rows` tokens, padding included."""
    elements = rows * problem.heads * round_up(problem.dim, 32 if problem.dim <= 128 else 64)
    return [f"takes a backward workspace of under 2**31 elements, not {elements}"] if elements >= OFFSET_LIMIT else []
