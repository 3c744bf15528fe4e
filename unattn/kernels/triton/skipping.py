"""The host's half of skipping hidden tiles: which tiles share a list, room for the lists, and the finder's launch."""

from typing import Any

import torch

from unattn.device import Device, allocate_contiguous
from unattn.kernels.triton.arguments import NULL, Lists, ProgramMap
from unattn.kernels.triton.finder import BOUNDED_AT_ONCE
from unattn.kernels.triton.loader import load_compaction, load_finder
from unattn.kernels.triton.tiling import Tiles, multiprocessors
from unattn.kernels.triton.variant import Variant
from unattn.problem import Problem
from unattn.rounding import ceil_div

# Up to so many steps in a loop, a launch costs more than skipping could save. A key mask's ends are trimmed anyway.
FEW_STEPS, FEW_TRIMMED_STEPS = 4, 8
# The lists take no more memory than this, unless that leaves each fewer entries than the least.
MOST_BYTES, LEAST_CAPACITY = 128 << 20, 64
_PROGRAMS_PER_MULTIPROCESSOR = 8
_SHORTEST_READING_SPLIT = 4  # in tiles, where every block of a mask is read
_NO_LISTS = Lists(NULL, 1, 0, 0, 0)


class Finder:
    """Makes the `lists` argument for a kernel with those tiles and programs."""

    def __init__(
        self, problem: Problem, variant: Variant, device: Device, tiles: Tiles, programs: ProgramMap, holds_keys: bool
    ) -> None:
        steps = ceil_div(problem.q.longest, tiles.queries) if holds_keys else ceil_div(problem.kv.longest, tiles.keys)
        self._is_worthwhile = steps > (FEW_TRIMMED_STEPS if variant.trims_keys else FEW_STEPS)
        by_sequence, by_head = _mask_varies(problem, variant)
        batch = programs.lanes // problem.heads_kv
        self._count = (batch if by_sequence else 1) * (problem.heads_kv if by_head else 1) * programs.tiles
        capacity = min(steps, max(MOST_BYTES // (4 * self._count) - 1, LEAST_CAPACITY))
        self._fields = capacity, programs.tiles, int(by_sequence), int(by_head)
        self._device, self._size = problem.device, self._count * (capacity + 1)

        reads_every_block = variant.searches_mask and variant.mask != "keys"
        shortest = _SHORTEST_READING_SPLIT if reads_every_block else BOUNDED_AT_ONCE.value
        splits = min(_PROGRAMS_PER_MULTIPROCESSOR * multiprocessors(device) // self._count, steps // shortest)
        self._splits = max(splits, 1) if capacity == steps else 1  # splits need room for the hidden tiles too
        self._kernel = load_finder(variant, tiles, holds_keys, device, problem.device.index)
        self._compaction = load_compaction(device, problem.device.index)

    def __call__(self, call: tuple[Any, ...]) -> tuple[Any, ...]:
        if not self._is_worthwhile:
            return _NO_LISTS
        lists = allocate_contiguous(self._device, (self._size,), torch.int32), *self._fields
        self._kernel.launch(self._count, self._splits, call, lists, self._splits)
        if self._splits > 1:
            self._compaction.launch(self._count, 1, lists)
        return lists


def _mask_varies(problem: Problem, variant: Variant) -> tuple[bool, bool]:
    """Whether what is visible may differ between sequences, and between heads."""
    inputs = variant.functions.mask_inputs if variant.functions else frozenset()
    sequences, heads = problem.mask.shape[:2] if problem.mask and variant.searches_mask else (1, 1)
    has_lengths = problem.q.form != "dense" or problem.kv.form != "dense"
    return has_lengths or sequences > 1 or "b" in inputs, heads > 1 or "h" in inputs
