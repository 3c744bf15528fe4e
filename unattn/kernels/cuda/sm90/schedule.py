"""How a call is cut into tiles. These choices depend on lengths, so none of them compiles anything."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from unattn.kernels.cuda.sm90.grid import GridCut, cut_grid
from unattn.kernels.cuda.sm90.variants import (
    BackwardTiling,
    DecodeTiling,
    Launches,
    QueryTiling,
    Tiling,
    WideTiling,
    work_of,
)
from unattn.mods.distances import distance_terms
from unattn.mods.graph import in_order
from unattn.problem import UNBOUNDED, Mask, Problem, Side
from unattn.rounding import FEW_TOKENS, ceil_div, rounded_length

UNORDERED, ARRIVAL_ORDER, KEY_ORDER = range(3)  # see csrc/sm90/backward/dq.cuh
MOST_STREAM_K_TILES = 144  # the processors of a whole Hopper chip
MOST_SPLITS = 128  # that the combine kernel takes
INVARIANT_SPLIT_KEYS = 4096  # shorter splits would spread decoding better, and cost prefill more
_WARPGROUP_ROWS = 64
_KEYS_WORTH_BALANCING, _SHORTEST_PREFIX = 1024, 256
_LONG_PREFILL, _FEW_QUERIES = 1024, 32  # queries in an average sequence
_LONG_CACHE = 1024
_MOST_TEAMS_IN_TILE = 17
_NEARLY_A_WAVE = 0.9
_SHORT_LOOP_TOKENS = 1152  # of a backward tile under a window of 1024
_TWO_BLOCKS, _LONG_FLOAT_MASK = 256, 2048  # keys
_SCORES_WORTH_LISTS, _PAIRS_OF_LONG_LISTS = 3e7, 2**34

# A model of time, fitted on an H100. Its unit is a step, one block of a tile's mainloop: one or two microseconds.
_TILE_OVERHEAD = 2
_LAUNCH_OVERHEAD = 3
_BYTES_PER_STEP = 4e6
_STEP_OVERHEAD_ROWS = 170  # a step with fewer rows is shorter, as if every step had this many more
_WARPGROUP_GAIN = 0.075  # in speed, from each further warpgroup that a forward tiling has
_FEW_WAVES = 3  # with more, the last one counts for little
_LONG_LOOP_TOKENS = 768  # from here on, a backward pass gains from wider blocks
_STREAM_K_OVERHEAD = 6  # of evening out the last wave
_BACKWARD_DRIFT = 0.07  # even a full last wave ends about this much of a loop apart
_LATE_TILE = 0.25  # so much of the last long tile of a causal backward pass outlasts the others
_LONG_TILE_STEPS, _WIDEST_EVEN_ENDING = 64, 128
_STAGGERED_WAVES = 8  # with more, a slow tile counts for little
# Stream-K and staggers put tiles out of step, so they share a loop only while L2 holds it. Beyond this many bytes,
# stream-K costs a forward pass about this much of a loop, and a backward pass far more.
_CACHED_BYTES, _UNCACHED_STREAM_K = 36e6, 0.1
# Under a causal mask, backward tiles drift apart by a few steps for each head that they loop over. L2 covers that for
# short tiles, and for a few heads.
_CACHED_STEPS, _DRIFTING_HEADS = 192, 4


class Schedule(NamedTuple):
    pack: int  # query heads in one tile
    tile_tokens: int
    splits: int  # tiles that share one loop
    final_tiles: int  # how many, at the end of the queue, are sorted longest first
    interleaved: int = 1  # heads whose tiles alternate in the rest of the queue
    pack_outermost: bool = False  # a backward tile finishes one head before it starts the next
    dq_order: int = UNORDERED
    sum_heads: int = 0  # if not 0, how many heads' sums of dq there is room for
    staggers: bool = False  # each backward tile of a head begins its loop at another block
    stream_k_tiles: int = 0  # those that one block begins and another ends; see csrc/common/stream_k.cuh
    idle_processors: int = 0
    has_lists: bool = False  # of the blocks that a mask leaves visible; see csrc/common/find_blocks.cuh
    is_balanced: bool = False  # the device cuts and orders the tiles; see csrc/common/balance.cuh
    teams: int = 0  # that share the steps of all tiles evenly; see csrc/sm90/decode/steps.cuh
    grid: GridCut | None = None  # of a neighborhood

    def tiles_in_a_row(self, own: Side) -> int:
        return self.grid.tile.in_grid if self.grid else ceil_div(own.tokens, self.tile_tokens)

    def most_tiles(self, problem: Problem, own: Side) -> int:
        per_row = self.tiles_in_a_row(own) + (problem.sequences + 1 if own.is_packed else 0)
        return per_row * own.batch * (problem.heads // self.pack) * self.splits


def free_sides(problem: Problem, backward: bool) -> tuple[bool, bool]:
    """Whether a schedule holds for other numbers of query tokens, and of key tokens.

    It does not for a side that is cut into tiles row by row, since the order of the queue follows from its size.
    """
    q, kv = problem.q, problem.kv
    is_decoding = q.tokens <= FEW_TOKENS or q.tokens != kv.tokens >= _LONG_CACHE
    is_cache = kv.form == "padded" or (kv.form == "dense" and is_decoding and not problem.neighborhood)
    return q.is_packed, kv.is_packed or (is_cache and not backward)


def with_rounded_lengths(problem: Problem, backward: bool) -> Problem:
    """A problem whose schedule suits this one, and which many lengths share, so that few of them search for one."""
    q, kv, sequences, mask = problem.q, problem.kv, problem.sequences, problem.mask
    is_q_free, is_kv_free = free_sides(problem, backward)
    if q.form != "dense":
        sequences = rounded_length(sequences, 1) if is_q_free and (is_kv_free or not backward) else sequences
        q = Side(q.form, q.batch, rounded_length(q.tokens) if is_q_free else q.tokens, rounded_length(q.longest))
    if kv.form != "dense" or is_kv_free:
        batch, tokens = sequences if kv.form == "padded" else kv.batch, kv.tokens
        kv = Side(kv.form, batch, rounded_length(tokens) if is_kv_free else tokens, rounded_length(kv.longest))
    elif q.form == "dense" and mask is None:
        return problem
    mask = mask and Mask(mask.dtype, tuple([min(size, 2) for size in mask.shape]))
    prefix = _SHORTEST_PREFIX if (problem.shared_prefix or 0) >= _SHORTEST_PREFIX else None
    return problem._replace(sequences=sequences, q=q, kv=kv, mask=mask, shared_prefix=prefix)


def mask_varies(problem: Problem) -> tuple[bool, bool]:
    """Whether what is hidden may differ between sequences, and between heads."""
    mods, (sequences, heads) = problem.mods, problem.mask.shape[:2] if problem.mask else (1, 1)
    inputs = mods.mask.graph.inputs if mods and mods.mask and mods.mask.graph else frozenset()
    return (
        sequences > 1 or "b" in inputs or not problem.q.form == problem.kv.form == "dense",
        heads > 1 or "h" in inputs,
    )


def _needs_lists(problem: Problem, backward: bool) -> bool:
    """Whether finding the hidden blocks is likely to pay. They would upset the key order of deterministic gradients."""
    mask, keys = problem.mask, problem.kv.longest
    if (backward and problem.deterministic) or max(problem.q.longest, keys) <= _TWO_BLOCKS:
        return False
    if problem.mods and problem.mods.mask:
        return True
    if mask is None or (mask.dtype.is_floating_point and (mask.shape[1] > 1 or keys < _LONG_FLOAT_MASK)):
        return False
    rows = max(
        problem.q.batch * problem.q.tokens * problem.heads, _WARPGROUP_ROWS * problem.sequences * problem.heads_kv
    )
    return rows * keys >= _SCORES_WORTH_LISTS


def plan_forward(problem: Problem, tilings: Sequence[QueryTiling], processors: int) -> tuple[QueryTiling, Schedule]:
    if problem.neighborhood:
        return _plan_forward_on_grid(problem, tilings)
    if problem.key_indices is not None:
        return tilings[0], _indexed_schedule(problem, problem.key_indices.size, tilings[0], processors)
    if isinstance(tilings[-1], DecodeTiling):
        if decoding := _decode_schedule(problem, tilings[-1], processors):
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
        rows = _WARPGROUP_ROWS if _has_few_prefix_tiles(problem, processors) else tiling.block_q
        pack = _fullest_pack(problem, rows)
        return tiling, Schedule(pack, rows // pack, 1, 0, is_balanced=True)
    return tiling, schedule._replace(has_lists=_needs_lists(problem, backward=False))


def _plan_forward_on_grid(problem: Problem, tilings: Sequence[QueryTiling]) -> tuple[QueryTiling, Schedule]:
    cuts = {tiling: cut_grid(problem.neighborhood, tiling.block_q, tiling.block_kv, False) for tiling in tilings}
    tiling = min(tilings, key=lambda each: cuts[each][0] * each.block_q * each.block_kv)
    grid = cuts[tiling][1]
    return tiling, Schedule(1, math.prod(grid.tile.sides), 1, 0, grid=grid)


def _decode_schedule(problem: Problem, tiling: QueryTiling, processors: int) -> Schedule | None:
    """None unless one tile holds all the rows that read a KV head."""
    group, teams = problem.heads // problem.heads_kv, min(processors, MOST_STREAM_K_TILES) // problem.heads_kv
    queries = problem.q.longest if problem.q.is_packed else problem.q.tokens
    if group * max(queries, 1) > tiling.block_q or reads_prefix_once(problem):
        return None
    # One thread block merges a tile's parts, so it must not have very many.
    if not 0 < teams <= _MOST_TEAMS_IN_TILE * problem.sequences:
        return None
    return Schedule(group, tiling.block_q // group, 1, 0, teams=teams)


def _indexed_schedule(problem: Problem, entries: int, tiling: QueryTiling, processors: int) -> Schedule:
    """A tile has one query. The tiles of its heads run side by side, and so share its keys through L2."""
    group, tokens = problem.heads // problem.heads_kv, problem.q.batch * problem.q.tokens
    pack = next(pack for pack in _divisors(group) if pack <= tiling.block_q)
    count, loop = tokens * problem.heads // pack, ceil_div(entries, tiling.block_kv)

    def cost(splits: int) -> float:
        steps = ceil_div(count * splits, processors) * (ceil_div(loop, splits) + _TILE_OVERHEAD)
        return steps + _merging(problem, splits)

    splits = 1 if problem.batch_invariant else min(_splits_that_fill(count, loop, processors), key=cost)
    return Schedule(pack, 1, splits, 0, interleaved=group // pack)


def _merging(problem: Problem, splits: int) -> float:
    partial_bytes = 8 * problem.q.batch * problem.q.tokens * problem.heads * problem.dim_v
    return _LAUNCH_OVERHEAD + splits * partial_bytes / _BYTES_PER_STEP if splits > 1 else 0


def reads_prefix_once(problem: Problem) -> bool:
    """The prefix's tiles take the queries of all sequences together, so nothing may depend on a query's position."""
    options = (problem.alibi, problem.mask, problem.mods, problem.max_logit, problem.dropout_p)
    is_plain = problem.left == UNBOUNDED and not any(options)
    has_few_queries = problem.q.batch * problem.q.tokens <= _FEW_QUERIES * problem.sequences
    return bool(problem.shared_prefix) and is_plain and has_few_queries and problem.sequences > 1


def _has_few_prefix_tiles(problem: Problem, processors: int) -> bool:
    """Fixed splits are long, so the prefix must be spread over the processors by its rows instead."""
    rows = problem.q.batch * problem.q.tokens * problem.heads
    return problem.batch_invariant and reads_prefix_once(problem) and rows <= _WARPGROUP_ROWS * processors // 2


def _needs_balancing(problem: Problem, schedule: Schedule, processors: int) -> bool:
    """Whether the tiles of `schedule` could differ in length by more than another launch costs."""
    if reads_prefix_once(problem):
        return True
    keys = _likely_loop(problem, problem.kv, schedule.tile_tokens, 1)
    has_fixed_splits = problem.batch_invariant and keys > INVARIANT_SPLIT_KEYS
    waves = schedule.most_tiles(problem, problem.q) / processors
    if problem.q.batch * problem.q.tokens >= _LONG_PREFILL * problem.sequences:
        return has_fixed_splits and waves < _NEARLY_A_WAVE
    if has_fixed_splits:
        return not (problem.kv.form == "dense" and _NEARLY_A_WAVE <= waves <= 1)
    is_ragged_cache = problem.sequences > 1 and problem.kv.form in ("paged", "padded")
    return is_ragged_cache and keys > _KEYS_WORTH_BALANCING * (2 if problem.batch_invariant else schedule.splits)


def _fullest_pack(problem: Problem, rows: int) -> int:
    packs = [1] if _takes_heads_apart(problem) else _divisors(problem.heads // problem.heads_kv)
    return min(
        (pack for pack in packs if pack <= _WARPGROUP_ROWS),
        key=lambda pack: _likely_tiles(problem, problem.q, rows // pack) * (problem.heads // pack),
    )


def plan_backward(problem: Problem, tilings: Sequence[Launches], processors: int) -> tuple[Launches, Schedule]:
    if problem.neighborhood:
        tiling, group = tilings[0][0], problem.heads // problem.heads_kv
        _, grid = cut_grid(problem.neighborhood, tiling.block_kv, tiling.block_q, True)
        return tilings[0], Schedule(group, tiling.block_kv, 1, 0, pack_outermost=True, grid=grid)
    loop_tokens = _likely_loop(problem, problem.q, tilings[0][0].block_kv, 1) / (1 + _is_triangular(problem))
    launches = tilings[-1] if loop_tokens >= _LONG_LOOP_TOKENS else tilings[0]
    return launches, _backward_schedule(problem, launches[0], processors)._replace(
        has_lists=_needs_lists(problem, backward=True)
    )


def plan_wide_backward(problem: Problem, tiling: WideTiling, processors: int) -> tuple[Schedule, Schedule]:
    """For the tiles of queries, which make dq, and for those of keys."""
    has_lists, is_triangular = _needs_lists(problem, backward=True), _is_triangular(problem)
    common = Schedule(1, tiling.block_kv, 1, 3 * processors * is_triangular, has_lists=has_lists)
    pack, splits = problem.heads // problem.heads_kv, 1
    if not problem.deterministic:
        loop = _likely_loop(problem, problem.q, tiling.block_kv, tiling.block_q)
        pack, splits = _share_keys(problem, tiling, loop, processors)
    query_pack = _fullest_pack(problem, tiling.block_q)
    of_queries = common._replace(pack=query_pack, tile_tokens=tiling.block_q // query_pack)
    return of_queries, common._replace(pack=pack, splits=splits)


def _forward_options(
    problem: Problem, tiling: QueryTiling, unit: QueryTiling, processors: int
) -> Iterator[tuple[float, Schedule]]:
    """With few tiles, it may pay to give each fewer rows than there is room for, or to split their loops."""
    block_q, block_kv = tiling.block_q, tiling.block_kv
    full_step = block_q * block_kv / (unit.block_q * unit.block_kv)
    full_step *= 1 + _WARPGROUP_GAIN * (unit.consumers - tiling.consumers)
    overhead = _TILE_OVERHEAD * unit.block_kv / block_kv  # it does not grow with the block
    is_triangular, loaded = _is_triangular(problem), _steps_to_load(problem)
    final_tiles = 3 * processors if is_triangular else 0
    for rows in range(block_q, 0, -_WARPGROUP_ROWS) if tiling is unit else [block_q]:
        pack = _fullest_pack(problem, rows)
        count = _likely_tiles(problem, problem.q, rows // pack) * (problem.heads // pack)
        loop = _likely_loop(problem, problem.kv, rows // pack, block_kv)
        step = full_step * (rows + _STEP_OVERHEAD_ROWS) / (block_q + _STEP_OVERHEAD_ROWS)
        for splits in _splits_that_fill(count, loop, processors):
            tiles, steps = count * splits, ceil_div(loop, splits)
            computing = _duration(problem, tiles, steps, processors, overhead) * step
            is_decoding = loaded and splits == 1 and not is_triangular and problem.q.tokens * pack <= _WARPGROUP_ROWS
            busy = _even_wave(tiles, processors) if is_decoding else processors
            loading = _loading(loaded, tiles, 0 if is_triangular else steps * step, busy) + overhead * step
            schedule = Schedule(pack, rows // pack, splits, final_tiles, idle_processors=processors - busy)
            yield max(computing, loading) + _merging(problem, splits), schedule
        is_cached = loop * block_kv * (problem.dim + problem.dim_v) * problem.key_dtype.itemsize <= _CACHED_BYTES
        lost = 0 if is_cached else _UNCACHED_STREAM_K * loop
        computing = (_stream_k_duration(problem, count, loop, processors, overhead) + lost) * step
        if rows == block_q and loaded < computing < math.inf and not isinstance(tiling, WideTiling):
            yield computing, Schedule(pack, rows // pack, 1, 0, stream_k_tiles=processors)


def _takes_heads_apart(problem: Problem) -> bool:
    """A tile reads one head's mask. With several heads it also has more lists, and cannot share terms by diagonal."""
    score = problem.mods and problem.mods.score
    has_many_queries = problem.q.batch * problem.q.tokens >= _TWO_BLOCKS * problem.sequences
    if has_many_queries and score and score.graph and distance_terms([score.graph]):
        return True
    is_huge = problem.q.batch * problem.q.tokens * problem.kv.longest > _PAIRS_OF_LONG_LISTS
    return mask_varies(problem)[1] or (is_huge and _needs_lists(problem, backward=False))


def _even_wave(tiles: int, processors: int) -> int:
    """Half the processors can draw all of memory's bandwidth, but a short last wave cannot."""
    waves = ceil_div(tiles, processors)
    is_short = 0 < tiles % processors < 2 * processors / 3
    return ceil_div(tiles, waves) if is_short and waves <= _FEW_WAVES else processors


def _steps_to_load(problem: Problem) -> float:
    """The time that all keys and values take to arrive, or 0 if their number is unknown."""
    if _needs_lists(problem, backward=False):
        return 0
    if problem.kv.form != "dense" or (problem.left, problem.right) not in ((UNBOUNDED, UNBOUNDED), (UNBOUNDED, 0)):
        return 0
    keys = problem.kv.batch * problem.kv.tokens * problem.heads_kv
    return keys * (problem.dim + problem.dim_v) * problem.key_dtype.itemsize / _BYTES_PER_STEP


def _loading(loaded: float, tiles: int, shortest: float, processors: int) -> float:
    """The time of the tiles if each wave must wait for its share of `loaded`, and takes at least `shortest`."""
    if not loaded:
        return 0
    full_waves, rest = divmod(tiles, processors)
    per_tile = loaded / tiles
    return full_waves * max(shortest, per_tile * processors) + (max(shortest, per_tile * rest) if rest else 0)


def _backward_schedule(problem: Problem, tiling: BackwardTiling, processors: int) -> Schedule:
    is_triangular, is_in_key_order = _is_triangular(problem) or _needs_lists(problem, True), problem.deterministic
    loop = _likely_loop(problem, problem.q, tiling.block_kv, tiling.block_q)
    group = problem.heads // problem.heads_kv
    pack, splits = (group, 1) if is_in_key_order else _share_keys(problem, tiling, loop, processors)
    # Tiles that share queries should start a step or two apart, or they wait for each other's dq. Putting other
    # heads between them does that, but every head in flight takes room in L2.
    starts_per_step = processors * (1 + is_triangular) / (pack * loop)
    interleaved = max(1, int(starts_per_step * (1 + is_in_key_order))) if splits == 1 else 1
    final_tiles = processors // (1 + problem.kv.is_packed) if is_triangular else 0
    if not is_in_key_order and _ends_evenly(problem, pack, loop):
        final_tiles *= 2
    # In key order, short tiles would run ahead of long ones only to wait for them.
    schedule = Schedule(
        pack, tiling.block_kv, splits, final_tiles, interleaved, not (is_in_key_order and is_triangular)
    )
    tiles = schedule.most_tiles(problem, problem.kv)
    if (pack, splits) == (group, 1) and not is_in_key_order:
        whole = _duration(problem, tiles, pack * loop, processors) + _BACKWARD_DRIFT * loop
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
    staggers = _has_even_loops(problem) and tiles <= _STAGGERED_WAVES * processors and is_cached
    return schedule._replace(dq_order=ARRIVAL_ORDER, sum_heads=sum_heads, staggers=staggers)


def _share_keys(problem: Problem, tiling: Tiling, loop: int, processors: int) -> tuple[int, int]:
    """The `pack` and `splits` of a backward pass."""
    group = problem.heads // problem.heads_kv
    per_head = _likely_tiles(problem, problem.kv, tiling.block_kv)
    # Tiles that share keys add into float sums, which must be zeroed before and rounded after.
    summed_bytes = 14 * problem.kv.batch * problem.kv.tokens * problem.heads_kv * (problem.dim + problem.dim_v)

    def cost(choice: tuple[int, int]) -> float:
        pack, splits = choice
        count, steps = per_head * (problem.heads // pack) * splits, pack * ceil_div(loop, splits)
        is_late = _is_triangular(problem) and not problem.kv.is_packed and not _ends_evenly(problem, pack, loop)
        late = _LATE_TILE * steps * (is_late and count > processors)
        if choice == (group, 1):
            evened = _backward_stream_k_duration(problem, tiling, count, steps, processors)
            return min(_duration(problem, count, steps, processors) + late, evened)
        summing = 2 * _LAUNCH_OVERHEAD + summed_bytes / _BYTES_PER_STEP
        return _duration(problem, count, steps + _TILE_OVERHEAD, processors) + late + summing

    def is_cached(pack: int) -> bool:
        drifts = _is_triangular(problem) and pack > _DRIFTING_HEADS * tiling.block_q // _WARPGROUP_ROWS
        return not drifts or pack * loop <= _CACHED_STEPS

    most = 1 if _needs_lists(problem, backward=True) and mask_varies(problem)[1] else group
    if _has_global_keys(problem):  # their tile must not outlast all the others, even if those are short
        most = min(most, max(1, per_head * problem.heads * _SHORT_LOOP_TOKENS // (tiling.block_q * processors * loop)))
    choices = [(pack, 1) for pack in _divisors(group) if pack <= most and is_cached(pack)]
    choices += [(1, splits) for splits in _splits_that_fill(per_head * problem.heads, loop, processors)]
    return min(choices, key=cost)


def _ends_evenly(problem: Problem, pack: int, loop: int) -> bool:
    """Whether the queue's final section gets two tiles for each processor, which keep all busy beside its longest.

    L2 holds the queries of that many only if each has one head of a moderate width.
    """
    is_long = _is_triangular(problem) and not problem.kv.is_packed and loop >= _LONG_TILE_STEPS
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
    waves = 2 + (schedule.splits == 1) + _is_triangular(problem)
    # A second part of stream-K comes up to two waves after its first, which may be anywhere in its section.
    delayed = schedule.interleaved if schedule.stream_k_tiles else 0
    heads = (longest_section + delayed + ceil_div(waves * processors, tiles)) * schedule.pack
    return heads if heads < problem.sequences * problem.heads else 0


def _splits_that_fill(tiles: int, loop: int, processors: int) -> list[int]:
    """1, and the numbers of splits that come closest to filling a few whole waves of processors."""
    return sorted({1, *(max(1, min(waves * processors // tiles, loop, MOST_SPLITS)) for waves in (1, 2, 3, 4, 6, 8))})


def _duration(problem: Problem, tiles: int, loop: int, processors: int, overhead: float = _TILE_OVERHEAD) -> float:
    """`loop` is the longest."""
    if _is_triangular(problem):
        return max(loop + overhead, tiles * (loop / 2 + overhead) / processors)
    if problem.q.form == problem.kv.form == "dense":
        return ceil_div(tiles, processors) * (loop + overhead)
    # Loops of unknown length: half of one is left over at the end.
    return max(1, tiles / processors + 0.5 * (tiles > processors)) * (loop + overhead)


def _stream_k_duration(
    problem: Problem, tiles: int, loop: int, processors: int, overhead: float = _TILE_OVERHEAD
) -> float:
    """With the last wave evened out, or infinite if it cannot be."""
    if processors < tiles and processors <= MOST_STREAM_K_TILES and _has_even_loops(problem):
        return tiles / processors * (loop + overhead) + _STREAM_K_OVERHEAD
    return math.inf


def _backward_stream_k_duration(problem: Problem, tiling: Tiling, tiles: int, loop: int, processors: int) -> float:
    return (
        _stream_k_duration(problem, tiles, loop, processors)
        if _are_cached(problem, loop * tiling.block_q) and not isinstance(tiling, WideTiling)
        else math.inf
    )


def _are_cached(problem: Problem, queries: float) -> bool:
    """With their output gradients and their float sums of dq."""
    return queries * (6 * problem.dim + 2 * problem.dim_v) <= _CACHED_BYTES


def _has_even_loops(problem: Problem) -> bool:
    is_dense = problem.q.form == problem.kv.form == "dense"
    return is_dense and not (_is_triangular(problem) or _needs_lists(problem, backward=False))


def _is_triangular(problem: Problem) -> bool:
    """Whether the loops of one sequence's tiles differ widely in length."""
    is_one_sided = (problem.left == UNBOUNDED) != (problem.right == UNBOUNDED)
    return is_one_sided and 2 * problem.q.longest > problem.kv.longest


def _likely_tiles(problem: Problem, side: Side, tile_tokens: int) -> int:
    """For one head."""
    if not side.is_packed:
        return side.batch * ceil_div(side.tokens, tile_tokens)
    return max(problem.sequences, side.tokens // tile_tokens + ceil_div(problem.sequences, 2))


def _likely_loop(problem: Problem, side: Side, tile_tokens: int, block: int) -> int:
    """The longest, in blocks."""
    tokens = side.longest
    if side.is_packed:  # `longest` may be a loose bound
        tokens = min(tokens, 4 * ceil_div(side.tokens, problem.sequences))
    if UNBOUNDED not in (problem.left, problem.right):
        tokens = min(tokens, problem.left + problem.right + tile_tokens)
    return ceil_div(tokens, block)


def _divisors(number: int) -> list[int]:
    """Largest first."""
    small = [divisor for divisor in range(1, math.isqrt(number) + 1) if number % divisor == 0]
    return sorted({*small, *(number // divisor for divisor in small)}, reverse=True)
