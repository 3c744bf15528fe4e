"""One rank's side of a sharded call: plan it, scatter heads (Ulysses), run the ring, and gather heads."""

import functools
import math
from typing import Any, NamedTuple

from unattn import env
from unattn.dispatch.plan import Plan, plan_for
from unattn.distributed.arguments import ShardedCall, read_sharded_call
from unattn.distributed.blocks import FAR, Pattern
from unattn.distributed.fp8 import ShardedFp8
from unattn.distributed.heads import HeadPartition, partition_heads, scatter_heads
from unattn.distributed.link import Link
from unattn.distributed.moves import UlyssesGroup
from unattn.distributed.passes import RingPasses
from unattn.distributed.ring_schedule import Geometry, make_schedule
from unattn.distributed.sharding import rows_in_shards
from unattn.fp8.quantise import E4M3
from unattn.fp8.step import plan_passes
from unattn.layouts import from_bshd
from unattn.ops.autograd import run_passes
from unattn.ops.normalise import describe
from unattn.problem import UNBOUNDED, Mask, Problem, Side

# The layers of a model share a few schedules, and packed batches bring new ones at every step.
_cached_schedule = functools.lru_cache(maxsize=16)(make_schedule)


class Mode(NamedTuple):
    ulysses_size: int  # consecutive ranks that each take a part of the heads, with all their tokens
    one_round: bool  # whether all the keys come at once


def attend(link: Link, mode: Mode, args: tuple[Any, ...], kwargs: dict[str, Any], seqlens: Any) -> Any:
    """`args` and `kwargs` are those of `unattn.attention`."""
    compares = env.checks_everything()
    try:
        call = read_sharded_call(args, kwargs, seqlens, link.size)
        shards, options = call.shards, call.options
        link.check_device("query", shards.query.device)
        heads = shards.query.shape[2]
        partition = partition_heads(heads, shards.key.shape[2], mode.ulysses_size)
        geometry = _geometry(call, partition, mode)
        problem, passes = _plan(link, call, partition, geometry)
        if call.fp8 is not None:
            call.fp8._move_state(problem.device, can_move=True)
    except (TypeError, ValueError) as error:
        if compares:
            link.gather_texts(f"the error {error!r}")
        raise
    if compares:
        _compare_with_other_ranks(link, call, mode)

    ulysses = UlyssesGroup(link, call.sharding, geometry.ulysses_group_of(link.rank))
    fp8 = None if call.fp8 is None else ShardedFp8(call.fp8, link, call)
    held = scatter_heads(
        shards, partition, ulysses, link.rank % mode.ulysses_size, fp8.packings() if fp8 else [None] * 3
    )
    plan = fp8.around(problem, passes) if fp8 else Plan(passes, passes)
    out, lse, max_logit, _ = run_passes(plan, held, options.backward)
    out, descale = fp8.finish(out) if fp8 else (out, None)
    results = [ulysses.leave(out)]
    if options.return_lse:
        results.append(ulysses.leave(lse.transpose(1, 2).unsqueeze(3), -math.inf))
    if partition.heads * mode.ulysses_size != heads:
        results = [result[:, :, :heads].contiguous() for result in results]
    results = [from_bshd(result, call.layout) for result in results]
    if options.return_max_logit:
        results.append(link.gather(max_logit).view(-1, mode.ulysses_size * partition.heads).amax(0)[:heads])
    if descale is not None:
        return results[0].view(E4M3), *results[1:], descale
    return results[0] if len(results) == 1 else tuple(results)


def _geometry(call: ShardedCall, partition: HeadPartition, mode: Mode) -> Geometry:
    shards, options, sharding = call.shards, call.options, call.sharding
    longest = max(sharding.lengths, default=0)
    left, right = (
        FAR if reach == UNBOUNDED or reach >= longest - 1 else reach for reach in (options.left, options.right)
    )
    has_alibi = shards.alibi is not None
    # A batch of full masks would be padded to its longest block.
    needs_full_masks = shards.mask is not None or (has_alibi and options.return_max_logit)
    pattern = Pattern(left, right, has_alibi, len(sharding.lengths) > 1 and not needs_full_masks)
    # Each round costs a pass over the output, so it brings keys and values that weigh about as much as the queries.
    dim, dim_v = shards.key.shape[3], shards.value.shape[3]
    peers = sharding.ranks if mode.one_round else max(1, partition.heads * dim // (partition.heads_kv * (dim + dim_v)))
    return Geometry(sharding, mode.ulysses_size, pattern, peers)


def _plan(link: Link, call: ShardedCall, partition: HeadPartition, geometry: Geometry) -> tuple[Problem, RingPasses]:
    """The rank's problem, and the passes that run it once any `fp8` has quantised it."""
    options = call.options
    shard_problem = describe(call.shards, options)
    mask = shard_problem.mask
    if mask is not None:
        batch, heads, rows, columns = mask.shape
        mask = Mask(
            mask.dtype,
            (batch, 1 if heads == 1 else partition.heads, 1 if rows == 1 else rows * partition.members, columns),
        )
    problem = shard_problem._replace(heads=partition.heads, heads_kv=partition.heads_kv, mask=mask)
    recipe = None if call.fp8 is None else call.fp8._recipe()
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
    plans = {each: plan_block(each.problem(problem)) for each in schedule.calls}
    tokens = rows_in_shards(call.sharding, geometry.ulysses_group_of(link.rank)).count
    held = Side("dense", problem.q.batch, tokens, tokens)
    given = whole = problem._replace(q=held, kv=held)
    if stored is not None:
        whole = given._replace(dtype=stored.dtype, key_dtype=stored.key_dtype, value_dtype=stored.value_dtype)
    return given._replace(sequences=held.batch * len(call.sharding.lengths)), RingPasses(whole, link, schedule, plans)


@functools.lru_cache(maxsize=16)
def _problems_of_all_ranks(geometry: Geometry, problem: Problem) -> list[Problem]:
    schedules = (make_schedule(geometry, rank) for rank in range(0, geometry.sharding.ranks, geometry.ulysses_size))
    return list(dict.fromkeys(call.problem(problem) for schedule in schedules for call in schedule.calls))


def _compare_with_other_ranks(link: Link, call: ShardedCall, mode: Mode) -> None:
    tensors = {name: x for name, x in call.shards._asdict().items() if x is not None}
    shapes = {name: (tuple(x.shape), x.dtype, x.requires_grad) for name, x in tensors.items()}
    fp8 = "" if call.fp8 is None else f", {call.fp8}, training={call.fp8.training}"
    texts = link.gather_texts(f"{shapes}, seqlens={list(call.sharding.lengths)}, {call.options}, {mode}{fp8}")
    for rank, text in enumerate(texts):
        if text != texts[0]:
            raise ValueError(
                f"every rank must make the same call, but rank 0 has {texts[0]} and rank {rank} has {text}"
            )
