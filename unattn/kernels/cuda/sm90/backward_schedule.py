"""Chooses the tiling and the schedule of a backward pass."""

import math
from collections.abc import Sequence

from unattn.kernels.cuda.sm90.cost_model import (
    BYTES_PER_STEP,
    CACHED_BYTES,
    LAUNCH_OVERHEAD,
    TILE_OVERHEAD,
    divisors,
    duration,
    likely_loop,
    likely_tiles,
    splits_that_fill,
    stream_k_duration,
)
from unattn.kernels.cuda.sm90.forward_schedule import fullest_pack
from unattn.kernels.cuda.sm90.grid import cut_grid
from unattn.kernels.cuda.sm90.schedule import (
    ARRIVAL_ORDER,
    KEY_ORDER,
    WARPGROUP_ROWS,
    Schedule,
    has_even_loops,
    is_triangular,
    mask_varies,
    needs_lists,
)
from unattn.kernels.cuda.sm90.variants import (
    BackwardTiling,
    Launches,
    Tiling,
    WideTiling,
)
from unattn.mods.graph import in_order
from unattn.problem import Problem
from unattn.rounding import ceil_div

_SHORT_LOOP_TOKENS = 1152  # of a tile under a window of 1024
# From here on, wider blocks gain even if the last is half empty.
_LONG_LOOP_TOKENS, _LONG_FOLDING_LOOP_TOKENS = 768, 512
_BACKWARD_DRIFT = 0.07  # even a full last wave ends about this much of a loop apart
_LATE_TILE = 0.25  # so much of the last long tile of a causal call outlasts the others
_LONG_TILE_STEPS, _WIDEST_EVEN_ENDING = 64, 128
_STAGGERED_WAVES = 8  # with more, a slow tile counts for little
# Under a causal mask, tiles drift apart by a few steps for each head that they loop over. L2 covers that for short
# tiles, and for a few heads.
_CACHED_STEPS, _DRIFTING_HEADS = 192, 4


def plan_backward(problem: Problem, tilings: Sequence[Launches], processors: int) -> tuple[Launches, Schedule]:
    if problem.neighborhood:
        tiling, group = tilings[0][0], problem.heads // problem.heads_kv
        _, grid = cut_grid(problem.neighborhood, tiling.block_kv, tiling.block_q, True)
        return tilings[0], Schedule(group, tiling.block_kv, 1, 0, pack_outermost=True, grid=grid)
    launches = tilings[-1] if _suits_wide_blocks(problem, tilings[-1][0]) else tilings[0]
    return launches, _backward_schedule(problem, launches[0], processors)._replace(
        has_lists=needs_lists(problem, backward=True)
    )


def plan_wide_backward(problem: Problem, tiling: WideTiling, processors: int) -> tuple[Schedule, Schedule]:
    """For the tiles of queries, which make dq, and for those of keys."""
    has_lists, is_uneven = needs_lists(problem, backward=True), is_triangular(problem)
    common = Schedule(1, tiling.block_kv, 1, 3 * processors * is_uneven, has_lists=has_lists)
    pack, splits = problem.heads // problem.heads_kv, 1
    if not problem.deterministic:
        loop = likely_loop(problem, problem.q, tiling.block_kv, tiling.block_q)
        pack, splits = _share_keys(problem, tiling, loop, processors)
    query_pack = fullest_pack(problem, tiling.block_q)
    of_queries = common._replace(pack=query_pack, tile_tokens=tiling.block_q // query_pack)
    return of_queries, common._replace(pack=pack, splits=splits)


def _suits_wide_blocks(problem: Problem, wide: BackwardTiling) -> bool:
    tokens = likely_loop(problem, problem.q, wide.block_kv, 1)
    average = tokens / (1 + is_triangular(problem))
    if not wide.folds_statistics:
        return average >= _LONG_LOOP_TOKENS
    fills_last_block = problem.q.form == "dense" and -tokens % wide.block_q < wide.block_q // 2
    return fills_last_block or average >= _LONG_FOLDING_LOOP_TOKENS


def _backward_schedule(problem: Problem, tiling: BackwardTiling, processors: int) -> Schedule:
    is_uneven, is_in_key_order = is_triangular(problem) or needs_lists(problem, True), problem.deterministic
    loop = likely_loop(problem, problem.q, tiling.block_kv, tiling.block_q)
    group = problem.heads // problem.heads_kv
    pack, splits = (group, 1) if is_in_key_order else _share_keys(problem, tiling, loop, processors)
    # Tiles that share queries should start a step or two apart, or they wait for each other's dq. Putting other
    # heads between them does that, but every head in flight takes room in L2.
    starts_per_step = processors * (1 + is_uneven) / (pack * loop)
    interleaved = max(1, int(starts_per_step * (1 + is_in_key_order))) if splits == 1 else 1
    final_tiles = processors // (1 + problem.kv.is_packed) if is_uneven else 0
    if not is_in_key_order and _ends_evenly(problem, pack, loop):
        final_tiles *= 2
    # In key order, short tiles would run ahead of long ones only to wait for them.
    schedule = Schedule(pack, tiling.block_kv, splits, final_tiles, interleaved, not (is_in_key_order and is_uneven))
    tiles = schedule.most_tiles(problem, problem.kv)
    if (pack, splits) == (group, 1) and not is_in_key_order:
        whole = duration(problem, tiles, pack * loop, processors) + _BACKWARD_DRIFT * loop
        if _backward_stream_k_duration(problem, tiling, tiles, pack * loop, processors) < whole:
            schedule = schedule._replace(stream_k_tiles=processors)
    if not tiling.writes_dq:
        return schedule
    sum_heads = _heads_in_flight(problem, schedule, processors)
    if is_in_key_order:
        return schedule._replace(dq_order=KEY_ORDER, sum_heads=sum_heads)
    # The last to add to a block of dq has the most to do. Tiles that run in step would leave it all to one of them.
    queries_apart = loop * tiling.block_q / splits**2 / ceil_div(problem.kv.tokens, tiling.block_kv)
    is_cached = _are_cached(problem, min(tiles, processors) * queries_apart)
    staggers = has_even_loops(problem) and tiles <= _STAGGERED_WAVES * processors and is_cached
    return schedule._replace(dq_order=ARRIVAL_ORDER, sum_heads=sum_heads, staggers=staggers)


def _share_keys(problem: Problem, tiling: Tiling, loop: int, processors: int) -> tuple[int, int]:
    """The `pack` and `splits` of a backward pass."""
    group = problem.heads // problem.heads_kv
    per_head = likely_tiles(problem, problem.kv, tiling.block_kv)
    # Tiles that share keys add into float sums, which must be zeroed before and rounded after.
    summed_bytes = 14 * problem.kv.batch * problem.kv.tokens * problem.heads_kv * (problem.dim + problem.dim_v)

    def cost(choice: tuple[int, int]) -> float:
        pack, splits = choice
        count, steps = per_head * (problem.heads // pack) * splits, pack * ceil_div(loop, splits)
        is_late = is_triangular(problem) and not problem.kv.is_packed and not _ends_evenly(problem, pack, loop)
        late = _LATE_TILE * steps * (is_late and count > processors)
        if choice == (group, 1):
            evened = _backward_stream_k_duration(problem, tiling, count, steps, processors)
            return min(duration(problem, count, steps, processors) + late, evened)
        summing = 2 * LAUNCH_OVERHEAD + summed_bytes / BYTES_PER_STEP
        return duration(problem, count, steps + TILE_OVERHEAD, processors) + late + summing

    def is_cached(pack: int) -> bool:
        drifts = is_triangular(problem) and pack > _DRIFTING_HEADS * tiling.block_q // WARPGROUP_ROWS
        return not drifts or pack * loop <= _CACHED_STEPS

    most = 1 if needs_lists(problem, backward=True) and mask_varies(problem)[1] else group
    if _has_global_keys(problem):  # their tile must not outlast all the others, even if those are short
        most = min(most, max(1, per_head * problem.heads * _SHORT_LOOP_TOKENS // (tiling.block_q * processors * loop)))
    choices = [(pack, 1) for pack in divisors(group) if pack <= most and is_cached(pack)]
    choices += [(1, splits) for splits in splits_that_fill(per_head * problem.heads, loop, processors)]
    return min(choices, key=cost)


def _ends_evenly(problem: Problem, pack: int, loop: int) -> bool:
    """Whether the queue's final section gets two tiles for each processor, which keep all busy beside its longest.

    L2 holds the queries of that many only if each has one head of a moderate width.
    """
    is_long = is_triangular(problem) and not problem.kv.is_packed and loop >= _LONG_TILE_STEPS
    return is_long and pack == 1 and max(problem.dim, problem.dim_v) <= _WIDEST_EVEN_ENDING


def _has_global_keys(problem: Problem) -> bool:
    """Whether the mask shows some keys to every query, as it does attention sinks."""
    mask = problem.mods and problem.mods.mask
    alternatives = (
        [x for each in in_order([mask.graph]) if each.operation == "or" for x in each.operands]
        if mask and mask.graph
        else []
    )
    return any("kv" in each.inputs and "q" not in each.inputs for each in alternatives)


def _heads_in_flight(problem: Problem, schedule: Schedule, processors: int) -> int:
    """A generous count, or 0 if sums cannot be reused. A head's sum must go to one in a later section of the queue."""
    if not problem.q.form == problem.kv.form == "dense" or problem.shares_bias or _has_global_keys(problem):
        return 0
    tiles = ceil_div(problem.kv.tokens, schedule.tile_tokens) * schedule.splits
    longest_section = max(schedule.final_tiles // tiles + 1, schedule.interleaved) + schedule.interleaved - 1
    waves = 2 + (schedule.splits == 1) + is_triangular(problem)
    # A second part of stream-K comes up to two waves after its first, which may be anywhere in its section.
    delayed = schedule.interleaved if schedule.stream_k_tiles else 0
    heads = (longest_section + delayed + ceil_div(waves * processors, tiles)) * schedule.pack
    return heads if heads < problem.sequences * problem.heads else 0


def _backward_stream_k_duration(problem: Problem, tiling: Tiling, tiles: int, loop: int, processors: int) -> float:
    return (
        stream_k_duration(problem, tiles, loop, processors)
        if _are_cached(problem, loop * tiling.block_q) and not isinstance(tiling, WideTiling)
        else math.inf
    )


def _are_cached(problem: Problem, queries: float) -> bool:
    """With their output gradients and their float sums of dq."""
    return queries * (6 * problem.dim + 2 * problem.dim_v) <= CACHED_BYTES
