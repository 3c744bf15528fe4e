"""Awkward lengths and head counts, every option, and use with the rest of torch."""

import itertools
import random

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import unattn
from tests.distributed.cases import COMMS, Case
from tests.distributed.compare import assert_exact, context_of, draw
from tests.distributed.pool import groups
from unattn.backends.math import Math
from unattn.distributed.link import Link, Messages, Transfer

MODES = {
    "p2p-1": Case(ranks=1),
    "p2p-3": Case(ranks=3),
    "p2p-4": Case(ranks=4),
    "all_gather-3": Case(comm="all_gather", ranks=3),
    "a2a-3": Case(comm="a2a", ranks=3),
    "a2a+p2p-4": Case(comm="a2a+p2p", ranks=4),
}
LENGTHS = [(23,), (1,), (0,), (17, 0, 1, 30, 0), (0, 0), (), tuple(range(24))]
EVERYTHING = dict(mask="1hqk", sinks="learned", alibi=True, softcap=3.0, lse=True, max_logit=True)
in_each_mode = pytest.mark.parametrize("mode", MODES.values(), ids=MODES)


@in_each_mode
@pytest.mark.parametrize("lengths", LENGTHS, ids=lambda lengths: ",".join(map(str, lengths[:5])) or "none")
def test_lengths_need_not_divide(pool, mode, lengths):
    for options in ({"causal": True, "lse": True}, {"window": (4, 2), "alibi": True}, EVERYTHING):
        pool.run(mode.ranks, assert_exact, mode.but(lengths=lengths, heads=2, heads_kv=1, **options))


@in_each_mode
def test_an_empty_batch(pool, mode):
    pool.run(mode.ranks, assert_exact, mode.but(batch=0, **EVERYTHING))


@pytest.mark.parametrize(("heads", "heads_kv"), [(1, 1), (2, 1), (5, 5), (6, 2), (10, 2), (9, 3)])
@pytest.mark.parametrize(("comm", "ranks"), [("a2a", 3), ("a2a", 4), ("a2a+p2p", 4)])
def test_heads_need_not_divide(pool, comm, ranks, heads, heads_kv):
    pool.run(ranks, assert_exact, Case(heads, heads_kv, causal=True, comm=comm, ranks=ranks, **EVERYTHING))


@in_each_mode
@pytest.mark.parametrize("seed", range(20))
def test_random_combinations(pool, mode, seed):
    pick = random.Random(f"{seed} {mode.comm} {mode.ranks}").choice
    layout = pick(["bshd", "bhsd", "sbhd", "thd"])
    mask = pick(["", "", "", "bhqk", "11qk", "b11k", "1h1k", "1hq1"])
    heads, heads_kv = pick([(2, 2), (4, 2), (4, 1), (3, 3)])
    flags = {name: pick([False, True]) for name in ("causal", "alibi", "lse", "max_logit")}
    case = mode.but(
        heads=heads, heads_kv=heads_kv, dim_v=pick([8, 3]), layout=layout, mask=mask, **flags,
        lengths=pick([(40,), (29,), (33, 7, 18), (2, 48)]), bool_mask=bool(mask) and pick([False, True]),
        window=pick([None, None, (0, 0), (2, 1), (9, None), (None, 3), (13, 11), (0, None), (99, 99)]),
        sinks=pick(["", "learned"]), softcap=pick([None, None, 2.0]), scale=pick([None, -0.2]),
        backend=pick(["auto", "math"]),
    )  # fmt: skip
    pool.run(case.ranks, assert_exact, case)


@in_each_mode
def test_a_named_backend_with_few_features(pool, mode):
    pool.run(mode.ranks, assert_exact, mode.but(backend="sdpa", causal=True, sinks="learned", lse=True, dim_v=3))


def shard_and_gather():
    cp, rank = unattn.ContextParallel(groups[2]), dist.get_rank(groups[2])
    numbers = torch.arange(1, 8, dtype=torch.int16)
    assert cp.shard(numbers, 0).tolist() == [[1, 2, 7, 0], [3, 4, 5, 6]][rank]
    assert cp.shard(numbers, -1, torch.tensor([5, 0, 2])).tolist() == [[1, 2, 0, 0, 6, 0], [3, 4, 5, 0, 7, 0]][rank]
    assert cp.unshard(cp.shard(numbers, 0), 0).tolist() == [1, 2, 3, 4, 5, 6, 7, 0]
    for dim, seqlens in itertools.product(range(3), ([60], [0], [3] * 20)):
        whole = torch.randn(sum(seqlens), 2, 3, generator=torch.Generator().manual_seed(0)).movedim(0, dim)
        shard = cp.shard(whole.requires_grad_(), dim, seqlens)
        gathered = cp.unshard(shard, dim, seqlens)
        assert torch.equal(gathered, whole)
        grad_shard, grad_whole = torch.autograd.grad(gathered, (shard, whole), whole.detach())
        total = grad_whole.contiguous()
        dist.all_reduce(total, group=groups[2])
        assert torch.equal(grad_shard, shard) and torch.equal(total, whole)


def test_shard_and_unshard(pool):
    pool.run(2, shard_and_gather)


def attend_in_float8(case):
    cp, given = context_of(case), draw(case)
    stored_query, key, value = (given[name].to(torch.float8_e4m3fn) for name in ("query", "key", "value"))
    descale = torch.linspace(0.5, 1.5, len(case.lengths) * case.heads_kv).view(-1, case.heads_kv)
    for query in (stored_query, given["query"]):
        options = dict(is_causal=True, descale=(0.5, descale, descale.flip(0)))
        shards = (cp.shard(x, 1, case.lengths) for x in (query, key, value))
        out = cp.unshard(cp.attention(*shards, seqlens=case.lengths, **options), 1, case.lengths)
        wanted = unattn.attention(query, key, value, seqlens_Q=case.lengths, **options)
        torch.testing.assert_close(out, wanted, atol=2e-2 if out.itemsize == 2 else 1e-5, rtol=0)


@in_each_mode
def test_stored_float8(pool, mode):
    pool.run(mode.ranks, attend_in_float8, mode.but(lengths=(9, *range(20)), dtype=torch.float32))


def compose(case):
    cp, given = context_of(case), draw(case)
    shards = [cp.shard(given[name]).requires_grad_() for name in ("query", "key", "value")]

    def layer(query, key, value):
        return cp.attention(query * 2, key, value, True).sin()

    def results(function):
        out = function(*shards)
        return out, torch.autograd.grad(out.sum(), shards)

    with torch.inference_mode():  # first, so that what it leaves in the caches is used with gradients
        inferred = layer(*shards)
    wanted = results(layer)
    torch.testing.assert_close(inferred, wanted[0])
    torch.testing.assert_close(results(lambda *x: checkpoint(layer, *x, use_reentrant=False)), wanted)
    torch.testing.assert_close(results(torch.compile(layer, backend="eager")), wanted)
    with torch.autocast("cpu", torch.bfloat16):
        out, grads = results(layer)
    assert out.dtype == torch.bfloat16
    torch.testing.assert_close((out.float(), grads), wanted, atol=0.15, rtol=0.05)
    (grad, *_) = torch.autograd.grad(layer(*shards).sum(), shards, create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        grad.sum().backward()


@pytest.mark.parametrize("comm", COMMS)
def test_inference_mode_checkpointing_compile_and_autocast(pool, comm):
    pool.run(4, compose, Case(comm=comm, ranks=4, dtype=torch.float32))


def attend_over_a_mesh():
    mesh = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("cp", "dp"))
    with pytest.raises(ValueError, match="one dimension of a DeviceMesh"):
        unattn.ContextParallel(mesh)
    cp = unattn.ContextParallel(mesh["cp"])
    x = torch.randn(1, 16, 2, 8, generator=torch.Generator().manual_seed(mesh["dp"].get_local_rank()))
    shard = cp.shard(x)
    torch.testing.assert_close(cp.unshard(cp.attention(shard, shard, shard, True)), unattn.attention(x, x, x, True))


def test_a_dimension_of_a_device_mesh(pool):
    pool.run(4, attend_over_a_mesh)


def record_the_order():
    """A letter for each exchange that starts (s), is waited for (w), and each kernel call (k)."""
    events = []

    def logged(letter, function):
        return lambda *args: (events.append(letter), function(*args))[1]

    x = torch.ones(1, 4, 1, 8, requires_grad=True)
    with pytest.MonkeyPatch.context() as patch:
        for owner, name, letter in [
            (Link, "exchange", "s"),
            (Transfer, "wait", "w"),
            (Math, "forward", "k"),
            (Math, "backward", "k"),
        ]:
            patch.setattr(owner, name, logged(letter, getattr(owner, name)))
        out = unattn.ContextParallel(groups[3]).attention(x, x, x, backend="math")
        events.append(" ")
        out.sum().backward()
    return "".join(events)


def test_transfers_are_in_flight_during_the_kernel_calls(pool):
    assert pool.run(3, record_the_order) == ["skwskwk skwskswkwsw"] * 3


def count_copies():
    """How many shards' worth of queries the forward pass copies outside its kernel call and its exchanges."""
    x, copied = torch.ones(1, 4, 4, 8), []

    class Counter(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if function.__name__.split(".")[0] in ("cat", "clone", "copy_", "index_select", "index_put_"):
                copied.append(result.nbytes)
            return result

    with pytest.MonkeyPatch.context() as patch, Counter():
        patch.setattr(Link, "_start", lambda *_: [])
        patch.setattr(Math, "forward", lambda _, __, tile: (tile.query, torch.empty(1, 1, 16), None))
        unattn.ContextParallel(comm="a2a").attention(x, x, x, True, backend="math")
    return sum(copied) / x.nbytes


def test_trading_heads_copies_each_tensor_once(pool):
    assert pool.run(4, count_copies) == [4] * 4


def exchange_with_itself(backend, device):
    group = dist.new_group([0], backend=backend)
    if dist.get_rank() == 0:
        rows = torch.randn(6, 2, 8, dtype=torch.bfloat16, device=device)
        for first, second in ((4, 2), (0, 3), (0, 0)):
            sends = [(0, rows[6 - first :]), (0, rows[:second])]
            parts = Messages(sends, [(0, first), (0, second)]), Messages([(0, -rows)], [(0, 6)])
            received, other = Link(group).exchange(*parts).wait()
            assert torch.equal(received, torch.cat([part for _, part in sends])) and torch.equal(other, -rows)
        cp, x = unattn.ContextParallel(group), rows[None]
        torch.testing.assert_close(cp.unshard(cp.attention(x, x, x, True)), unattn.attention(x, x, x, True))
        dist.destroy_process_group(group)


@pytest.mark.parametrize("backend, device", [("gloo", "cpu"), pytest.param("nccl", "cuda", marks=pytest.mark.gpu)])
def test_messages_arrive_in_order(pool, backend, device):
    """On a group of one, because NCCL takes only one rank on a GPU."""
    pool.run(4, exchange_with_itself, backend, device)
