"""Launches the forward pass."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from unattn import _torch
from unattn.device import allocate, allocate_contiguous, describe_device
from unattn.kernels.cuda.driver import ALIGNMENT
from unattn.kernels.cuda.sm90.forward_schedule import plan_forward
from unattn.kernels.cuda.sm90.lists import ListFinder, plan_lists
from unattn.kernels.cuda.sm90.operands import (
    Boxes,
    Layout,
    address_places,
    describe_captures,
    describe_inputs,
    describe_tokens,
    layout_of,
    made_addressable,
)
from unattn.kernels.cuda.sm90.params import LONGEST, Params, scheduled_params, word_of
from unattn.kernels.cuda.sm90.program import Program, load_programs
from unattn.kernels.cuda.sm90.schedule import free_sides, reads_prefix_once, with_rounded_lengths
from unattn.kernels.cuda.sm90.scratch import Scratch, plan_scratch
from unattn.kernels.cuda.sm90.variants import forward_tilings, work_of
from unattn.kernels.cuda.source import Words
from unattn.kernels.launch import Launch
from unattn.problem import Inputs, Problem

_QUERY, _KEY, _VALUE, _MASK = map(word_of, ("query", "key", "value", "mask"))
_OUT, _LSE, _MAX_LOGIT, _QUEUE = map(word_of, ("out", "lse", "max_logit", "queue"))


class _Setup(NamedTuple):
    """What calls of about the same lengths share. Its counts hold for the longest of them."""

    program: Program
    boxes: Boxes
    words: Words
    blocks: int
    needs_queue: bool
    is_balanced: bool
    scratch: Scratch
    finder: ListFinder | None


def forward(problem: Problem, inputs: Inputs) -> tuple[Tensor, Tensor | None, Tensor | None]:
    device, (_, batch, tokens, _), heads = problem.device, problem.q, problem.heads
    out = allocate_contiguous(device, (batch, tokens, heads, problem.dim_v), problem.out_dtype)
    lse = allocate_contiguous(device, (batch, heads, tokens), torch.float32) if problem.needs_lse else None
    max_logit = out.new_full((heads,), -math.inf, dtype=torch.float32) if problem.max_logit else None
    launch = bind(problem, layout_of(inputs))
    if launch is None or not launch.run(inputs, out, lse, max_logit):
        inputs = made_addressable(inputs)
        launch = bind(problem, layout_of(inputs))
        has_run = launch is not None and launch.run(inputs, out, lse, max_logit)
        assert has_run
    return out, lse, max_logit


def prepare(problem: Problem) -> None:
    _setup(with_rounded_lengths(problem, backward=False))


@functools.lru_cache(maxsize=1024)
def bind(problem: Problem, layout: Layout) -> "_Launch | None":
    """None if a tensor with these strides must be copied."""
    rounded = with_rounded_lengths(problem, backward=False)
    setup = _setup(rounded)
    words = setup.words[:]
    captures = describe_captures(words, problem, layout, backward=False)
    if captures is None or not describe_inputs(words, problem, layout, setup.boxes):
        return None
    if setup.is_balanced and reads_prefix_once(rounded):
        Params.from_buffer(words).balance.prefix = min(problem.shared_prefix or 0, LONGEST)
    return _Launch(problem, setup, address_places(tuple([strides is not None for strides in layout])), captures, words)


class _Launch(Launch):
    def __init__(
        self, problem: Problem, setup: _Setup, places: list[tuple[int, int]], captures: list[int], words: Words
    ) -> None:
        self._problem, self._setup, self._places, self._words = problem, setup, places, words
        self._captures = captures
        self._full_mask = _MASK if problem.mask is not None and problem.mask.shape[2] > 1 else _QUERY

    @functools.cached_property
    def _free_sides(self) -> tuple[bool, bool]:
        return free_sides(self._problem, backward=False)

    def resized(self, query: Tensor, key: Tensor, value: Tensor) -> Launch | None:
        problem, (is_q_free, is_kv_free) = self._problem, self._free_sides
        q_tokens, kv_tokens = query.shape[1], key.shape[1]
        if not ((is_q_free or q_tokens == problem.q.tokens) and (is_kv_free or kv_tokens == problem.kv.tokens)):
            return None
        words, strides = self._words[:], (query.stride(), key.stride(), value.stride())
        if not describe_tokens(words, problem, q_tokens, kv_tokens, strides, self._setup.boxes):
            return None
        return _Launch(problem, self._setup, self._places, self._captures, words)

    def run(self, tensors: Sequence[Any], out: Tensor, lse: Tensor | None, max_logit: Tensor | None = None) -> bool:
        words = self._words[:]
        for word, index in self._places:
            words[word] = tensors[index].data_ptr()
        if (words[_QUERY] | words[_KEY] | words[_VALUE] | words[self._full_mask]) % ALIGNMENT:
            return False
        if self._captures:
            for word, capture in zip(self._captures, tensors[-1], strict=True):
                words[word] = capture.data_ptr()
        words[_OUT] = out.data_ptr()
        if lse is not None:
            words[_LSE] = lse.data_ptr()
        if max_logit is not None:
            words[_MAX_LOGIT] = max_logit.data_ptr()
        program, _, _, blocks, needs_queue, is_balanced, (places, size, combining_blocks), finder = self._setup
        stream = _torch.current_stream(program.device)
        if needs_queue:
            words[_QUEUE], _queue = program.queue(stream)
        if size or finder:
            scratch = allocate(
                self._problem.device, (size + finder.scratch_bytes if finder else size,), (1,), torch.uint8
            )
            address = scratch.data_ptr()
            for word, start in places:
                words[word] = address + start
            if finder:
                finder.launch(words, address + size, stream)
            if is_balanced:
                program.before.launch(1, words, stream)
        program.main.launch(blocks, words, stream, early=is_balanced or finder is not None)
        if combining_blocks:
            program.after.launch(combining_blocks, words, stream, early=True)
        return True


@functools.lru_cache(maxsize=1024)
def _setup(problem: Problem) -> _Setup:
    device, q, kv = problem.device.index, problem.q, problem.kv
    work, processors = work_of(problem, backward=False), describe_device(device).multiprocessors - problem.sm_margin
    tilings = forward_tilings(work)
    tiling, schedule = plan_forward(problem, tilings, processors)
    box_keys = math.gcd(kv.tokens, tiling.block_kv) if kv.form == "paged" else tiling.block_kv
    tiles, processors = schedule.most_tiles(problem, q), processors - schedule.idle_processors
    program, words = load_programs(work, tilings, device)[tiling], scheduled_params(problem, work, schedule, q)
    finder = plan_lists(words, problem, program, tiling, schedule, processors)
    queries, keys = schedule.grid or (schedule.tile_tokens, box_keys)
    decoding_blocks = schedule.teams * schedule.team_blocks(problem)
    return _Setup(
        program=program,
        boxes=Boxes(queries, schedule.pack, keys, schedule.tile_tokens),
        words=words,
        blocks=decoding_blocks or (processors if schedule.is_balanced else min(tiles, processors)),
        needs_queue=schedule.teams > 0 or (tiles > processors and not (schedule.is_balanced or schedule.is_static)),
        is_balanced=schedule.is_balanced,
        scratch=plan_scratch(words, problem, work, tiling, schedule, processors),
        finder=finder,
    )
