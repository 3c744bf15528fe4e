"""One rank's side of a sharded call: plan it, scatter heads (Ulysses), run the ring, and gather heads."""

from typing import Any, NamedTuple

from unattn.dispatch.plan import Plan
from unattn.distributed.agreement import Agreement
from unattn.distributed.arguments import ShardedCall, read_sharded_call
from unattn.distributed.arrangement import arrange, gather_results
from unattn.distributed.fp8 import ShardedFp8
from unattn.distributed.heads import HeadPartition, number_heads, partition_heads, scatter_heads
from unattn.distributed.lengths import read_shardings
from unattn.distributed.link import Link
from unattn.distributed.moves import Shards, UlyssesGroup
from unattn.distributed.passes import RingPasses
from unattn.distributed.ring import Mode, plan_ring
from unattn.distributed.ring_schedule import ulysses_group_of
from unattn.distributed.sharding import Sharding
from unattn.fp8.quantise import E4M3
from unattn.layouts import from_bshd
from unattn.ops.autograd import run_passes
from unattn.ops.library import are_plain
from unattn.problem import Inputs, Mask, Problem


class _Planned(NamedTuple):
    call: ShardedCall
    shardings: tuple[Sharding, Sharding]
    shards: Inputs
    partition: HeadPartition
    problem: Problem
    passes: RingPasses


def attend(
    link: Link, mode: Mode, agreement: Agreement, args: tuple[Any, ...], kwargs: dict[str, Any], seqlens: Any = None,
    replicated: Any = 0, is_contiguous: bool = False,
) -> Any:  # fmt: skip
    """`args` and `kwargs` are those of `unattn.attention`."""
    call, shardings, shards, partition, problem, passes = agreement.reach(
        link,
        args[0],
        lambda: _plan(link, mode, read_sharded_call(args, kwargs, seqlens, replicated, is_contiguous)),
        lambda planned: describe_call(planned.call, planned.shardings, mode),
    )
    members = ulysses_group_of(link.rank, mode.ulysses_size)
    for_queries = UlyssesGroup(link, shardings[0], members)
    for_keys = for_queries if shardings[0] == shardings[1] else UlyssesGroup(link, shardings[1], members)
    fp8 = None if call.fp8 is None else ShardedFp8(call.fp8, link, shards, shardings)
    packings = fp8.packings() if fp8 else [None] * 3
    held = scatter_heads(shards, partition, for_queries.join, for_keys.join, link.rank - members.start, packings)
    plan = fp8.around(problem, passes) if fp8 else Plan(passes, passes)
    out, lse, max_logit, _ = run_passes(plan, held, call.options.backward)
    out, descale = fp8.finish(out) if fp8 else (out, None)
    results = gather_results(call, out, lse, for_queries.leave, lambda x: _replicated(link, call).replicate(x))
    results = [from_bshd(result, call.layout) for result in results]
    if call.options.return_max_logit:
        results.append(max_logit[: call.shards.query.shape[2]])
    if descale is not None:
        return results[0].view(E4M3), *results[1:], descale
    return results[0] if len(results) == 1 else tuple(results)


def describe_call(call: ShardedCall, shardings: tuple[Sharding, Sharding], mode: Mode) -> str:
    """All that the ranks must agree on."""
    given = call.shards._replace(q_lens=None, kv_lens=None)._asdict()
    given |= {f"capture {number}": x for number, x in enumerate(call.shards.captures or ())}
    tensors = {
        name: (tuple(x.shape), x.dtype, call.options.backward and x.requires_grad)
        for name, x in given.items()
        if hasattr(x, "shape")
    }
    fp8 = "" if call.fp8 is None else f", {call.fp8}, training={call.fp8.training}"
    return f"attention of {tensors}, {' over '.join(map(str, dict.fromkeys(shardings)))}, {call.options}, {mode}{fp8}"


def _plan(link: Link, mode: Mode, call: ShardedCall) -> _Planned:
    if not are_plain(call.shards):
        raise TypeError("context parallelism takes plain tensors, got a meta tensor or a subclass such as DTensor")
    link.check_device("query", call.shards.query.device)
    shardings = read_shardings(call, link.size)
    shards, problem = arrange(call, lambda x: _replicated(link, call).shard(x))
    partition = partition_heads(problem.heads, problem.heads_kv, mode.ulysses_size)
    shards, options = number_heads(shards, call.options, partition, link.rank % mode.ulysses_size, problem.heads)
    mask = None
    if shards.mask is not None:
        shards = shards._replace(mask=(cut := shards.mask[..., : shardings[1].longest]))
        batch, heads, rows, columns = cut.shape
        heads, rows = 1 if heads == 1 else partition.heads, 1 if rows == 1 else rows * partition.members
        mask = Mask(cut.dtype, (batch, heads, rows, columns))
    problem = problem._replace(heads=partition.heads, heads_kv=partition.heads_kv, mask=mask)
    problem, passes = plan_ring(link, mode, shardings, problem, options, call.fp8)
    if call.fp8 is not None:
        call.fp8._move_state(problem.device, can_move=True)
    return _Planned(call, shardings, shards, partition, problem, passes)


def _replicated(link: Link, call: ShardedCall) -> Shards:
    return Shards(link, Sharding((call.replicated,), link.size, is_contiguous=call.is_contiguous), 1)
