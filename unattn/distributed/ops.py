"""The ops of a compiled call. `sharded_attention` is made of the others, each of which hides some collectives.

Their shapes follow from the shards' alone, so new lengths need no new graph: padding stays, behind the real tokens.
"""

import functools
import math
import weakref
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from unattn import _torch
from unattn.arguments.table import Options
from unattn.distributed.agreement import Agreement
from unattn.distributed.arguments import ShardedCall, count_lengths
from unattn.distributed.arrangement import arrange, gather_results
from unattn.distributed.attention import describe_call
from unattn.distributed.heads import float8_as_bytes, number_heads, partition_heads, scatter_heads
from unattn.distributed.lengths import read_shardings
from unattn.distributed.link import Link
from unattn.distributed.moves import Moved, Shards, UlyssesGroup, describe_unshard
from unattn.distributed.passes import RingPasses, as_if_fresh
from unattn.distributed.ring import Mode, plan_ring
from unattn.distributed.ring_schedule import ulysses_group_of
from unattn.distributed.rows import Rows
from unattn.distributed.sharding import Sharding, rows_in_shards
from unattn.ops.autograd import run_passes
from unattn.ops.library import define, fake_forward, fake_gradients, gradient_results, wanted_gradients
from unattn.ops.normalise import describe, view_mask
from unattn.ops.schema import CALL_SCHEMA, from_arguments, to_arguments
from unattn.ops.validate import with_gradient_needs
from unattn.problem import Gradients, Inputs, Outputs

_GROUP = "str group, int ulysses_size, bool one_round"
_CALL = f"{_GROUP}, SymInt replicated, bool is_exact, bool is_contiguous, {CALL_SCHEMA}"
_RING = f"{_GROUP}, Tensor query_sharding, Tensor key_sharding, {CALL_SCHEMA}"
_GRADIENT_OF_MOVE = {"cut": "place", "place": "cut", "gather": "cut", "gather_for_all": "sum_and_cut"}
_agreements: weakref.WeakKeyDictionary[Any, Agreement] = weakref.WeakKeyDictionary()  # a graph names only the group


def _sharded_attention(
    group: str, ulysses_size: int, one_round: bool, replicated: int, is_exact: bool, is_contiguous: bool,
    *arguments: Any,
) -> list[Tensor]:  # fmt: skip
    inputs, options = from_arguments(arguments)
    options = with_gradient_needs(inputs, options._replace(backward=False, mask_grad=False, capture_grads=0))
    call, where = ShardedCall(inputs, options, replicated, is_exact, is_contiguous), (group, ulysses_size, one_round)
    with torch.no_grad():
        shardings = torch.ops.unattn.read_shardings(
            *where, replicated, is_exact, is_contiguous, *to_arguments(inputs, options)
        )

    def move_replicated(move: str, tensor: Tensor) -> Tensor:
        return torch.ops.unattn.move_tokens(tensor, move, group, 1, [replicated], is_contiguous)

    def trade(joins: bool, sharding: Tensor, tensor: Tensor, padding: float | None = None) -> Tensor:
        there, back = (
            functools.partial(
                torch.ops.unattn.trade_heads, joins=x, group=group, members=ulysses_size, sharding=sharding
            )
            for x in (joins, not joins)
        )
        return tensor if ulysses_size == 1 else Moved.apply(tensor, lambda x: there(x, padding=padding or 0.0), back)

    shards, problem = arrange(call, functools.partial(move_replicated, "cut"))
    partition = partition_heads(int(problem.heads), int(problem.heads_kv), ulysses_size)
    join_queries, join_keys = (functools.partial(trade, True, sharding) for sharding in shardings)
    member = dist.get_rank(_torch.group_named(group)) % ulysses_size
    held = scatter_heads(shards, partition, join_queries, join_keys, member, [None] * 3)
    held, options = number_heads(held, options, partition, member, int(problem.heads))
    if shards.key.itemsize == 1:  # the op must see which float8 the bytes are
        held = held._replace(
            **{name: getattr(held, name).view(getattr(shards, name).dtype) for name in held._fields[:3]}
        )
    ring = _RingOps((*where, *shardings), options._replace(block_shape=()))
    out, lse, max_logit, _ = run_passes(ring, held, options.backward)
    leave = functools.partial(trade, False, shardings[0])
    results = gather_results(call, out, lse, leave, functools.partial(move_replicated, "gather_for_all"))
    return [*results, max_logit[: problem.heads]] if options.return_max_logit else results


class _RingOps:
    def __init__(self, leading: tuple[Any, ...], options: Options) -> None:
        self._leading, self._options = leading, options

    def forward(self, inputs: Inputs) -> Outputs:
        return Outputs(*torch.ops.unattn.ring_attention(*self._leading, *to_arguments(inputs, self._options)))

    def backward(self, inputs: Inputs, outputs: Outputs, grad_out: Tensor | None, grad_lse: Tensor | None) -> Gradients:
        options, (out, lse, *_) = self._options, outputs
        saved = (torch.zeros_like(out) if grad_out is None else grad_out, grad_lse if options.return_lse else None)
        grads = torch.ops.unattn.ring_attention_backward(
            *saved, out, lse, *self._leading, *to_arguments(inputs, options)
        )
        return wanted_gradients(grads, inputs, options)


def _read_shardings(
    group: str, ulysses_size: int, one_round: bool, replicated: int, is_exact: bool, is_contiguous: bool,
    *arguments: Any,
) -> tuple[Tensor, ...]:  # fmt: skip
    """Every collective of the call takes a result of this, and so comes after the ranks' comparison."""
    link, call = _link(group), ShardedCall(*from_arguments(arguments), replicated, is_exact, is_contiguous)

    def read() -> tuple[Sharding, Sharding]:
        link.check_device("query", call.shards.query.device)
        return read_shardings(call, link.size)

    mode = Mode(ulysses_size, one_round)
    shardings = _agreement(link).reach(link, call.shards.query, read, lambda x: describe_call(call, x, mode))
    return tuple(
        torch.tensor(
            [x.fixed_chunk or 0, x.is_one_sequence, is_contiguous, *x.lengths], dtype=torch.int64, device="cpu"
        )
        for x in shardings
    )


def _fake_shardings(*arguments: Any) -> tuple[Tensor, ...]:
    replicated, (inputs, _) = arguments[3], from_arguments(arguments[6:])
    size = 3 + (2 if replicated else count_lengths(inputs.q_lens, inputs.kv_lens))
    return tuple(torch.empty(size, dtype=torch.int64, device="cpu") for _ in range(2))


def _decode(sharding: Tensor, ranks: int) -> Sharding:
    fixed_chunk, is_one_sequence, is_contiguous, *lengths = sharding.tolist()
    return Sharding(tuple(lengths), ranks, fixed_chunk or None, bool(is_one_sequence), bool(is_contiguous))


def _trade_heads(x: Tensor, joins: bool, group: str, members: int, sharding: Tensor, padding: float = 0.0) -> Tensor:
    link = _link(group)
    ulysses = UlyssesGroup(link, _decode(sharding, link.size), ulysses_group_of(link.rank, members))
    real = Rows([range(ulysses.real_tokens)])
    if not joins:
        return ulysses.leave(real.take(x, 1), padding)
    return _restore(real, ulysses.join(x).transpose(0, 1), 0, x.shape[1] * members).transpose(0, 1)


def _fake_trade(x: Tensor, joins: bool, group: str, members: int, sharding: Tensor, padding: float = 0.0) -> Tensor:
    batch, tokens, heads, dim = x.shape
    if joins:  # tokens come first on the wire
        return x.new_empty((tokens * members, batch, heads // members, dim)).transpose(0, 1)
    return x.new_empty((batch, tokens // members, heads * members, dim))


def _open_ring(
    group: str, ulysses_size: int, one_round: bool, query_sharding: Tensor, key_sharding: Tensor, *arguments: Any
) -> tuple[RingPasses, Inputs, Rows, Rows]:
    """The passes, their inputs, and where the real queries and keys lay."""
    link, (inputs, options) = _link(group), from_arguments(arguments)
    shardings = _decode(query_sharding, link.size), _decode(key_sharding, link.size)
    real = [rows_in_shards(x, ulysses_group_of(link.rank, ulysses_size)) for x in shardings]
    queries, keys = real if ulysses_size == 1 else [Rows([range(x.count)]) for x in real]
    _, passes = plan_ring(link, Mode(ulysses_size, one_round), shardings, describe(inputs, options), options, None)
    inputs, mask = float8_as_bytes(inputs), None if inputs.mask is None else view_mask(inputs.mask, options.mask_grad)
    inputs = inputs._replace(
        query=queries.take(inputs.query, 1),
        key=keys.take(inputs.key, 1),
        value=keys.take(inputs.value, 1),
        mask=mask if mask is None or mask.shape[2] == 1 else queries.take(mask, 2),
    )
    return passes, inputs, queries, keys


def _ring(*arguments: Any) -> tuple[Tensor, ...]:
    passes, inputs, queries, _ = _open_ring(*arguments)
    (out, lse, max_logit, _), tokens = passes.forward(inputs), arguments[5].shape[1]
    max_logit = out.new_empty(0, dtype=torch.float32) if max_logit is None else max_logit
    return _restore(queries, out, 1, tokens), _restore(queries, lse, 2, tokens, -math.inf), max_logit


def _fake_ring(*arguments: Any) -> tuple[Tensor, ...]:
    out, lse, max_logit, _ = fake_forward(*arguments[5:])
    return out, lse, max_logit.new_empty(max_logit.shape[0] * arguments[1])


def _ring_backward(grad_out: Tensor, grad_lse: Tensor | None, out: Tensor, lse: Tensor, *ring: Any) -> Sequence[Tensor]:
    (passes, inputs, queries, keys), (given, _) = _open_ring(*ring), from_arguments(ring[5:])
    outputs = Outputs(queries.take(out, 1), queries.take(lse, 2))
    grad_lse = None if grad_lse is None else queries.take(grad_lse, 2)
    grads = passes.backward(inputs, outputs, queries.take(grad_out, 1), grad_lse)
    dq, dk, dv, mask = grads[:4]
    if mask is not None and given.mask is not None and given.mask.shape[2] != 1:
        mask = _restore(queries, mask, 2, given.mask.shape[2])
    dq, dk, dv = (
        _restore(queries, dq, 1, given.query.shape[1]),
        *(_restore(keys, x, 1, given.key.shape[1]) for x in (dk, dv)),
    )
    return list(gradient_results(grads._replace(query=dq, key=dk, value=dv, mask=mask), ring[5:]))


def _fake_ring_backward(grad_out: Tensor, grad_lse: Tensor | None, out: Tensor, lse: Tensor, *ring: Any) -> Any:
    return list(fake_gradients(ring[5:]))


def _restore(real: Rows, tensor: Tensor, dim: int, size: int, padding: float = 0) -> Tensor:
    return as_if_fresh(tensor) if real.covers(size) else real.spread(tensor, dim, size, padding)


def _move_tokens(x: Tensor, move: str, group: str, dim: int, lengths: list[int], is_contiguous: bool) -> Tensor:
    link = _link(group)
    sharding = Sharding(tuple(lengths), link.size, is_contiguous=is_contiguous)
    if move == "gather":
        _agreement(link).reach(
            link, x, lambda: link.check_device("x", x.device), lambda _: describe_unshard(x, dim, sharding)
        )
    return getattr(Shards(link, sharding, dim), move.removesuffix("_for_all"))(x)


def _fake_move(x: Tensor, move: str, group: str, dim: int, lengths: list[int], is_contiguous: bool) -> Tensor:
    sharding = Sharding(tuple(lengths), dist.get_world_size(_torch.group_named(group)), is_contiguous=is_contiguous)
    tokens = sharding.shard_tokens if move.endswith("cut") else sum(lengths)
    return x.new_empty((*x.shape[:dim], tokens, *x.shape[dim + 1 :]))


def _save_move(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.arguments = inputs[1:]


def _move_back(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    move, *rest = ctx.arguments
    return torch.ops.unattn.move_tokens(grad, _GRADIENT_OF_MOVE[move], *rest), None, None, None, None, None


def _link(group: str) -> Link:
    return Link(_torch.group_named(group))


def _agreement(link: Link) -> Agreement:
    return _agreements.setdefault(link.group, Agreement())


define("read_shardings", f"({_CALL}) -> (Tensor, Tensor)", _read_shardings, _fake_shardings)
define(
    "trade_heads",
    "(Tensor x, bool joins, str group, int members, Tensor sharding, float padding=0.0) -> Tensor",
    _trade_heads,
    _fake_trade,
)
define("ring_attention", f"({_RING}) -> (Tensor, Tensor, Tensor)", _ring, _fake_ring)
define(
    "ring_attention_backward",
    f"(Tensor grad_out, Tensor? grad_lse, Tensor out, Tensor lse, {_RING}) -> Tensor[]",
    _ring_backward,
    _fake_ring_backward,
)
define(
    "move_tokens",
    "(Tensor x, str move, str group, int dim, SymInt[] lengths, bool is_contiguous) -> Tensor",
    _move_tokens,
    _fake_move,
)
torch.library.register_autograd("unattn::move_tokens", _move_back, setup_context=_save_move)
torch.library.define("unattn::sharded_attention", f"({_CALL}) -> Tensor[]", tags=(torch.Tag.pt2_compliant_tag,))
torch.library.impl("unattn::sharded_attention", "CompositeImplicitAutograd", _sharded_attention)
