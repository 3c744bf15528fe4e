"""CUDA graphs, side streams, other devices, and the promise not to synchronise."""

import contextlib

import pytest
import torch

import unattn
from tests.harness.call import Call
from tests.harness.checker import check
from tests.harness.running import DENSE, FORMS, PACKED, assert_same, bind, results_of
from tests.harness.targets import DEVICE

pytestmark = pytest.mark.gpu


@contextlib.contextmanager
def no_synchronising():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def capture(function, args):
    """The graph, and its results. The leaves are made in there, so that no gradient belongs to another stream."""

    def run():
        return results_of(function, *(x.detach().requires_grad_(x.requires_grad) for x in args))

    run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = run()
    return graph, results


def tensors_of(call):
    return [x.detach() for x in (*call.args, *call.kwargs.values()) if isinstance(x, torch.Tensor)]


@pytest.mark.parametrize("form", FORMS)
def test_a_graph_replays_with_new_inputs_and_lengths(target, backend, form):
    case = FORMS[form]
    target.require(case)
    captured = Call(case, DEVICE, wild_padding=False)
    graph, results = capture(bind(captured, backend), captured.args)
    reversed_lengths = {"q_lens": case.q_lens[::-1], "kv_lens": case.kv_lens and case.kv_lens[::-1]}
    new = Call(case.but(seed=1, **reversed_lengths), DEVICE, wild_padding=False)
    for static, fresh in zip(tensors_of(captured), tensors_of(new), strict=True):
        static.copy_(fresh)
    expected = results_of(bind(new, backend), *new.args)
    for _ in range(2):
        graph.replay()
        assert_same(results, expected)


@pytest.mark.parametrize("lengths_as", ["list", "cpu", "device"])
def test_auto_is_captured_without_max_seqlen(lengths_as):
    call = Call(PACKED.but(lengths_as=lengths_as), DEVICE)
    graph, results = capture(bind(call), call.args)
    graph.replay()
    assert_same(results, results_of(bind(call), *call.args))


def test_auto_draws_new_dropout_at_each_replay():
    call = Call(DENSE.but(dropout=0.5), DEVICE)
    graph, (out, *_) = capture(bind(call), call.args)
    graph.replay()
    first = out.clone()
    graph.replay()
    assert out.isfinite().all() and not torch.equal(first, out)


@pytest.mark.parametrize("form", FORMS)
def test_a_call_with_max_seqlen_never_synchronises(target, backend, form):
    target.require(FORMS[form])
    call = Call(FORMS[form].but(seed=2), DEVICE, wild_padding=False)
    with no_synchronising():
        first, repeated = (results_of(bind(call, backend), *call.args) for _ in range(2))
    assert_same(repeated, first)


def test_auto_never_synchronises_when_compiled():
    call = Call(PACKED.but(lengths_as="device"), DEVICE)
    torch.compiler.reset()
    compiled = torch.compile(unattn.attention, backend="aot_eager", fullgraph=True)
    expected = results_of(compiled, *call.args, **call.kwargs)
    with no_synchronising():
        results = results_of(compiled, *call.args, **call.kwargs)
    assert_same(results, expected)


def test_auto_validates_bounded_lengths_only_under_unattn_check(monkeypatch):
    call = Call(PACKED.but(grad=False), DEVICE)
    monkeypatch.delenv("UNATTN_CHECK", raising=False)
    bind(call, "math")(*call.args, max_seqlen_Q=100)
    monkeypatch.setenv("UNATTN_CHECK", "1")
    with pytest.raises(ValueError, match="max_seqlen_Q must be at least the longest length, 140, got 100"):
        bind(call, "math")(*call.args, max_seqlen_Q=100)


@pytest.mark.parametrize("form", ["dense", "packed"])
def test_a_side_stream(target, backend, form):
    target.require(FORMS[form])
    call = Call(FORMS[form], DEVICE)
    expected = results_of(bind(call, backend), *call.args)
    late = [torch.zeros_like(x) for x in call.args]
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(20_000_000)  # a kernel on any other stream would read the zeros
        args = [x.copy_(source.detach()).requires_grad_() for x, source in zip(late, call.args, strict=True)]
        results = results_of(bind(call, backend), *args)
    torch.cuda.synchronize()
    assert_same(results, expected)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_device_that_is_not_current(backend):
    check(DENSE, backend, "cuda:1")
    assert torch.cuda.current_device() == 0
