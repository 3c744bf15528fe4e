"""The host's half of each pass."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from unattn.device import Device, allocate_contiguous
from unattn.kernels.launch import Launch
from unattn.kernels.triton.arguments import (
    NULL,
    CallArguments,
    can_launch,
    contiguous_strides,
    input_rows,
    row_strides,
    rows_of,
)
from unattn.kernels.triton.loader import Compiled, load
from unattn.kernels.triton.tiling import multiprocessors
from unattn.kernels.triton.variant import Variant
from unattn.problem import Gradients, Inputs, Outputs, Problem

WARPS_PER_MULTIPROCESSOR = 24  # in the whole grid: whole waves, whether 8 or 12 are resident


class ShortLaunch(Launch):
    def __init__(self, problem: Problem, inputs: Inputs, variant: Variant, device: Device) -> None:
        self._gpu, self._has_aligned_mask = problem.device.index, variant.mask == "aligned"
        self._kernel, self._call = load("forward", variant, device, self._gpu), CallArguments(problem, inputs, variant)
        self._grid = _grid(problem, self._kernel, device)
        self._strides = [row_strides(x) for x in (inputs.query, inputs.key, inputs.value)]
        self._out_strides = contiguous_strides(problem.q.tokens, problem.heads, problem.dim_v, problem.dtype.itemsize)

    def run(self, tensors: Sequence[Any], out: Tensor, lse: Tensor | None) -> bool:
        if not can_launch(self._gpu, tensors, self._has_aligned_mask):
            return False
        q_strides, k_strides, v_strides = self._strides
        self._kernel.launch(
            *self._grid, self._call(tensors), (tensors[0], *q_strides), (tensors[1], *k_strides),
            (tensors[2], *v_strides), (out, *self._out_strides), NULL if lse is None else lse,
        )  # fmt: skip
        return True


def backward(
    problem: Problem, inputs: Inputs, outputs: Outputs, grad_out: Tensor, grad_lse: Tensor | None, variant: Variant,
    device: Device,
) -> Gradients:  # fmt: skip
    kernel, qkv = load("backward", variant, device, problem.device.index), (inputs.query, inputs.key, inputs.value)
    grid, grads = _grid(problem, kernel, device), [x.new_empty(x.shape) for x in qkv]
    operands = *map(input_rows, (*qkv, grad_out, outputs.out)), outputs.lse
    call = CallArguments(problem, inputs, variant)(inputs)
    arguments = call, *operands, NULL if grad_lse is None else grad_lse.contiguous(), *map(rows_of, grads)
    if inputs.mask is None or not problem.mask_grad:
        kernel.launch(*grid, *arguments, NULL, NULL)
        return Gradients(*grads)
    planes, dtype = (grid[1], torch.float32) if variant.holds_mask else (problem.sequences, inputs.mask.dtype)
    parts = allocate_contiguous(problem.device, (planes, problem.heads, problem.q.tokens, problem.kv.tokens), dtype)
    kernel.launch(*grid, *arguments, *((NULL, parts) if variant.holds_mask else (parts, NULL)))
    return Gradients(*grads)._replace(mask=parts.sum_to_size(inputs.mask.shape).to(inputs.mask.dtype))


def _grid(problem: Problem, kernel: Compiled, device: Device) -> tuple[int, int]:
    programs = WARPS_PER_MULTIPROCESSOR * multiprocessors(device) // kernel.tiles.warps
    return problem.heads_kv, max(1, min(programs // problem.heads_kv, problem.sequences))
