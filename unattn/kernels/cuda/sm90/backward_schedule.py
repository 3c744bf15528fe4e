"""Chooses the tiling and the schedule of a backward pass."""

from collections.abc import Sequence

from unattn.kernels.cuda.sm90.backward_cost import BackwardCost, are_cached
from unattn.kernels.cuda.sm90.cost_model import divisors, splits_that_fill
from unattn.kernels.cuda.sm90.forward_schedule import fullest_pack
from unattn.kernels.cuda.sm90.grid import cut_grid
from unattn.kernels.cuda.sm90.schedule import (
    ARRIVAL_ORDER,
    KEY_ORDER,
    Schedule,
    has_even_loops,
    is_triangular,
    mask_varies,
    needs_lists,
)
from unattn.kernels.cuda.sm90.variants import BackwardTiling, Launches, WideTiling
from unattn.mods.graph import in_order
from unattn.problem import Problem
from unattn.rounding import ceil_div

_SHORT_LOOP_TOKENS = 1152  # of a tile under a window of 1024
_LONG_LOOP_TOKENS = 768
_WORTH_SUMS = 1.02  # float sums of dk and dv take memory, so they must save some time
_LONG_TILE_STEPS, _WIDEST_EVEN_ENDING = 64, 128
_WIDEST_TOGETHER = 192
# Taking one head at a time, causal tiles drift apart by a few steps for each. L2 covers that for short tiles, and for
# a few heads.
_CACHED_STEPS, _DRIFTING_HEADS = 192, 4
_FEW_WAVES, _STAGGERED_WAVES = 2, 8  # with more than the latter, a slow tile counts for little


def plan_backward(problem: Problem, tilings: Sequence[Launches], processors: int) -> tuple[Launches, Schedule]:
    if problem.neighborhood:
        tiling, group = tilings[0][0], problem.heads // problem.heads_kv
        _, grid = cut_grid(problem.neighborhood, tiling.block_kv, tiling.block_q, True)
        return tilings[0], Schedule(group, tiling.block_kv, 1, 0, pack_outermost=True, grid=grid)
    costs = [BackwardCost(problem, launches[0], processors) for launches in tilings]
    if problem.dropout_p and costs[0].mean_loop * tilings[0][0].block_q < _LONG_LOOP_TOKENS:  # wide blocks gain less
        costs = costs[:1]
    options = [
        (*_share_keys(problem, launches[0], cost, processors), launches, cost)
        for launches, cost in zip(tilings, costs, strict=False)
    ]
    _, schedule, launches, cost = min(options, key=lambda option: option[0])
    schedule = _order_tiles(problem, schedule, cost, processors)
    return launches, _order_dq(problem, launches[0], schedule, cost, processors)


def plan_wide_backward(problem: Problem, tiling: WideTiling, processors: int) -> tuple[Schedule, Schedule]:
    """For the tiles of queries, which make dq, and for those of keys."""
    _, of_keys = _share_keys(problem, tiling, BackwardCost(problem, tiling, processors), processors)
    of_keys = of_keys._replace(final_tiles=3 * processors * is_triangular(problem))
    pack = fullest_pack(problem, tiling.block_q)
    return of_keys._replace(pack=pack, tile_tokens=tiling.block_q // pack, splits=1), of_keys


def _share_keys(
    problem: Problem, tiling: BackwardTiling | WideTiling, cost: BackwardCost, processors: int
) -> tuple[float, Schedule]:
    """The fastest `pack`, `splits` and `stream_k_tiles`, and their time."""
    group, has_lists = problem.heads // problem.heads_kv, needs_lists(problem, backward=True)
    whole, tiles = Schedule(group, tiling.block_kv, 1, 0, has_lists=has_lists), cost.tiles(1, 1)
    if problem.deterministic:
        return cost.with_whole_tiles(group, 1), whole
    most = 1 if has_lists and mask_varies(problem)[1] else group
    if _has_global_keys(problem):  # their tile must not outlast all the others, even if those are short
        most = min(most, max(1, tiles * _SHORT_LOOP_TOKENS // (tiling.block_q * processors * cost.longest_loop)))
    if is_triangular(problem) and not _takes_heads_together(problem):
        most = min(most, max(_DRIFTING_HEADS, _CACHED_STEPS // cost.longest_loop))
    choices = [(pack, 1) for pack in divisors(group) if pack <= most]
    choices += [(1, splits) for splits in splits_that_fill(tiles, cost.longest_loop, processors)]
    times = {each: cost.with_whole_tiles(*each) * (1 if each == (group, 1) else _WORTH_SUMS) for each in choices}
    (pack, splits), time = min(times.items(), key=lambda item: item[1])
    if most == group and (evened := cost.with_stream_k()) < time:
        return evened, whole._replace(stream_k_tiles=processors)
    return time, whole._replace(pack=pack, splits=splits)


def _order_tiles(problem: Problem, schedule: Schedule, cost: BackwardCost, processors: int) -> Schedule:
    """In the queue, and the heads within each."""
    pack, is_uneven = schedule.pack, is_triangular(problem) or schedule.has_lists
    # Tiles that share queries should start a step or two apart, or they wait for each other's dq. Putting other
    # heads between them does that, but every head in flight takes room in L2.
    starts_per_step = processors * (1 + is_uneven) / (pack * cost.longest_loop)
    interleaved = max(1, int(starts_per_step * (1 + problem.deterministic))) if schedule.splits == 1 else 1
    final_tiles = processors // (1 + (problem.kv.is_packed and pack > 1)) if is_uneven else 0
    if not problem.deterministic and _ends_evenly(problem, schedule, cost, processors):
        final_tiles = 2 * processors
    pack_outermost = pack == 1 or not _takes_heads_together(problem)
    return schedule._replace(final_tiles=final_tiles, interleaved=interleaved, pack_outermost=pack_outermost)


def _takes_heads_together(problem: Problem) -> bool:
    """Whether a tile takes all its heads at each block of queries.

    Taking one head at a time, a causal call's short tiles run ahead of its long ones. They then share less through L2,
    and in key order they must wait. But a mask function may leave only a window, where that way is faster, and a
    captured tensor's gradient stays in registers only while the head stays the same.
    """
    is_plain = not problem.mods and max(problem.dim, problem.dim_v) <= _WIDEST_TOGETHER
    return is_triangular(problem) and (is_plain or problem.deterministic)


def _ends_evenly(problem: Problem, schedule: Schedule, cost: BackwardCost, processors: int) -> bool:
    """Whether the queue's final section gets two tiles for each processor, which keep all busy beside its longest.

    In a large call, L2 holds the queries of that many only if each has one head of a moderate width.
    """
    is_long = not problem.kv.is_packed and cost.longest_loop >= _LONG_TILE_STEPS
    is_narrow = schedule.pack == 1 and max(problem.dim, problem.dim_v) <= _WIDEST_EVEN_ENDING
    is_small = cost.tiles(schedule.pack, schedule.splits) <= _FEW_WAVES * processors
    return is_triangular(problem) and (is_small or (is_long and is_narrow))


def _order_dq(
    problem: Problem, tiling: BackwardTiling, schedule: Schedule, cost: BackwardCost, processors: int
) -> Schedule:
    if not tiling.writes_dq:
        return schedule
    sum_heads = _heads_in_flight(problem, schedule, processors)
    if problem.deterministic:
        return schedule._replace(dq_order=KEY_ORDER, sum_heads=sum_heads)
    # The last to add to a block of dq has the most to do. Tiles that run in step would leave it all to one of them,
    # so they are staggered. Those of a small causal call are too unequal for that, and add in no order.
    tiles, queries = cost.tiles(schedule.pack, schedule.splits), cost.longest_loop * tiling.block_q
    is_small = tiles <= _FEW_WAVES * processors and schedule.pack == 1 and not schedule.has_lists
    if is_small and is_triangular(problem) and queries >= _LONG_LOOP_TOKENS:
        return schedule
    queries_apart = queries / schedule.splits**2 / ceil_div(problem.kv.tokens, tiling.block_kv)
    is_cached = are_cached(problem, min(tiles, processors) * queries_apart)
    staggers = has_even_loops(problem) and tiles <= _STAGGERED_WAVES * processors and is_cached
    return schedule._replace(dq_order=ARRIVAL_ORDER, sum_heads=sum_heads, staggers=staggers)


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
