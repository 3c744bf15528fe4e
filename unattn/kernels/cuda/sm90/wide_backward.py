"""Launches the backward pass of wide heads: a kernel for delta, then one for each gradient."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from unattn import _torch
from unattn.device import allocate_contiguous, describe_device
from unattn.kernels.cuda.sm90.backward_schedule import plan_wide_backward
from unattn.kernels.cuda.sm90.lists import ListFinder, plan_lists
from unattn.kernels.cuda.sm90.operands import (
    Boxes,
    address_places,
    addressable,
    describe_captures,
    describe_grad_out,
    describe_inputs,
    layout_of,
    made_addressable,
)
from unattn.kernels.cuda.sm90.params import Params, scheduled_params
from unattn.kernels.cuda.sm90.program import Program, load_programs
from unattn.kernels.cuda.sm90.schedule import Schedule, with_rounded_lengths
from unattn.kernels.cuda.sm90.variants import WIDE_BACKWARD, holds_keys, work_of
from unattn.kernels.cuda.source import Words
from unattn.problem import Gradients, Inputs, Outputs, Problem
from unattn.rounding import ceil_div

_DELTA_ROWS = 4  # in a block of the first kernel


class _Pass(NamedTuple):
    program: Program
    schedule: Schedule
    boxes: Boxes
    blocks: int
    words: Words
    finder: ListFinder | None


def backward(
    problem: Problem, inputs: Inputs, outputs: Outputs, grad_out: Tensor, grad_lse: Tensor | None
) -> Gradients:
    inputs, out, grad_out = made_addressable(inputs), addressable(outputs.out), addressable(grad_out)
    grad_lse = None if grad_lse is None else grad_lse.contiguous()
    passes, layout, device = _setup(with_rounded_lengths(problem, backward=True)), layout_of(inputs), problem.device
    of_keys = passes[-1].schedule
    shares_keys = of_keys.splits > 1 or of_keys.pack * problem.heads_kv < problem.heads
    delta, dq = torch.empty_like(outputs.lse), allocate_contiguous(device, inputs.query.shape, problem.dtype)
    dk, dv = (
        x.new_zeros(x.shape, dtype=torch.float32) if shares_keys else allocate_contiguous(device, x.shape, x.dtype)
        for x in (inputs.key, inputs.value)
    )
    stream = _torch.current_stream(device.index)
    for number, (program, _, boxes, blocks, template, finder) in enumerate(passes):
        words = template[:]
        captures = describe_captures(words, problem, layout, backward=False)
        is_described = describe_inputs(words, problem, layout, boxes)
        is_described &= describe_grad_out(words, problem, grad_out.stride(), boxes)
        assert is_described and captures is not None
        for word, index in address_places(tuple(strides is not None for strides in layout)):
            words[word] = inputs[index].data_ptr()  # type: ignore[union-attr]
        for word, capture in zip(captures, inputs.captures or (), strict=True):
            words[word] = capture.data_ptr()
        p = Params.from_buffer(words)
        p.out, p.lse, p.statistics, p.dq, p.dk, p.dv = (x.data_ptr() for x in (out, outputs.lse, delta, dq, dk, dv))
        p.grad_out.map.address = p.grad_out_data = grad_out.data_ptr()
        p.grad_lse = 0 if grad_lse is None else grad_lse.data_ptr()
        p.queue, _queue = program.queue(stream)
        if number == 0:
            program.before.launch(ceil_div(delta.numel(), _DELTA_ROWS), words, stream)
        if finder:
            lists = allocate_contiguous(device, (finder.scratch_bytes,), torch.uint8)
            finder.launch(words, lists.data_ptr(), stream)
        program.main.launch(blocks, words, stream)
    return Gradients(dq, dk.to(problem.dtype), dv.to(problem.dtype))


def prepare(problem: Problem) -> None:
    _setup(with_rounded_lengths(problem, backward=True))


@functools.lru_cache(maxsize=256)
def _setup(problem: Problem) -> list[_Pass]:
    device = problem.device.index
    work, processors = work_of(problem, backward=True), describe_device(device).multiprocessors - problem.sm_margin
    of_queries, of_keys = plan_wide_backward(problem, WIDE_BACKWARD[0], processors)
    passes = []
    for tiling, program in load_programs(work, WIDE_BACKWARD, device).items():
        schedule, own = (of_keys, problem.kv) if holds_keys(tiling) else (of_queries, problem.q)
        queries, heads = (tiling.block_q, 1) if holds_keys(tiling) else (schedule.tile_tokens, schedule.pack)
        words, blocks = scheduled_params(problem, work, schedule, own), schedule.most_tiles(problem, own)
        finder = plan_lists(words, problem, program, tiling, schedule, processors)
        boxes = Boxes(queries, heads, tiling.block_kv, queries)
        passes.append(_Pass(program, schedule, boxes, min(blocks, processors), words, finder))
    return passes
