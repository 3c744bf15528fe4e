"""Faults that attention kernels have had, where the test needs more than one Case of the catalogue."""

import math

import pytest
import torch

import unattn
from tests.harness.call import Call
from tests.harness.case import Case
from tests.harness.checker import assert_close, check
from tests.harness.oracle import attend_batch
from tests.harness.targets import DEVICE, DTYPE, ON_GPU

BASE = Case(q_lens=(150,), heads=2, dtype=DTYPE)


def test_a_causal_window_of_three_shows_four_keys(target, backend):
    case = BASE.but(q_lens=(64,), data="zero_query", causal=True, window=(3, 0), grad=False, lse=False)
    target.require(case)
    call = Call(case, DEVICE)
    identity = torch.eye(64, device=DEVICE, dtype=DTYPE)[None, :, None].expand(1, 64, 2, 64)
    out = unattn.attention(call.query, call.key, identity, backend=backend, **call.kwargs)
    assert (out[0, :, 0] != 0).sum(1).tolist() == [1, 2, 3] + [4] * 61


def test_the_lse_is_a_natural_log(target, backend):
    target.require(case := BASE.but(data="zero_query", grad=False))
    call = Call(case, DEVICE)
    _, lse = unattn.attention(*call.args, backend=backend, **call.kwargs)
    torch.testing.assert_close(lse, torch.full_like(lse, math.log(150)), atol=1e-4, rtol=0)


def test_a_loss_on_the_lse_alone_reaches_query_and_key(target, backend):
    target.require(BASE)
    call = Call(BASE, DEVICE)
    _, lse = unattn.attention(*call.args, backend=backend, **call.kwargs)
    dq, dk, dv = torch.autograd.grad(lse.sum(), call.args)
    right = torch.autograd.grad(attend_batch(*call.args)[1].sum(), call.args[:2])
    assert_close(dq, right[0], "dq")
    assert_close(dk, right[1], "dk")
    assert not dv.any()


def test_two_merged_halves_have_the_gradients_of_the_whole(target, backend):
    target.require(BASE)
    call = Call(BASE, DEVICE)
    query, key, value = call.args
    halves = [
        unattn.attention(query, key[:, part], value[:, part], return_lse=True, backend=backend)
        for part in (slice(75), slice(75, None))
    ]
    out, _ = unattn.merge_attentions(*zip(*halves, strict=True))
    right, _ = attend_batch(*call.args)
    assert_close(out, right, "out")
    upstream = call.make_gradient(out)
    grads = (torch.autograd.grad(x, call.args, upstream.to(x.dtype)) for x in (out, right))
    for name, got, expected in zip(("dq", "dk", "dv"), *grads, strict=True):
        assert_close(got, expected, name)


@pytest.mark.parametrize("bound", [300, 301, 4096, 2**40])
def test_any_upper_bound_on_the_lengths_will_do(target, backend, bound):
    case = BASE.but(q_lens=(300, 20), q_form="packed", lengths_as="bounded", causal=True, grad=False, lse=False)
    if not target.takes(case):
        case = case.but(q_lens=(300,), q_form="dense")  # where the bound is ignored
    target.require(case)
    call = Call(case, DEVICE)
    out = unattn.attention(*call.args, backend=backend, **call.kwargs | {"max_seqlen_Q": bound})
    right, _ = attend_batch(*(x[:, :300] for x in call.args), causal=True)
    assert_close(out[:, :300], right)


@pytest.mark.parametrize("where", ["query", "key"])
def test_a_nan_shows_in_the_rows_that_see_it(target, backend, where):
    target.require(case := BASE.but(causal=True, grad=False, lse=False))
    call = Call(case, DEVICE)
    getattr(call, where)[0, 140, 1, 7] = math.nan
    is_nan = unattn.attention(*call.args, backend=backend, **call.kwargs).isnan()[0]
    assert is_nan[140 : 141 if where == "query" else None, 1].all()
    assert not is_nan[:, 0].any()


def test_a_row_masked_by_huge_finite_values_stays_finite(target, backend):
    case = BASE.but(mask="float", mask_axes="qk", lse=False)
    target.require(case)
    call = Call(case, DEVICE)
    call.mask.clamp_(min=torch.finfo(DTYPE).min)
    out = unattn.attention(*call.args, backend=backend, **call.kwargs)
    assert all(x.isfinite().all() for x in (out, *torch.autograd.grad(out, call.args, call.make_gradient(out))))
    assert_close(out[:, 4:], attend_batch(*call.args, mask=call.mask)[0][:, 4:])


def test_deterministic_gradients_repeat_bit_for_bit(target, backend):
    length, runs = (2048, 30) if ON_GPU else (100, 3)
    case = BASE.but(q_lens=(length,) * 2, heads=8, heads_kv=4, dim=128, deterministic=True, lse=False)
    target.require(case)
    call = Call(case, DEVICE)
    out = unattn.attention(*call.args, backend=backend, **call.kwargs)
    upstream = call.make_gradient(out)
    first = torch.autograd.grad(out, call.args, upstream, retain_graph=True)
    for _ in range(runs):
        again = torch.autograd.grad(out, call.args, upstream, retain_graph=True)
        assert all(map(torch.equal, first, again))


def test_one_shape_again_with_other_strides_dtype_and_options(target, backend):
    changes = [{}, {}, {"strides": "wide"}, {"strides": "offset1"}, {"strides": "permuted"}, {"dtype": torch.float16}]
    changes += [{"grad": False}, {"scale": 0.2}, {"causal": True}, {"seed": 1}]
    for case in filter(target.takes, (BASE.but(**change) for change in changes)):
        check(case, backend, DEVICE)


def test_one_shape_again_with_other_lengths(target, backend):
    case = BASE.but(q_lens=(140, 20, 40), q_form="packed", lengths_as="bounded", causal=True)
    target.require(case)
    for lengths in ((140, 20, 40), (60, 0, 140), (30, 140, 30)):
        check(case.but(q_lens=lengths), backend, DEVICE)


def test_inputs_are_left_as_they_were(target, backend):
    case = BASE.but(sinks=True, scale=-0.1, lse_grad=True)
    target.require(case)
    call = Call(case, DEVICE)
    before = [x.detach().clone() for x in call.leaves().values()]
    results = unattn.attention(*call.args, backend=backend, **call.kwargs)
    others = [*results, *map(call.make_gradient, results)]
    before += [x.detach().clone() for x in others]
    torch.autograd.grad(results, [*call.leaves().values()], others[2:])
    assert all(map(torch.equal, before, [*call.leaves().values(), *others]))


def test_float32_is_not_rounded_when_torch_allows_that(target, backend):
    case = BASE.but(dtype=torch.float32, grad=False, lse=False)
    target.require(case)
    call = Call(case, DEVICE)
    torch.set_float32_matmul_precision("medium")
    try:
        out = unattn.attention(*call.args, backend=backend, **call.kwargs)
    finally:
        torch.set_float32_matmul_precision("highest")
    assert_close(out, attend_batch(*call.args)[0])


def test_dropout_follows_the_generator(target, backend):
    case = BASE.but(dropout=0.5, lse=False)
    target.require(case)
    call = Call(case, DEVICE)
    query, key, value = (x[:, :, :1].expand(2, -1, 2, -1) for x in call.args)
    draws = []
    for reseed in (True, False, True):
        if reseed:
            torch.manual_seed(1)
        draws.append(unattn.attention(query, key, value, backend=backend, **call.kwargs))
    first, second, replayed = draws
    assert torch.equal(first, replayed) and not torch.equal(first, second)
    assert not torch.equal(first[0], first[1]), "two sequences share a mask"
    assert not torch.equal(first[:, :, 0], first[:, :, 1]), "two heads share a mask"


def test_a_paged_cache_is_not_padded_to_its_longest_sequence_on_a_cpu():
    lengths = [16] * 63 + [32768]
    table = torch.arange(2048, dtype=torch.int32).repeat(64, 1)
    for dtype in (torch.float32, torch.float8_e4m3fn):
        cache = torch.randn(2048, 16, 1, 8).to(dtype)
        chosen = unattn.explain(torch.randn(64, 1, 2, 8), cache, cache, seqlens_KV=lengths, page_table=table)
        assert chosen.backend == ("sdpa" if dtype == torch.float32 else "math") and chosen.rewrites == []


@pytest.mark.parametrize("batch, tokens, lengths", [(1, 120000, [4] * 30000), (30000, 8, [4] * 30000)])
def test_many_tiny_sequences_are_batched_on_a_cpu(batch, tokens, lengths):
    x = torch.empty(64).expand(batch, tokens, 4, 64)
    assert unattn.explain(x, x, x, seqlens_Q=lengths).backend == "math"
    assert unattn.explain(*[x.reshape(1, -1, 4, 64)] * 3, seqlens_Q=[400] * 300).backend == "sdpa"


@pytest.mark.parametrize("lengths", [{"seqlens_Q": [30]}, {"cumulative_seqlen_Q": [0, 30]}], ids=str)
@pytest.mark.parametrize("size", [30, 40])
def test_one_packed_sequence_and_a_tail_take_a_mask_of_either_size(target, backend, lengths, size):
    target.require(Case(q_lens=(30,), q_form="padded", mask="float", dtype=DTYPE, grad=False))
    x, mask = torch.randn(1, 40, 2, 64, device=DEVICE, dtype=DTYPE), torch.randn(size, size, device=DEVICE, dtype=DTYPE)
    out = unattn.attention(x, x, x, attn_mask=mask, backend=backend, **lengths)
    assert_close(out[:, :30], attend_batch(*[x[:, :30]] * 3, mask=mask[:30, :30])[0])
    assert not out[:, 30:].any()


@pytest.mark.parametrize("shape", [(40, 40), (1, 40)])
def test_a_mask_as_long_as_the_packed_row_gets_a_warning(shape):
    x, mask = torch.randn(1, 40, 2, 64), torch.randn(shape)
    with pytest.warns(UserWarning, match="top-left corner"):
        out = unattn.attention(x, x, x, attn_mask=mask, seqlens_Q=[30, 10])
    assert_close(out[:, 30:], attend_batch(*[x[:, 30:]] * 3, mask=mask[:10, :10])[0])
