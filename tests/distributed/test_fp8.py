"""Computed float8 over shards: its error, its scales, and what it puts on the wire."""

import functools

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

import unattn
from tests.distributed.cases import COMMS, Case
from tests.distributed.compare import context_of, draw, relative_errors
from tests.distributed.pool import groups
from tests.distributed.test_errors import forbid_sending
from tests.fp8.formats import SCALINGS, relative_error
from tests.harness.targets import DEVICE
from unattn.distributed.link import Link

BASE = Case(dim=32, dim_v=32, lengths=(125,), dtype=torch.bfloat16, causal=True, device=DEVICE.type)
MODELS = [
    BASE,
    BASE.but(layout="thd", lengths=(90, 0, 1, 37), window=(20, 0), sinks="learned", heads=6, heads_kv=3, lse=True),
    BASE.but(layout="sbhd", causal=False, mask="1hqk", alibi=True, dim_v=16, dtype=torch.float16, max_logit=True),
]
in_each_mode = pytest.mark.parametrize("comm", COMMS)


def in_mode(case, comm):
    return case.but(comm=comm, ranks=4 if comm == "a2a+p2p" else 2)


def qkv_of(case):
    given = draw(case)
    return [given[name] for name in ("query", "key", "value")]


@in_each_mode
@pytest.mark.parametrize("scaling", SCALINGS)
@pytest.mark.parametrize("model", MODELS, ids=["plain", "packed", "biased"])
def test_the_error_is_that_of_one_device(pool, comm, scaling, model):
    case, make_fp8 = in_mode(model, comm), functools.partial(unattn.Fp8, scaling, backward=model.layout != "thd")
    by_rank = pool.run(case.ranks, relative_errors, case, make_fp8)
    assert all(0.02 < errors["out"][0] < 0.06 for errors in by_rank)
    results = [(name, *pair) for errors in by_rank for name, pair in errors.items()]
    print(f"largest ratio: {max(sharded / alone for _, sharded, alone in results):.3f}")
    assert [(name, sharded, alone) for name, sharded, alone in results if not sharded <= 1.5 * alone < 0.3] == []


def train_on_uneven_ranks(case):
    """One token dwarfs the rest and the inputs grow, so a scale of the rank's own would show."""
    cp, sharded, alone = context_of(case), unattn.Fp8("delayed", True), unattn.Fp8("delayed", True)
    for size in (1, 8, 3):
        whole = qkv_of(case)
        whole[2] *= size
        whole[2][:, -1] *= 16
        grad_out = whole[2].repeat_interleave(2, 2)
        whole = [x.requires_grad_() for x in whole]
        right = unattn.attention(*whole, True, backend="math", fp8=alone)
        right_grads = torch.autograd.grad(right, whole, grad_out)

        is_padding = ~cp.shard(torch.ones_like(right[..., :1, :1], dtype=torch.bool))
        *shards, grad_out = (cp.shard(x.detach()).masked_fill(is_padding, 1e6) for x in (*whole, grad_out))
        shards = [x.requires_grad_() for x in shards]
        layer = functools.partial(cp.attention, is_causal=True, seqlens=case.lengths, backend="math", fp8=sharded)
        out = checkpoint(layer, *shards, use_reentrant=False)
        for got, wanted in zip((out, *torch.autograd.grad(out, shards, grad_out)), (right, *right_grads), strict=True):
            assert relative_error(cp.unshard(got, 1, case.lengths), wanted) < 0.02
    torch.testing.assert_close(sharded.state_dict(), alone.state_dict(), rtol=0, atol=0)


@in_each_mode
def test_every_rank_has_one_devices_scales_even_when_checkpointed(pool, comm):
    case = in_mode(BASE, comm)
    pool.run(case.ranks, train_on_uneven_ranks, case)


def bytes_sent(case, fp8, train=False):
    cp, exchange, sizes = context_of(case), Link.exchange, []
    shards = [cp.shard(x).requires_grad_(train) for x in qkv_of(case)]

    def counted(link, *parts):
        sizes.extend(rows.nbytes for part in parts for _, rows in part.sends)
        return exchange(link, *parts)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Link, "exchange", counted)
        out = cp.attention(*shards, seqlens=case.lengths, fp8=fp8)
        if train:
            out.sum().backward()
    return sum(sizes)


@in_each_mode
def test_float8_halves_what_it_can_of_the_traffic(pool, comm):
    case = in_mode(BASE.but(heads_kv=4), comm)

    def share(fp8, train=False):
        narrow, wide = (sum(pool.run(case.ranks, bytes_sent, case, each, train)) for each in (fp8, None))
        print(f"{comm}, {fp8}, {train=}: {narrow / wide:.0%} of the bytes")
        return narrow / wide

    assert share(unattn.Fp8(output=True)) == 0.5
    # A 16-bit output goes back as it is, and so do gradients.
    assert share(unattn.Fp8()) <= (5 / 8 if "a2a" in comm else 0.5)
    assert share(unattn.Fp8("delayed"), train=True) <= (13 / 16 if "a2a" in comm else 2 / 3)


def stay_in_float8(case):
    cp, fp8 = context_of(case), unattn.Fp8(output=True)
    query, key, value = qkv_of(case)
    value[:, -1] *= 64
    for kv, descale in (((key, value), None), ([x.to(torch.float8_e5m2) for x in (key, value)], (None, 0.5, 2.0))):
        options = dict(is_causal=True, return_lse=True, descale=descale, backend="math", fp8=fp8)
        out, lse, scale = cp.attention(*map(cp.shard, (query, *kv)), seqlens=case.lengths, **options)
        right, right_lse, right_scale = unattn.attention(query, *kv, **options)
        assert out.dtype == right.dtype and scale == right_scale
        assert relative_error(cp.unshard(out.float(), 1, case.lengths), right.float()) < 0.03
        torch.testing.assert_close(cp.unshard(lse, 1, case.lengths), right_lse, atol=1e-2, rtol=0)


@in_each_mode
def test_stored_keys_and_a_float8_output(pool, comm):
    case = in_mode(BASE.but(heads=3, heads_kv=1), comm)
    pool.run(case.ranks, stay_in_float8, case)


def attend_to_little(case):
    cp = context_of(case)
    for scaling in SCALINGS:
        for lengths in ((0,), (1,), ()):
            whole = qkv_of(case.but(lengths=lengths))
            shards = [cp.shard(x, 1, lengths).requires_grad_() for x in whole]
            out = cp.attention(*shards, seqlens=lengths, fp8=unattn.Fp8(scaling, True))
            assert all(grad.isfinite().all() for grad in torch.autograd.grad(out.sum(), shards))
            right = unattn.attention(*whole, fp8=unattn.Fp8(scaling))
            torch.testing.assert_close(cp.unshard(out, 1, lengths), right)


@pytest.mark.parametrize("comm", ["p2p", "a2a"])
def test_ranks_with_no_tokens(pool, comm):
    pool.run(2, attend_to_little, in_mode(BASE, comm))


def refuse():
    cp, fp8, x = unattn.ContextParallel(groups[2]), unattn.Fp8("delayed"), torch.ones(1, 4, 2, 8).bfloat16()
    with pytest.MonkeyPatch.context() as patch:
        forbid_sending(patch)
        with pytest.raises(TypeError, match="float16 or bfloat16 inputs"):
            cp.attention(x.float(), x.float(), x.float(), fp8=fp8)
        with pytest.raises(unattn.UnsupportedError, match="softcap"):
            cp.attention(x, x, x, fp8=fp8, backend="sdpa", softcap=1.0)
        patch.setenv("UNATTN_CHECK", "1")
        with pytest.raises(ValueError, match="every rank must make the same call"):
            cp.attention(x, x, x, fp8=fp8.train(dist.get_rank(groups[2]) == 0))
    assert not fp8.history.any()


def test_a_refusal_sends_nothing_and_moves_no_history(pool):
    pool.run(2, refuse)


def train_under_ddp():
    class Layer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.gain, self.fp8 = torch.nn.Parameter(torch.ones(())), unattn.Fp8("delayed", backward=True)

        def forward(self, query, key, value):
            return unattn.attention(query * self.gain, key, value, fp8=self.fp8)

    layer = torch.nn.parallel.DistributedDataParallel(Layer(), process_group=groups[2])
    query, key, value, grad_out = torch.randn(4, 1, 32, 2, 32).bfloat16()
    size = 1024.0 ** torch.distributed.get_rank(groups[2])
    value = (value * size).requires_grad_()
    results = []
    for attend in (layer, layer, layer, unattn.attention):
        out, value.grad = attend(query, key, value), None
        out.backward(grad_out * size)
        results.append((out.detach().float(), value.grad.float()))
    return [((got - right).norm() / right.norm()).item() for got, right in zip(*results[-2:], strict=True)]


def test_under_ddp_each_rank_keeps_its_own_magnitudes(pool):
    assert all(0.01 < error < 0.15 for errors in pool.run(2, train_under_ddp) for error in errors)
