"""Launches the backward pass: a kernel that prepares, the main one, and, if dq is not relayed, one that rounds it."""

import torch
from torch import Tensor

from unattn.device import describe_device
from unattn.kernels.hopper.operands import TokenMaps
from unattn.kernels.hopper.params import GRADIENTS, NO_DESCALES, RESULTS, address, pack_scalars
from unattn.kernels.hopper.program import SequenceParams, load_programs
from unattn.kernels.hopper.schedule import FREELY, plan_backward
from unattn.kernels.hopper.variants import backward_tilings, work_of
from unattn.problem import Gradients, Inputs, Outputs, Problem
from unattn.rounding import ceil_div


class Backward:
    """Everything about one problem's launches that its tensors do not change."""

    def __init__(self, problem: Problem) -> None:
        q, kv, device = problem.q, problem.kv, problem.device.index
        work, processors = work_of(problem, backward=True), describe_device(device).multiprocessors
        tilings = backward_tilings(work)
        launches, schedule = plan_backward(problem, tilings, processors)
        programs = load_programs(work, sum(tilings, ()), device)
        block_q, block_kv = launches[0].block_q, launches[0].block_kv
        self._problem, self._programs = problem, [programs[tiling] for tiling in launches]
        self._relays = schedule.dq_order != FREELY
        self._blocks = min(schedule.most_tiles(problem, kv), processors)
        self._shares_keys = schedule.splits > 1 or schedule.pack * problem.heads_kv < problem.heads
        self._query_map = TokenMaps(device, (q.batch, q.tokens, problem.heads, problem.dim), 2, block_q)
        self._grad_out_map = TokenMaps(device, (q.batch, q.tokens, problem.heads, problem.dim_v), 2, block_q)
        self._key_map = TokenMaps(device, (kv.batch, kv.tokens, problem.heads_kv, problem.dim), 2, block_kv)
        self._value_map = TokenMaps(device, (kv.batch, kv.tokens, problem.heads_kv, problem.dim_v), 2, block_kv)
        self._sequence_params = SequenceParams(problem, block_q)
        slots = q.tokens // block_q + problem.sequences + 2 if q.is_packed else ceil_div(q.tokens, block_q)
        self._scalars = pack_scalars(problem, schedule, kv, slots=slots)
        self._all_slots = q.batch * slots * problem.heads
        sums = schedule.sum_heads * slots or self._all_slots
        is_one_tile = self._relays and kv.tokens <= block_kv  # which then writes dq by itself
        self._sum_floats = 0 if is_one_tile else sums * block_q * work.dim
        self._statistics_floats = self._all_slots * block_q * 2
        self._sink_parts = (problem.heads, q.batch * slots * block_q // 16)

    def __call__(self, inputs: Inputs, outputs: Outputs, grad_out: Tensor, grad_lse: Tensor | None) -> Gradients:
        first = self._programs[0]
        stream = torch._C._cuda_getCurrentRawStream(self._problem.device.index)
        query_map, query = self._query_map(inputs.query)
        key_map, key = self._key_map(inputs.key)
        value_map, value = self._value_map(inputs.value)
        grad_out_map, grad_out = self._grad_out_map(grad_out)
        sequences, inputs = self._sequence_params(inputs)
        queue, _queue = first.queue(stream)
        grad_lse = None if grad_lse is None else grad_lse.contiguous()
        sinks = None if inputs.sinks is None else inputs.sinks.contiguous()
        out = outputs.out if outputs.out.data_ptr() % 16 == 0 else outputs.out.clone()

        scratch = query.new_empty(self._sum_floats + self._statistics_floats + 2 * self._all_slots, dtype=torch.float32)
        grad_sinks = None if sinks is None else sinks.new_empty(self._sink_parts)
        if self._shares_keys:
            dk, dv = key.new_zeros(key.shape, dtype=torch.float32), value.new_zeros(value.shape, dtype=torch.float32)
        else:
            dk, dv = key.new_empty(key.shape), value.new_empty(value.shape)

        results = RESULTS.pack(out.data_ptr(), outputs.lse.data_ptr(), queue, address(sinks), 0, 0, 0)
        opening = b"".join((query_map, key_map, value_map, grad_out_map, sequences, results))
        sources = (grad_out.data_ptr(), *grad_out.stride()[:3], address(grad_lse))
        statistics = scratch.data_ptr() + 4 * self._sum_floats
        scratches = (statistics, scratch.data_ptr(), statistics + 4 * self._statistics_floats)

        def params(*gradients: Tensor | None) -> bytes:
            section = GRADIENTS.pack(*sources, *scratches, *map(address, gradients))
            return opening + NO_DESCALES + section + self._scalars

        dq = query.new_empty(query.shape) if self._relays else None
        main_params = params(dq, dk, dv, grad_sinks)
        first.before.launch(self._all_slots, main_params, stream)
        for program in self._programs:
            program.main.launch(self._blocks, main_params, stream, early=program is first)
        if dq is None:
            dk, dv = dk.to(key.dtype), dv.to(value.dtype)  # before dq exists, to lower the peak of memory
            dq = query.new_empty(query.shape)
            first.after.launch(self._all_slots, params(dq, None, None, None), stream, early=True)
        del scratch  # before dk and dv are rounded, for the same reason
        grad_sinks = None if grad_sinks is None else grad_sinks.sum(1)
        return Gradients(dq, dk.to(key.dtype), dv.to(value.dtype), None, grad_sinks)
