"""Launches the backward pass: a kernel that prepares, the main one, and, if that does not write dq, one that does."""

import functools
import itertools
from typing import NamedTuple

import torch
from torch import Tensor

from unattn import _torch
from unattn.device import allocate, allocate_contiguous, contiguous_memory, describe_device
from unattn.kernels.captures import zero_capture_gradients
from unattn.kernels.cuda.driver import ALIGNMENT
from unattn.kernels.cuda.sm90.backward_schedule import plan_backward
from unattn.kernels.cuda.sm90.lists import ListFinder, plan_lists
from unattn.kernels.cuda.sm90.mask_gradient import finish_mask_gradient, start_mask_gradient
from unattn.kernels.cuda.sm90.operands import (
    Boxes,
    Layout,
    Strides,
    address_places,
    addressable,
    describe_captures,
    describe_grad_out,
    describe_inputs,
    layout_of,
    made_addressable,
)
from unattn.kernels.cuda.sm90.params import QUEUE_BYTES, Params, scheduled_params, word_of
from unattn.kernels.cuda.sm90.program import Program, load_programs
from unattn.kernels.cuda.sm90.schedule import UNORDERED, Schedule, with_rounded_lengths
from unattn.kernels.cuda.sm90.variants import backward_tilings, work_of
from unattn.kernels.cuda.source import Words
from unattn.problem import Gradients, Inputs, Outputs, Problem
from unattn.rounding import ceil_div

_GROUP_ROWS = 16  # of the sums of dq
_ROUNDED_IN_A_BLOCK = 2048  # of the sums of dk and dv
_QUERY, _KEY, _VALUE, _GRAD_OUT, _MASK = map(word_of, ("query", "key", "value", "grad_out", "mask"))
_OUT, _LSE, _GRAD_OUT_DATA, _GRAD_LSE = map(word_of, ("out", "lse", "grad_out_data", "grad_lse"))
_DQ, _DK, _DV, _GRAD_SINKS, _QUEUE = map(word_of, ("dq", "dk", "dv", "grad_sinks", "queue"))
_KEY_SUMS = word_of("key_sums")
_SCRATCH = tuple(map(word_of, ("dq_sums", "statistics", "dq_semaphores", "queue", "dq_sharers")))


class _Setup(NamedTuple):
    """What calls of about the same lengths share."""

    programs: list[Program]
    schedule: Schedule
    boxes: Boxes
    processors: int
    tile_dim: int
    statistics_bytes: int  # of a slot
    words: Words
    finder: ListFinder | None


def backward(
    problem: Problem, inputs: Inputs, outputs: Outputs, grad_out: Tensor, grad_lse: Tensor | None
) -> Gradients:
    out = outputs.out if outputs.out.data_ptr() % ALIGNMENT == 0 else outputs.out.clone()
    grad_lse = None if grad_lse is None else grad_lse.contiguous()
    launch = _bind(problem, layout_of(inputs), grad_out.stride())
    grads = None if launch is None else launch.run(inputs, out, outputs.lse, grad_out, grad_lse)
    if grads is None:
        inputs, grad_out = made_addressable(inputs), addressable(grad_out)
        launch = _bind(problem, layout_of(inputs), grad_out.stride())
        grads = None if launch is None else launch.run(inputs, out, outputs.lse, grad_out, grad_lse)
        assert grads is not None
    return grads


def prepare(problem: Problem) -> None:
    _setup(with_rounded_lengths(problem, backward=True))


@functools.lru_cache(maxsize=1024)
def _bind(problem: Problem, layout: Layout, grad_out_strides: Strides) -> "_Launch | None":
    """None if a tensor with these strides must be copied."""
    setup = _setup(with_rounded_lengths(problem, backward=True))
    words = setup.words[:]
    captures = describe_captures(words, problem, layout, backward=True)
    if captures is None or not describe_inputs(words, problem, layout, setup.boxes):
        return None
    if not describe_grad_out(words, problem, grad_out_strides, setup.boxes):
        return None
    return _Launch(problem, layout, setup, captures, words)


class _Launch:
    """Everything about a call but its addresses."""

    def __init__(self, problem: Problem, layout: Layout, setup: _Setup, captures: list[int], words: Words) -> None:
        self._programs, schedule, boxes, processors, tile_dim, statistics_bytes, _, self._finder = setup
        block_q, block_kv = boxes.mask_rows, schedule.tile_tokens
        self._problem, self._words, q, kv, p = problem, words, problem.q, problem.kv, Params.from_buffer(words)
        self._places = address_places(tuple([strides is not None for strides in layout]))
        self._captures = captures
        self._full_mask = _MASK if problem.mask is not None and problem.mask.shape[2] > 1 else _QUERY
        self._writes_dq = schedule.dq_order != UNORDERED
        self._blocks = min(schedule.most_tiles(problem, kv), processors)
        shares_keys = schedule.splits > 1 or schedule.pack * problem.heads_kv < problem.heads
        p.key_rows = kv.batch * kv.tokens * problem.heads_kv
        self._key_sums = shares_keys * p.key_rows * (problem.dim + problem.dim_v)
        self._dv_sums_start = 4 * p.key_rows * problem.dim

        # As first_slot and first_sum_group in csrc/ count them.
        tokens = schedule.grid.block.in_grid * block_q if schedule.grid else q.tokens
        p.slots = tokens // block_q + problem.sequences + 2 if q.is_packed else ceil_div(tokens, block_q)
        summed = (
            min(problem.sequences, kv.tokens // block_kv) if self._writes_dq and kv.is_packed else problem.sequences
        )
        p.sum_groups = ceil_div(tokens, _GROUP_ROWS) + (summed + 1 if q.is_packed else 0)
        if self._writes_dq and kv.longest <= block_kv:  # one tile then has all of a sequence's keys, and needs no sum
            p.kv.limit, p.sum_groups = min(p.kv.limit, block_kv), 0
        self._slots = q.batch * p.slots * problem.heads
        # The main kernel is launched early, so the stream does not order its use of a queue: each call has its own.
        sum_bytes = 4 * (schedule.sum_heads or q.batch * problem.heads) * p.sum_groups * _GROUP_ROWS * tile_dim
        sizes = (
            sum_bytes,
            statistics_bytes * self._slots,
            8 * self._slots,
            QUEUE_BYTES * len(self._programs),
            4 * self._slots * schedule.has_lists,
        )
        *starts, scratch_bytes = itertools.accumulate(sizes, initial=0)
        self._scratch_places, self._lists_start = list(zip(_SCRATCH, starts, strict=True)), scratch_bytes
        self._scratch_bytes = scratch_bytes + (self._finder.scratch_bytes if self._finder else 0)
        self._sink_parts = (problem.heads, q.batch * p.slots * block_q // _GROUP_ROWS)
        self._dq = contiguous_memory((q.batch, q.tokens, problem.heads, problem.dim))
        self._dk, self._dv = (
            contiguous_memory((kv.batch, kv.tokens, problem.heads_kv, dim)) for dim in (problem.dim, problem.dim_v)
        )

    def run(
        self, inputs: Inputs, out: Tensor, lse: Tensor, grad_out: Tensor, grad_lse: Tensor | None
    ) -> Gradients | None:
        """None if a tensor is misaligned."""
        words, device, dtype = self._words[:], self._problem.device, self._problem.dtype
        for word, index in self._places:
            words[word] = inputs[index].data_ptr()  # type: ignore[union-attr]
        words[_GRAD_OUT] = words[_GRAD_OUT_DATA] = grad_out.data_ptr()
        if (words[_QUERY] | words[_KEY] | words[_VALUE] | words[_GRAD_OUT] | words[self._full_mask]) % ALIGNMENT:
            return None
        words[_OUT], words[_LSE] = out.data_ptr(), lse.data_ptr()
        if grad_lse is not None:
            words[_GRAD_LSE] = grad_lse.data_ptr()
        scratch = allocate(device, (self._scratch_bytes,), (1,), torch.uint8)
        address = scratch.data_ptr()
        for word, start in self._scratch_places:
            words[word] = address + start

        key_sums = grad_sinks = None
        if self._key_sums:
            key_sums = allocate(device, (self._key_sums,), (1,), torch.float32)
            words[_DK] = words[_KEY_SUMS] = key_sums.data_ptr()
            words[_DV] = words[_DK] + self._dv_sums_start
        else:
            dk, dv = self._allocate_dk_and_dv(words)
        if self._writes_dq:
            dq = allocate(device, *self._dq, dtype)
            words[_DQ] = dq.data_ptr()
        if inputs.sinks is not None:
            grad_sinks = allocate_contiguous(device, self._sink_parts, torch.float32)
            words[_GRAD_SINKS] = grad_sinks.data_ptr()

        grad_captures = zero_capture_gradients(self._problem, inputs) if self._captures else None
        if self._captures:
            tensors = (*inputs.captures, *(x for x in grad_captures or () if x is not None))
            for word, tensor in zip(self._captures, tensors, strict=True):
                words[word] = tensor.data_ptr()

        first, finder = self._programs[0], self._finder
        grad_mask = start_mask_gradient(words, self._problem, finder is not None) if self._problem.mask_grad else None
        stream = _torch.current_stream(first.device)
        if finder:
            finder.launch(words, address + self._lists_start, stream)
        first.before.launch(self._slots, words, stream, early=finder is not None)
        for program in self._programs:
            # Launched early, a second one would take the multiprocessors that are to be left free.
            program.main.launch(self._blocks, words, stream, early=program is first or not self._problem.sm_margin)
            words[_QUEUE] += QUEUE_BYTES
        if self._writes_dq:
            del scratch  # this and the sums are freed early, to lower the peak of memory
        if key_sums is not None:
            dk, dv = self._allocate_dk_and_dv(words)
            blocks = ceil_div(self._key_sums, _ROUNDED_IN_A_BLOCK)
            first.round_key_sums.launch(blocks, words, stream, early=not self._problem.sm_margin)
            del key_sums
        if not self._writes_dq:
            dq = allocate(device, *self._dq, dtype)
            words[_DQ] = dq.data_ptr()
            first.after.launch(self._slots, words, stream, early=True)
        if grad_mask is not None:
            grad_mask = finish_mask_gradient(self._problem, grad_mask)
        return Gradients(dq, dk, dv, grad_mask, None if grad_sinks is None else grad_sinks.sum(1), grad_captures)

    def _allocate_dk_and_dv(self, words: Words) -> tuple[Tensor, Tensor]:
        device, dtype = self._problem.device, self._problem.dtype
        dk, dv = allocate(device, *self._dk, dtype), allocate(device, *self._dv, dtype)
        words[_DK], words[_DV] = dk.data_ptr(), dv.data_ptr()
        return dk, dv


@functools.lru_cache(maxsize=1024)
def _setup(problem: Problem) -> _Setup:
    device = problem.device.index
    work, processors = work_of(problem, backward=True), describe_device(device).multiprocessors - problem.sm_margin
    tilings = backward_tilings(work)
    launches, schedule = plan_backward(problem, tilings, processors)
    programs, block_q = load_programs(work, sum(tilings, ()), device), launches[0].block_q
    keys, queries = schedule.grid or (launches[0].block_kv, block_q)
    boxes, words = Boxes(queries, 1, keys, block_q), scheduled_params(problem, work, schedule, problem.kv)
    finder = plan_lists(words, problem, programs[launches[0]], launches[0], schedule, processors)
    in_order = [programs[tiling] for tiling in launches]
    return _Setup(in_order, schedule, boxes, processors, work.dim, launches[0].statistics_bytes, words, finder)
