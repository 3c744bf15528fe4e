"""One rank's side of a sharded call: plan it, trade heads, run the passes, and trade back."""

import functools
import math
import os
from typing import Any, NamedTuple

from unattn.dispatch.plan import Plan, plan_for
from unattn.distributed.arguments import ShardedCall, read_sharded_call
from unattn.distributed.fp8 import ShardedFp8
from unattn.distributed.heads import Deal, deal_heads, trade_heads
from unattn.distributed.link import Link
from unattn.distributed.moves import Team
from unattn.distributed.passes import Passes
from unattn.distributed.schedule import Geometry, make_schedule
from unattn.distributed.sharding import rows_in_shards
from unattn.distributed.tiles import FAR, Pattern
from unattn.frontend.tensors import from_bshd
from unattn.ops.call import normalise
from unattn.ops.eager import run_plan
from unattn.ops.fp8 import plan_passes
from unattn.ops.quantise import E4M3
from unattn.problem import UNBOUNDED, Mask, Problem, Side

# The layers of a model share a few schedules, and packed batches bring new ones at every step.
_cached_schedule = functools.lru_cache(maxsize=16)(make_schedule)


class Mode(NamedTuple):
    team: int  # how many consecutive ranks trade heads
    one_round: bool  # whether all the keys come at once


def attend(link: Link, mode: Mode, args: tuple[Any, ...], kwargs: dict[str, Any], seqlens: Any) -> Any:
    """`args` and `kwargs` are those of `unattn.attention`."""
    compares = os.environ.get("UNATTN_CHECK") == "1"
    try:
        call = read_sharded_call(args, kwargs, seqlens, link.size)
        shards, options = call.shards, call.options
        link.check_device("query", shards.query.device)
        heads = shards.query.shape[2]
        deal = deal_heads(heads, shards.key.shape[2], mode.team)
        geometry = _geometry(call, deal, mode)
        problem, passes = _plan(link, call, deal, geometry)
        if call.fp8 is not None:
            call.fp8._move_state(problem.device, can_move=True)
    except (TypeError, ValueError) as error:
        if compares:
            link.gather_texts(f"the error {error!r}")
        raise
    if compares:
        _compare_with_peers(link, call, mode)

    team = Team(link, call.sharding, geometry.team_of(link.rank))
    fp8 = None if call.fp8 is None else ShardedFp8(call.fp8, link, call)
    held = trade_heads(shards, deal, team, link.rank % mode.team, fp8.packings() if fp8 else [None] * 3)
    plan = fp8.around(problem, passes) if fp8 else Plan(passes, passes)
    out, lse, max_logit, _ = run_plan(plan, held, options.backward)
    out, descale = fp8.finish(out) if fp8 else (out, None)
    results = [team.leave(out)]
    if options.return_lse:
        results.append(team.leave(lse.transpose(1, 2).unsqueeze(3), -math.inf))
    if deal.heads * mode.team != heads:
        results = [result[:, :, :heads].contiguous() for result in results]
    results = [from_bshd(result, call.layout) for result in results]
    if options.return_max_logit:
        results.append(link.gather(max_logit).view(-1, mode.team * deal.heads).amax(0)[:heads])
    if descale is not None:
        return results[0].view(E4M3), *results[1:], descale
    return results[0] if len(results) == 1 else tuple(results)


def _geometry(call: ShardedCall, deal: Deal, mode: Mode) -> Geometry:
    shards, options, sharding = call.shards, call.options, call.sharding
    longest = max(sharding.lengths, default=0)
    left, right = (
        FAR if reach == UNBOUNDED or reach >= longest - 1 else reach for reach in (options.left, options.right)
    )
    has_alibi = shards.alibi is not None
    # A batch of full masks would be padded to its longest tile.
    needs_full_masks = shards.mask is not None or (has_alibi and options.return_max_logit)
    pattern = Pattern(left, right, has_alibi, len(sharding.lengths) > 1 and not needs_full_masks)
    # Each round costs a pass over the output, so it brings keys and values that weigh about as much as the queries.
    dim, dim_v = shards.key.shape[3], shards.value.shape[3]
    peers = sharding.ranks if mode.one_round else max(1, deal.heads * dim // (deal.heads_kv * (dim + dim_v)))
    return Geometry(sharding, mode.team, pattern, peers)


def _plan(link: Link, call: ShardedCall, deal: Deal, geometry: Geometry) -> tuple[Problem, Passes]:
    """The rank's problem, and the passes that run it once any `fp8` has quantised it."""
    options = call.options
    shard_problem, _ = normalise(call.shards, options)
    mask = shard_problem.mask
    if mask is not None:
        batch, heads, rows, columns = mask.shape
        mask = Mask(
            mask.dtype, (batch, 1 if heads == 1 else deal.heads, 1 if rows == 1 else rows * deal.members, columns)
        )
    problem = shard_problem._replace(heads=deal.heads, heads_kv=deal.heads_kv, mask=mask)
    recipe = None if call.fp8 is None else call.fp8._recipe()
    stored = None if recipe is None else recipe.stored_problem(problem)

    def plan_tile(tile: Problem) -> Plan:
        if recipe is None or stored is None:
            return plan_for(tile, options.backend, options.switched_off)
        return plan_passes(tile, recipe, options)

    if options.backend != "auto":
        # A named backend may refuse only some ranks' tiles, and the others must not go on without them.
        for each in _problems_of_all_ranks(geometry, problem):
            plan_tile(each)
    schedule = _cached_schedule(geometry, link.rank)
    plans = {each: plan_tile(each.problem(problem)) for each in schedule.calls}
    tokens = rows_in_shards(call.sharding, geometry.team_of(link.rank)).count
    held = Side("dense", problem.q.batch, tokens, tokens)
    given = whole = problem._replace(q=held, kv=held)
    if stored is not None:
        whole = given._replace(dtype=stored.dtype, key_dtype=stored.key_dtype, value_dtype=stored.value_dtype)
    return given._replace(sequences=held.batch * len(call.sharding.lengths)), Passes(whole, link, schedule, plans)


@functools.lru_cache(maxsize=16)
def _problems_of_all_ranks(geometry: Geometry, problem: Problem) -> list[Problem]:
    schedules = (make_schedule(geometry, rank) for rank in range(0, geometry.sharding.ranks, geometry.team))
    return list(dict.fromkeys(call.problem(problem) for schedule in schedules for call in schedule.calls))


def _compare_with_peers(link: Link, call: ShardedCall, mode: Mode) -> None:
    tensors = {name: x for name, x in call.shards._asdict().items() if x is not None}
    shapes = {name: (tuple(x.shape), x.dtype, x.requires_grad) for name, x in tensors.items()}
    fp8 = "" if call.fp8 is None else f", {call.fp8}, training={call.fp8.training}"
    texts = link.gather_texts(f"{shapes}, seqlens={list(call.sharding.lengths)}, {call.options}, {mode}{fp8}")
    for rank, text in enumerate(texts):
        if text != texts[0]:
            raise ValueError(
                f"every rank must make the same call, but rank 0 has {texts[0]} and rank {rank} has {text}"
            )
