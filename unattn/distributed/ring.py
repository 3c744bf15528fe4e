"""Plans the ring on one rank: its schedule, and a backend for each block."""

import functools
from typing import NamedTuple

from unattn.arguments.table import Options
from unattn.dispatch.plan import Plan, plan_for
from unattn.distributed.blocks import FAR, Pattern
from unattn.distributed.call import needs_true_scores
from unattn.distributed.link import Link
from unattn.distributed.passes import RingPasses
from unattn.distributed.ring_schedule import Geometry, make_schedule, ulysses_group_of
from unattn.distributed.sharding import Sharding, rows_in_shards
from unattn.fp8.module import Fp8
from unattn.fp8.step import plan_passes
from unattn.mods.mods import Mods, mods_of
from unattn.mods.reindex import without_mask
from unattn.ops.mods import differentiated_captures, tighter
from unattn.problem import UNBOUNDED, Problem, Side

# The layers of a model share a few schedules, and packed batches bring new ones at every step.
_cached_schedule = functools.lru_cache(maxsize=16)(make_schedule)


class Mode(NamedTuple):
    ulysses_size: int  # consecutive ranks that each take a part of the heads, with all their tokens
    one_round: bool  # whether all the keys come at once


def plan_ring(
    link: Link, mode: Mode, shardings: tuple[Sharding, Sharding], problem: Problem, options: Options, fp8: Fp8 | None
) -> tuple[Problem, RingPasses]:
    """`problem` has the rank's heads. Returns it with the rank's tokens, and the passes that run it once quantised."""
    mods, options = _read_mods(shardings, problem, options)
    problem = problem._replace(mods=mods)
    geometry = _geometry(mode, shardings, problem, options)
    recipe = None if fp8 is None else fp8._recipe()
    stored = None if recipe is None else recipe.stored_problem(problem)

    def plan_block(block: Problem) -> Plan:
        if recipe is None or stored is None:
            return plan_for(block, options.backend, options.switched_off)
        return plan_passes(block, recipe, options)

    if options.backend != "auto":
        # A named backend may refuse only some ranks' blocks, and the others must not go on without them.
        for each in _problems_of_all_ranks(geometry, problem):
            plan_block(each)
    schedule = _cached_schedule(geometry, link.rank)
    beside_transfer = problem._replace(sm_margin=link.sm_margin(problem.device))
    plans = {
        (call, is_overlapped): plan_block(call.problem(beside_transfer if is_overlapped else problem))
        for backward in (False, True)[: 1 + problem.backward]
        for calls, is_overlapped in schedule.steps(backward)
        for call in calls
    }
    members, batch = ulysses_group_of(link.rank, mode.ulysses_size), problem.q.batch
    queries, keys = (rows_in_shards(sharding, members).count for sharding in shardings)
    given = whole = problem._replace(q=Side("dense", batch, queries, queries), kv=Side("dense", batch, keys, keys))
    if stored is not None:
        whole = given._replace(dtype=stored.dtype, key_dtype=stored.key_dtype, value_dtype=stored.value_dtype)
    passes = RingPasses(whole, link, schedule, plans, mode.ulysses_size)
    return given._replace(sequences=batch * len(shardings[0].sequences)), passes


def _geometry(mode: Mode, shardings: tuple[Sharding, Sharding], problem: Problem, options: Options) -> Geometry:
    queries, keys = shardings
    longest = max(queries.longest, keys.longest)
    left, right = (
        FAR if reach == UNBOUNDED or reach >= longest - 1 else reach for reach in (options.left, options.right)
    )
    # A batch of full masks would be padded to its longest block.
    needs_full_masks = problem.mask is not None or (problem.alibi and needs_true_scores(problem))
    pattern = Pattern(left, right, problem.alibi, len(queries.sequences) > 1 and not needs_full_masks)
    # Each round costs a pass over the output, so it brings keys and values that weigh about as much as the queries.
    weight = problem.heads * problem.dim * max(1, queries.shard_tokens)
    peers = max(1, weight // (problem.heads_kv * (problem.dim + problem.dim_v) * max(1, keys.shard_tokens)))
    peers = queries.ranks if mode.one_round else peers
    return Geometry(queries, keys, mode.ulysses_size, pattern, peers, options.alignment == "bottom_right")


def _read_mods(shardings: tuple[Sharding, Sharding], problem: Problem, options: Options) -> tuple[Mods | None, Options]:
    """The options take in any band within the mask, so that keys outside it are neither sent nor computed."""
    if not options.tape:
        return None, options
    tape, dtype = options.tape, problem.lse_dtype
    mods = mods_of(tape, dtype)
    if options.alignment != "bottom_right" or shardings[0].lengths == shardings[1].lengths:
        left, right = map(tighter, (options.left, options.right), mods.band)
        options = options._replace(left=left, right=right)
        tape = tape if mods_of(tape, dtype, omits_band=True).mask else without_mask(tape)
    mods = mods_of(tape, dtype, differentiated_captures(mods, options))
    return mods if mods.score or mods.mask else None, options


@functools.lru_cache(maxsize=16)
def _problems_of_all_ranks(geometry: Geometry, problem: Problem) -> list[Problem]:
    schedules = (make_schedule(geometry, rank) for rank in range(0, geometry.keys.ranks, geometry.ulysses_size))
    return list(dict.fromkeys(call.problem(problem) for schedule in schedules for call in schedule.calls))
