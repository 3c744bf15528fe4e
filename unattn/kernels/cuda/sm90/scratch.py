"""A forward call's scratch memory: one allocation, with a part for each pointer in Params that needs one."""

import itertools
from typing import NamedTuple

from unattn.kernels.cuda.sm90.params import Balance, Params, word_of
from unattn.kernels.cuda.sm90.schedule import MOST_SPLITS, Schedule, reads_prefix_once
from unattn.kernels.cuda.sm90.variants import QueryTiling, Work
from unattn.kernels.cuda.source import Words
from unattn.problem import Problem
from unattn.rounding import ceil_div, round_up

_PIECE_BYTES, _MERGE_BYTES, _COUNTS_BYTES, _STATE_BYTES = 32, 24, 8, 8  # see csrc/common/piece.cuh
_SPLIT_WAVES = 4  # there is room for about so many waves of partial results
_COMBINING_ROWS, _COMBINING_WAVES = 4, 8  # in a block; and blocks on a processor, if the device counts the rows


class Scratch(NamedTuple):
    places: list[tuple[int, int]]  # the words of Params that point into it, and where
    size: int  # in bytes
    combining_blocks: int


def plan_scratch(
    words: Words, problem: Problem, work: Work, tiling: QueryTiling, schedule: Schedule, processors: int
) -> Scratch:
    """Sets its sizes in Params."""
    tokens, sizes = problem.q.batch * problem.q.tokens, {}
    partials = schedule.splits * tokens if schedule.splits > 1 else 0
    combining_blocks = partials and ceil_div(tokens * problem.heads, _COMBINING_ROWS)
    if schedule.is_balanced:
        packs, balance = problem.heads // schedule.pack, Params.from_buffer(words).balance
        partials = _most_partials(problem, schedule, ceil_div(_SPLIT_WAVES * processors, packs))
        pieces = schedule.most_tiles(problem, problem.q) // packs + partials
        balance.most_pieces, balance.most_partials, balance.processors = pieces, partials, processors
        own = {"pieces": _PIECE_BYTES * pieces, "merges": _MERGE_BYTES * tokens, "counts": _COUNTS_BYTES}
        sizes = {word_of("balance") + getattr(Balance, name).offset // 8: size for name, size in own.items()}
        sizes[word_of("queue")] = _COUNTS_BYTES
        combining_blocks = min(ceil_div(tokens * problem.heads, _COMBINING_ROWS), _COMBINING_WAVES * processors)
    merging_teams = 0 if schedule.team_sequences else schedule.teams
    rows = partials * problem.heads or 2 * merging_teams * problem.heads_kv * tiling.block_q
    sizes[word_of("partial_out")] = 4 * rows * problem.dim_v
    sizes[word_of("softmax_states")] = _STATE_BYTES * (rows or schedule.stream_k_tiles * tiling.block_q)
    if work.is_invariant and work.balances:
        sizes[word_of("carries")] = processors * tiling.block_q * 4 * (work.dim_v + 8)
    sizes = {word: round_up(size, 128) for word, size in sizes.items() if size}
    *starts, end = itertools.accumulate(sizes.values(), initial=0)
    return Scratch(list(zip(sizes, starts, strict=True)), end, combining_blocks)


def _most_partials(problem: Problem, schedule: Schedule, pieces: int) -> int:
    """In tokens. With too few, the device makes longer pieces."""
    tokens = problem.q.batch * problem.q.tokens
    if reads_prefix_once(problem):
        return min(MOST_SPLITS * tokens, pieces * schedule.tile_tokens + 2 * tokens)
    return min(MOST_SPLITS * tokens, pieces * min(schedule.tile_tokens, 2 * problem.q.longest))
