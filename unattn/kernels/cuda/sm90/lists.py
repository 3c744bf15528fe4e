"""The host's half of csrc/common/find_blocks.cuh: room for a masked call's lists of blocks, and the two launches."""

import ctypes
import itertools
from typing import NamedTuple

from unattn.kernels.cuda.sm90.params import MOST_SORTED_TILES, Lists, Params, word_of
from unattn.kernels.cuda.sm90.program import Program
from unattn.kernels.cuda.sm90.schedule import Schedule, mask_varies
from unattn.kernels.cuda.sm90.variants import Tiling, holds_keys
from unattn.kernels.cuda.source import Words
from unattn.problem import Problem
from unattn.rounding import ceil_div, round_up

_LIST_HEAD_BYTES = 9 * ctypes.sizeof(ctypes.c_int32)


class ListFinder(NamedTuple):
    program: Program
    places: list[tuple[int, int]]  # the words of Params that point into the scratch, and where
    scratch_bytes: int
    finding_blocks: int
    sorting_blocks: int

    def launch(self, words: Words, scratch: int, stream: int) -> None:
        """The kernel after it must be launched early, since it waits for these."""
        for word, start in self.places:
            words[word] = scratch + start
        self.program.find_blocks.launch(self.finding_blocks, words, stream)
        if self.sorting_blocks:
            self.program.sort_tiles.launch(self.sorting_blocks, words, stream, early=True)


def plan_lists(
    words: Words, problem: Problem, program: Program, tiling: Tiling, schedule: Schedule, processors: int
) -> ListFinder | None:
    """Sets their sizes in Params."""
    if not schedule.has_lists:
        return None
    is_backward = holds_keys(tiling)
    own, other, block = (
        (problem.kv, problem.q, tiling.block_q) if is_backward else (problem.q, problem.kv, tiling.block_kv)
    )
    by_sequence, by_head = mask_varies(problem)
    lists = Params.from_buffer(words).lists
    lists.sequences = own.batch if by_sequence else 1
    lists.packs = problem.heads // schedule.pack if by_head else 1
    lists.tiles = ceil_div(own.tokens, schedule.tile_tokens) + (problem.sequences + 2 if own.is_packed else 0)
    lists.blocks, lists.processors = ceil_div(other.longest, block), processors
    units = lists.sequences * lists.packs
    count = units * lists.tiles
    # Neighbouring tiles share the work on a block's positions, if they are sure to be in one sequence.
    lists.tiles_at_once = 1 if own.is_packed else min(ceil_div(count, processors), 32 // tiling.consumers)
    is_sorted = (
        not own.is_packed
        and schedule.splits == 1
        and 1 < lists.tiles <= MOST_SORTED_TILES
        and schedule.most_tiles(problem, own) > processors
    )
    sizes = {"entries": 4 * count * lists.blocks, "heads": _LIST_HEAD_BYTES * count, "final_tiles": 4}
    sizes |= ({"order": 4 * count} if is_sorted else {}) | ({"listings": count * lists.blocks} if is_backward else {})
    *starts, end = itertools.accumulate((round_up(size, 16) for size in sizes.values()), initial=0)
    places = [(word_of("lists") + getattr(Lists, name).offset // 8, x) for name, x in zip(sizes, starts, strict=True)]
    return ListFinder(program, places, end, units * ceil_div(lists.tiles, lists.tiles_at_once), units * is_sorted)
