"""Shards in contiguous order give what one device does."""

import functools
import pickle

import pytest
import torch

import unattn
from tests.distributed.pool import groups

MODES = [("p2p", None), ("all_gather", None), ("a2a", None), ("a2a+p2p", 2)]
CALLS = {  # the batch, the keys, the lengths for `shard`, cp.attention's and attention's, and the options of both
    "dense": (2, 19, None, {"seqlens": [19]}, {}, {"is_causal": True, "alibi_slopes": torch.linspace(0.1, 0.4, 4)}),
    "packed": (1, 19, [9, 1, 9], {"seqlens": [9, 1, 9]}, {"seqlens_Q": [9, 1, 9]}, {"window_size": (4, 2)}),
    "padded": (2, 19, None, {}, {}, {"is_causal": True, "seqlens_Q": [19, 6]}),
    "cross": (2, 10, None, {}, {}, {"seqlens_Q": [19, 19], "seqlens_KV": [10, 3]}),
}


def compare(comm, a2a_size, name, is_compiled=False):
    batch, keys, lengths, sharded, alone, options = CALLS[name]
    cp = unattn.ContextParallel(groups[4], comm, a2a_size, order="contiguous")
    torch.manual_seed(0)
    shapes = (19, 4), (keys, 2), (keys, 2)
    inputs = [torch.randn(batch, *shape, 8, dtype=torch.float64, requires_grad=True) for shape in shapes]

    def attend(*inputs):
        out = cp.attention(*(cp.shard(x, 1, lengths) for x in inputs), **sharded, **options)
        return cp.unshard(out, 1, lengths or [19])

    out = (torch.compile(attend, backend="aot_eager", fullgraph=True) if is_compiled else attend)(*inputs)
    expected = unattn.attention(*inputs, **alone, **options)
    torch.testing.assert_close(out, expected)
    for ours, whole in zip(*(torch.autograd.grad(x.sin().sum(), inputs) for x in (out, expected)), strict=True):
        torch.testing.assert_close(cp.shard(ours, 1, lengths), cp.shard(whole, 1, lengths))


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize(("comm", "a2a_size"), MODES)
def test_results_and_gradients(pool, comm, a2a_size, name):
    pool.run(4, compare, comm, a2a_size, name)


def test_compiled(pool):
    pool.run(4, compare, "a2a+p2p", 2, "dense", is_compiled=True)


def replicate(comm):
    cp = unattn.ContextParallel(groups[2], comm, order="contiguous")
    torch.manual_seed(0)
    whole = torch.randn(1, 14, 2, 8, dtype=torch.float64)

    def shard(x):
        return torch.cat([x[:, :5], cp.shard(x[:, 5:])], 1)

    out = cp.attention(*[shard(whole)] * 3, is_causal=True, replicated=5, seqlens=[9])
    torch.testing.assert_close(out, shard(unattn.attention(whole, whole, whole, is_causal=True)))


@pytest.mark.parametrize("comm", ["p2p", "a2a"])
def test_replicated_tokens(pool, comm):
    pool.run(2, replicate, comm)


def deal():
    make = functools.partial(unattn.ContextParallel, groups[2])
    with pytest.raises(ValueError, match="order must be one of"):
        make(order="striped")
    cp = pickle.loads(pickle.dumps(make(order="contiguous")))
    shard = cp.shard(torch.arange(5), 0, fill=-1)
    return shard.tolist(), cp.unshard(shard, 0).tolist()


def test_each_rank_gets_one_chunk_after_pickling_too(pool):
    assert pool.run(2, deal) == [([0, 1, 2], [0, 1, 2, 3, 4, -1]), ([3, 4, -1], [0, 1, 2, 3, 4, -1])]
