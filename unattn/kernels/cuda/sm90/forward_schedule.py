"""Chooses the tiling and the schedule of a forward pass."""

import math
from collections.abc import Iterator, Sequence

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
from unattn.kernels.cuda.sm90.decode_schedule import plan_decoding
from unattn.kernels.cuda.sm90.grid import cut_grid
from unattn.kernels.cuda.sm90.schedule import (
    INVARIANT_SPLIT_KEYS,
    WARPGROUP_ROWS,
    Schedule,
    has_even_loops,
    is_triangular,
    mask_varies,
    needs_lists,
    reads_prefix_once,
)
from unattn.kernels.cuda.sm90.variants import (
    LONG_LOOP_FORWARD,
    DecodeTiling,
    QueryTiling,
    WideTiling,
    work_of,
)
from unattn.mods.distances import distance_terms
from unattn.problem import UNBOUNDED, Problem
from unattn.rounding import ceil_div

_KEYS_WORTH_BALANCING = 1024
_LONG_PREFILL, _MANY_QUERIES = 1024, 256  # in an average sequence
_NEARLY_A_WAVE = 0.9
_TINY_TOKENS, _TINY_DIM = 128, 64
_PAIRS_OF_LONG_LISTS = 2**34
_STEP_OVERHEAD_ROWS = 200  # a step with fewer rows is shorter, as if every step had this many more
_WARPGROUP_GAIN = 0.075  # in speed, from each further warpgroup at head dim 128; narrower heads gain more
_LONG_LOOP_STEP = 0.94  # the time of a score in the second tiling at head dim 64, over that in the first
_MANY_SPLITS, _WAIT_FOR_A_PART = (16, 32, 64), 0.06  # in the combine kernel, for each 128 columns
_FEW_WAVES = 3  # with more, the last one counts for little
_UNCACHED_STREAM_K = 0.1  # so much of a loop is lost to stream-K if L2 cannot hold the loop


def plan_forward(problem: Problem, tilings: Sequence[QueryTiling], processors: int) -> tuple[QueryTiling, Schedule]:
    if problem.neighborhood:
        return _plan_forward_on_grid(problem, tilings)
    if problem.key_indices is not None:
        return tilings[0], _indexed_schedule(problem, problem.key_indices.size, tilings[0], processors)
    if isinstance(tilings[-1], DecodeTiling):
        if decoding := plan_decoding(problem, tilings[-1], processors):
            return tilings[-1], decoding
        tilings = tilings[:-1]
    options = [
        (cost, tiling, schedule)
        for tiling in tilings
        for cost, schedule in _forward_options(problem, tiling, tilings[0], processors)
    ]
    if problem.batch_invariant:
        options = [(cost, tiling, x) for cost, tiling, x in options if x.splits == 1 and not x.stream_k_tiles]
    _, tiling, schedule = min(options, key=lambda option: option[0])
    if work_of(problem, backward=False).balances and _needs_balancing(problem, schedule, processors):
        tiling = tilings[-1]  # which has the most keys in flight
        rows = WARPGROUP_ROWS if _has_few_prefix_tiles(problem, processors) else tiling.block_q
        pack = fullest_pack(problem, rows)
        return tiling, Schedule(pack, rows // pack, 1, 0, is_balanced=True)
    if 3 * schedule.idle_processors > processors:  # the others need more keys in flight to draw all the bandwidth
        tiling = max(tilings, key=lambda each: each.stages * each.block_kv)
        schedule = schedule._replace(tile_tokens=WARPGROUP_ROWS // schedule.pack)
    return tiling, schedule._replace(
        has_lists=needs_lists(problem, backward=False), is_static=_has_tiny_tiles(problem, schedule)
    )


def _has_tiny_tiles(problem: Problem, schedule: Schedule) -> bool:
    """Whether they are all alike, and take about as long as claiming one from a queue does."""
    is_short = max(problem.q.tokens, problem.kv.tokens) <= _TINY_TOKENS and max(problem.dim, problem.dim_v) <= _TINY_DIM
    is_whole = schedule.tile_tokens >= problem.q.tokens and not schedule.stream_k_tiles
    return is_short and is_whole and has_even_loops(problem)


def _plan_forward_on_grid(problem: Problem, tilings: Sequence[QueryTiling]) -> tuple[QueryTiling, Schedule]:
    cuts = {tiling: cut_grid(problem.neighborhood, tiling.block_q, tiling.block_kv, False) for tiling in tilings}
    tiling = min(tilings, key=lambda each: cuts[each][0] * each.block_q * each.block_kv)
    grid = cuts[tiling][1]
    return tiling, Schedule(1, math.prod(grid.tile.sides), 1, 0, grid=grid)


def _indexed_schedule(problem: Problem, entries: int, tiling: QueryTiling, processors: int) -> Schedule:
    """A tile has one query. The tiles of its heads run side by side, and so share its keys through L2."""
    group, tokens = problem.heads // problem.heads_kv, problem.q.batch * problem.q.tokens
    pack = next(pack for pack in divisors(group) if pack <= tiling.block_q)
    count, loop = tokens * problem.heads // pack, ceil_div(entries, tiling.block_kv)

    def cost(splits: int) -> float:
        steps = ceil_div(count * splits, processors) * (ceil_div(loop, splits) + TILE_OVERHEAD)
        return steps + _merging(problem, splits)

    splits = 1 if problem.batch_invariant else min(splits_that_fill(count, loop, processors), key=cost)
    return Schedule(pack, 1, splits, 0, interleaved=group // pack)


def _forward_options(
    problem: Problem, tiling: QueryTiling, unit: QueryTiling, processors: int
) -> Iterator[tuple[float, Schedule]]:
    """With few tiles, it may pay to give each fewer rows than there is room for, or to split their loops."""
    block_q, block_kv = tiling.block_q, tiling.block_kv
    full_step, overhead = _step_and_overhead(problem, tiling, unit)
    is_uneven, loaded = is_triangular(problem), _steps_to_load(problem)
    final_tiles = 3 * processors if is_uneven else 0
    for rows in range(block_q, 0, -WARPGROUP_ROWS) if tiling is unit else [block_q]:
        pack = fullest_pack(problem, rows)
        count = likely_tiles(problem, problem.q, rows // pack) * (problem.heads // pack)
        loop = likely_loop(problem, problem.kv, rows // pack, block_kv)
        step = full_step * (rows + _STEP_OVERHEAD_ROWS) / (block_q + _STEP_OVERHEAD_ROWS)
        # The short tiles of a causal call already fill the gaps that its long ones leave.
        for splits in [1] if is_uneven and count > processors else _split_choices(count, loop, processors):
            tiles, steps = count * splits, ceil_div(loop, splits)
            computing = duration(problem, tiles, steps, processors, overhead) * step
            is_decoding = loaded and splits == 1 and not is_uneven and problem.q.tokens * pack <= WARPGROUP_ROWS
            busy = _even_wave(tiles, processors) if is_decoding else processors
            # A processor draws at most twice its share of memory's bandwidth.
            shortest = 0 if is_uneven else max(steps * step, loaded / tiles * processors / 2)
            loading = _loading(loaded, tiles, shortest, busy) + overhead * step
            schedule = Schedule(pack, rows // pack, splits, final_tiles, idle_processors=processors - busy)
            yield max(computing, loading) + _merging(problem, splits), schedule
        is_cached = loop * block_kv * (problem.dim + problem.dim_v) * problem.key_dtype.itemsize <= CACHED_BYTES
        lost = 0 if is_cached else _UNCACHED_STREAM_K * loop
        computing = (stream_k_duration(problem, count, loop, processors, overhead) + lost) * step
        is_full = rows == block_q and problem.q.tokens * pack > WARPGROUP_ROWS
        if is_full and loaded < computing < math.inf and not isinstance(tiling, WideTiling):
            yield computing, Schedule(pack, rows // pack, 1, 0, stream_k_tiles=processors)


def _step_and_overhead(problem: Problem, tiling: QueryTiling, unit: QueryTiling) -> tuple[float, float]:
    """The time of a full step, in steps of `unit`; and that of a tile's start and end, in its own steps."""
    area = tiling.block_q * tiling.block_kv / (unit.block_q * unit.block_kv)
    if tiling == LONG_LOOP_FORWARD:
        return area * _LONG_LOOP_STEP, TILE_OVERHEAD * (2 if is_triangular(problem) else 1)
    slowdown = 1 + _WARPGROUP_GAIN * 128 / max(problem.dim, problem.dim_v) * (unit.consumers - tiling.consumers)
    return area * slowdown, TILE_OVERHEAD * unit.block_kv / tiling.block_kv


def _split_choices(tiles: int, loop: int, processors: int) -> list[int]:
    """Merging very many parts can take longer than leaving processors idle does."""
    fewer = (splits for splits in _MANY_SPLITS if splits < min(processors // tiles, loop))
    return [*splits_that_fill(tiles, loop, processors), *fewer]


def _merging(problem: Problem, splits: int) -> float:
    partial_bytes = 10 * problem.q.batch * problem.q.tokens * problem.heads * problem.dim_v
    waiting = _WAIT_FOR_A_PART * ceil_div(problem.dim_v, 128)
    return LAUNCH_OVERHEAD + splits * (partial_bytes / BYTES_PER_STEP + waiting) if splits > 1 else 0


def _has_few_prefix_tiles(problem: Problem, processors: int) -> bool:
    """Fixed splits are long, so the prefix must be spread over the processors by its rows instead."""
    rows = problem.q.batch * problem.q.tokens * problem.heads
    return problem.batch_invariant and reads_prefix_once(problem) and rows <= WARPGROUP_ROWS * processors // 2


def _needs_balancing(problem: Problem, schedule: Schedule, processors: int) -> bool:
    """Whether the tiles of `schedule` could differ in length by more than another launch costs."""
    if reads_prefix_once(problem):
        return True
    keys = likely_loop(problem, problem.kv, schedule.tile_tokens, 1)
    has_fixed_splits = problem.batch_invariant and keys > INVARIANT_SPLIT_KEYS
    waves = schedule.most_tiles(problem, problem.q) / processors
    if problem.q.batch * problem.q.tokens >= _LONG_PREFILL * problem.sequences:
        return has_fixed_splits and waves < _NEARLY_A_WAVE
    if has_fixed_splits:
        return not (problem.kv.form == "dense" and _NEARLY_A_WAVE <= waves <= 1)
    is_ragged_cache = problem.sequences > 1 and problem.kv.form in ("paged", "padded")
    return is_ragged_cache and keys > _KEYS_WORTH_BALANCING * (2 if problem.batch_invariant else schedule.splits)


def fullest_pack(problem: Problem, rows: int) -> int:
    packs = [1] if _takes_heads_apart(problem) else divisors(problem.heads // problem.heads_kv)
    return min(
        (pack for pack in packs if pack <= WARPGROUP_ROWS),
        key=lambda pack: likely_tiles(problem, problem.q, rows // pack) * (problem.heads // pack),
    )


def _takes_heads_apart(problem: Problem) -> bool:
    """A tile reads one head's mask. With several heads it also has more lists, and cannot share terms by diagonal."""
    score = problem.mods and problem.mods.score
    has_many_queries = problem.q.batch * problem.q.tokens >= _MANY_QUERIES * problem.sequences
    if has_many_queries and score and score.graph and distance_terms([score.graph]):
        return True
    is_huge = problem.q.batch * problem.q.tokens * problem.kv.longest > _PAIRS_OF_LONG_LISTS
    return mask_varies(problem)[1] or (is_huge and needs_lists(problem, backward=False))


def _even_wave(tiles: int, processors: int) -> int:
    """Half the processors can draw all of memory's bandwidth, but a short last wave cannot."""
    waves = ceil_div(tiles, processors)
    is_short = 0 < tiles % processors < 2 * processors / 3
    return ceil_div(tiles, waves) if is_short and waves <= _FEW_WAVES else processors


def _steps_to_load(problem: Problem) -> float:
    """The time that all keys and values take to arrive, or 0 if their number is unknown."""
    if needs_lists(problem, backward=False):
        return 0
    if problem.kv.form != "dense" or (problem.left, problem.right) not in ((UNBOUNDED, UNBOUNDED), (UNBOUNDED, 0)):
        return 0
    keys = problem.kv.batch * problem.kv.tokens * problem.heads_kv
    return keys * (problem.dim + problem.dim_v) * problem.key_dtype.itemsize / BYTES_PER_STEP


def _loading(loaded: float, tiles: int, shortest: float, processors: int) -> float:
    """The time of the tiles if each wave must wait for its share of `loaded`, and takes at least `shortest`."""
    if not loaded:
        return 0
    full_waves, rest = divmod(tiles, processors)
    per_tile = loaded / tiles
    return full_waves * max(shortest, per_tile * processors) + (max(shortest, per_tile * rest) if rest else 0)
