"""Launches the forward pass."""

import functools
import math
import operator
import struct
from typing import Any

import torch
from torch import Tensor

from unattn.device import describe_device
from unattn.kernels.hopper.operands import ALIGNMENT, TokenMaps
from unattn.kernels.hopper.params import (
    GRADIENTS,
    NO_DESCALES,
    NO_TOKEN_MAP,
    RESULTS,
    address,
    pack_descales,
    pack_scalars,
)
from unattn.kernels.hopper.program import SequenceParams, load_programs
from unattn.kernels.hopper.schedule import Schedule, plan_forward
from unattn.kernels.hopper.variants import forward_tilings, work_of
from unattn.problem import Bare, Inputs, Problem
from unattn.rounding import ceil_div

_ROWS_PER_COMBINING_BLOCK = 4


class Forward:
    """Everything about one problem's launch that its tensors do not change."""

    def __init__(self, problem: Problem) -> None:
        q, kv, device = problem.q, problem.kv, problem.device.index
        work, processors = work_of(problem, backward=False), describe_device(device).multiprocessors
        tilings = forward_tilings(work)
        tiling, schedule = plan_forward(problem, tilings, processors)
        self._problem, self._schedule, self._is_float8 = problem, schedule, work.is_float8
        self._program = load_programs(work, tilings, device)[tiling]
        tiles = schedule.most_tiles(problem, q)
        self._blocks = min(tiles, processors - schedule.idle_processors)
        self._needs_queue = tiles > self._blocks
        box = math.gcd(kv.tokens, tiling.block_kv) if kv.form == "paged" else tiling.block_kv
        query_shape, size = (q.batch, q.tokens, problem.heads, problem.dim), problem.dtype.itemsize
        self._query_map = TokenMaps(device, query_shape, size, schedule.tile_tokens, schedule.pack)
        self._key_map = TokenMaps(device, (kv.batch, kv.tokens, problem.heads_kv, problem.dim), size, box)
        self._value_map = TokenMaps(device, (kv.batch, kv.tokens, problem.heads_kv, problem.dim_v), size, box)
        self._sequence_params = SequenceParams(problem, tiling.block_q)
        self._out_shape = (q.batch, q.tokens, problem.heads, problem.dim_v)
        self._out_dtype = problem.out_dtype
        rows = q.batch * q.tokens * problem.heads
        partial_rows = schedule.splits * rows if schedule.splits > 1 else 0
        self._partial_floats = partial_rows * problem.dim_v
        self._mass_floats = 2 * (partial_rows or schedule.cuts * tiling.block_q)
        self._combining_blocks = ceil_div(rows, _ROWS_PER_COMBINING_BLOCK)
        self._box, self._usual_ending = box, _ending(problem, schedule, 0, box)

    def __call__(self, inputs: Inputs) -> tuple[Tensor, Tensor | None, Tensor | None]:
        problem, program = self._problem, self._program
        stream = torch._C._cuda_getCurrentRawStream(problem.device.index)
        query_map, query = self._query_map(inputs.query)
        key_map, _key = self._key_map(inputs.key)
        value_map, _value = self._value_map(inputs.value)
        sequences, inputs = self._sequence_params(inputs)
        queue, _queue = program.queue(stream) if self._needs_queue else (0, None)
        sinks = inputs.sinks if inputs.sinks is None else inputs.sinks.contiguous()

        out = query.new_empty(self._out_shape, dtype=self._out_dtype)
        lse = max_logit = None
        if problem.needs_lse:
            lse = query.new_empty((problem.q.batch, problem.heads, problem.q.tokens), dtype=torch.float32)
        if problem.max_logit:
            max_logit = query.new_full((problem.heads,), -math.inf, dtype=torch.float32)
        partials, _partials = self._new_partials(query)
        results = RESULTS.pack(out.data_ptr(), address(lse), queue, address(sinks), address(max_logit), *partials)
        table = inputs.page_table
        ending = self._usual_ending if table is None else _ending(problem, self._schedule, table.shape[1], self._box)
        descales = pack_descales(inputs) if self._is_float8 else NO_DESCALES
        self._launch(
            b"".join((query_map, key_map, value_map, NO_TOKEN_MAP, sequences, results, descales, ending)), stream
        )
        return out, lse, max_logit

    def bare(self, axes: tuple[int, ...]) -> Bare | None:
        """The same launch with a third of the host's work, if it needs nothing but query, key, value and output."""
        problem, sequences = self._problem, self._sequence_params.constant
        if not sequences or self._is_float8 or problem.sinks or problem.needs_lse or problem.max_logit:
            return None
        _, tokens, heads, dim = self._out_shape
        reorder = operator.itemgetter(*axes)
        out_layout = reorder(self._out_shape), reorder((tokens * heads * dim, heads * dim, dim, 1))
        maps, device = (self._query_map, self._key_map, self._value_map), problem.device.index
        middle, ending = NO_TOKEN_MAP + sequences, NO_DESCALES + self._usual_ending
        pack = struct.Struct(
            f"Q {len(NO_TOKEN_MAP) - 8}s " * 3 + f"{len(middle)}s {RESULTS.format} {len(ending)}s"
        ).pack

        known: tuple[Any, list[bytes] | None] = (), None

        def layouts_for(strides: tuple[tuple[int, ...], ...]) -> list[bytes] | None:
            nonlocal known
            layouts = [each.layout_for(reorder(given)) for each, given in zip(maps, strides, strict=True)]
            known = _, rest = strides, layouts if all(layouts) else None
            return rest

        def run(query: Tensor, key: Tensor, value: Tensor) -> Tensor | None:
            strides, (known_strides, rest) = (query.stride(), key.stride(), value.stride()), known
            if strides != known_strides:
                rest = layouts_for(strides)
            q, k, v = query.data_ptr(), key.data_ptr(), value.data_ptr()
            if rest is None or (q | k | v) % ALIGNMENT:
                return None
            stream, out = torch._C._cuda_getCurrentRawStream(device), query.new_empty_strided(*out_layout)
            queue, _queue = self._program.queue(stream) if self._needs_queue else (0, None)
            partials, _partials = self._new_partials(query)
            params = pack(q, rest[0], k, rest[1], v, rest[2], middle, out.data_ptr(), 0, queue, 0, 0, *partials, ending)
            self._launch(params, stream)
            return out

        return run

    def _new_partials(self, like: Tensor) -> tuple[tuple[int, int], Tensor | None]:
        """The addresses of the partial outputs and masses, and the tensor that holds both."""
        if not self._mass_floats:
            return (0, 0), None
        partials = like.new_empty(self._partial_floats + self._mass_floats, dtype=torch.float32)
        return (partials.data_ptr(), partials.data_ptr() + 4 * self._partial_floats), partials

    def _launch(self, params: bytes, stream: int) -> None:
        self._program.main.launch(self._blocks, params, stream)
        if self._schedule.splits > 1:
            self._program.after.launch(self._combining_blocks, params, stream, early=True)


@functools.lru_cache(maxsize=256)
def _ending(problem: Problem, schedule: Schedule, table_width: int, box_tokens: int) -> bytes:
    return bytes(GRADIENTS.size) + pack_scalars(problem, schedule, problem.q, table_width, box_tokens)
