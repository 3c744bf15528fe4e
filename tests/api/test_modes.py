"""Checkpointing, grad modes, autocast and threads."""

import concurrent.futures
import functools

import pytest
import torch
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from tests.harness.call import Call
from tests.harness.running import DENSE, FORMS, PACKED, assert_same, bind, results_of
from tests.harness.targets import DEVICE
from unattn.dispatch.plan import Plan

SAVE_ATTENTION = functools.partial(create_selective_checkpoint_contexts, [torch.ops.unattn.attention.default])
CHECKPOINTS = {
    "reentrant": {"use_reentrant": True},
    "non-reentrant": {"use_reentrant": False},
    "selective": {"use_reentrant": False, "context_fn": SAVE_ATTENTION},
}


@pytest.mark.parametrize("kind", CHECKPOINTS)
@pytest.mark.parametrize("case", [DENSE, PACKED, DENSE.but(dropout=0.25)], ids=["dense", "packed", "dropout"])
def test_checkpointing_changes_nothing(target, backend, case, kind):
    target.require(case)
    call, results = Call(case, DEVICE), []

    def layer(query, key, value):
        return bind(call, backend)(query * 2, key, value)

    for function in (functools.partial(checkpoint, layer, **CHECKPOINTS[kind]), layer):
        torch.manual_seed(0)
        results.append(results_of(function, *call.args))
    assert_same(*results)


@pytest.mark.parametrize("axes", ["hqk", "bk"])
def test_auto_keeps_its_dropout_mask_when_a_learned_bias_is_recomputed(axes):
    call, results = Call(DENSE.but(dropout=0.25, mask="float", mask_axes=axes, mask_grad=True), DEVICE), []

    def layer(query, key, value, bias):
        return bind(call)(query, key, value, attn_mask=bias * 2)

    for function in (functools.partial(checkpoint, layer, use_reentrant=True), layer):
        torch.manual_seed(0)
        results.append(results_of(function, *call.args, call.mask))
    assert_same(*results)


@pytest.mark.parametrize("kind, forwards", [("selective", 1), ("non-reentrant", 2)])
def test_a_selective_policy_saves_the_second_forward(monkeypatch, kind, forwards):
    call, runs, forward = Call(DENSE, DEVICE), [], Plan.forward
    monkeypatch.setattr(Plan, "forward", lambda *args: runs.append(None) or forward(*args))
    results_of(functools.partial(checkpoint, bind(call, "math"), **CHECKPOINTS[kind]), *call.args)
    assert len(runs) == forwards


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad])
@pytest.mark.parametrize("form", FORMS)
def test_auto_without_gradients_then_with(form, mode):
    with mode():
        made_inside = Call(FORMS[form].but(grad=False), DEVICE)
        first, repeated = (bind(made_inside)(*made_inside.args) for _ in range(2))
    assert not any(x.requires_grad for x in first)
    call = Call(FORMS[form], DEVICE)
    expected = results_of(bind(call), *call.args)
    assert_same(first, expected[:2])
    assert_same(repeated, expected[:2])


@pytest.mark.parametrize("wanted", range(3))
def test_auto_when_one_input_alone_needs_a_gradient(wanted):
    call = Call(DENSE, DEVICE)
    expected = results_of(bind(call), *call.args)
    args = [x.detach().requires_grad_(index == wanted) for index, x in enumerate(call.args)]
    assert_same(results_of(bind(call), *args), [*expected[:2], expected[2 + wanted]])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_casts_as_it_does_for_sdpa(target, backend, dtype):
    target.require(DENSE.but(dtype=dtype))
    call = Call(DENSE.but(dtype=torch.float32), DEVICE)
    function = bind(call, backend)
    expected = results_of(lambda *qkv: function(*(x.to(dtype) for x in qkv)), *call.args)
    for _ in range(2):
        with torch.autocast(DEVICE.type, dtype):
            assert_same(results_of(function, *call.args), expected)


def test_autocast_leaves_float64_and_float8_alone():
    wide, stored = Call(DENSE.but(dtype=torch.float64), DEVICE), Call(DENSE.but(fp8="qkv", dim=128), DEVICE)
    with torch.autocast(DEVICE.type, torch.float16):
        assert bind(wide)(*wide.args)[0].dtype == torch.float64
        assert bind(stored)(*stored.args)[0].dtype == torch.bfloat16


def test_autocast_ends_with_its_block():
    call = Call(DENSE.but(dtype=torch.float32), DEVICE)
    for enabled in (False, True, False):
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled):
            assert bind(call)(*call.args)[0].dtype == (torch.bfloat16 if enabled else torch.float32)


def test_threads(target, backend):
    target.require(DENSE)
    calls = [Call(DENSE.but(q_lens=(40 + seed % 2,) * 2, seed=seed), DEVICE) for seed in range(8)]

    def run(call):
        return results_of(bind(call, backend), *call.args)

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        together = list(pool.map(run, calls))
    for call, results in zip(calls, together, strict=True):
        assert_same(results, run(call))


@pytest.mark.parametrize("layout", ["bshd", "bhsd"])
def test_out_may_be_edited_in_place(target, backend, layout):
    target.require(DENSE)
    call = Call(DENSE.but(layout=layout), DEVICE)
    out, lse = bind(call, backend)(*call.args)
    expected = out.detach() * 2
    lse.add_(1)
    assert torch.equal(out.mul_(2), expected)
    # The backward pass reads it, so that must fail loudly, as it does for SDPA.
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()
