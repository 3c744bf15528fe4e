"""Computed float8 when compiled, exported, faked and captured."""

import pytest
import torch

import unattn
from tests.api.test_streams import capture, no_synchronising
from tests.api.test_tracing import RICH, attend, run
from tests.fp8.formats import SCALINGS
from tests.harness.call import Call
from tests.harness.running import DENSE, PACKED, assert_same, results_of
from tests.harness.targets import DEVICE

DENSE, PACKED, RICH = (case.but(dtype=torch.bfloat16, dim=16) for case in (DENSE, PACKED, RICH))
each_scaling = pytest.mark.parametrize("scaling", SCALINGS)


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def twins(*args, **kwargs):
    return (unattn.Fp8(*args, **kwargs).to(DEVICE) for _ in range(2))


@each_scaling
def test_every_option_compiles_as_one_graph(scaling):
    call, (one, other) = Call(RICH.but(lse_grad=True), DEVICE), twins(scaling, True)
    compiled = torch.compile(attend, backend="aot_eager", fullgraph=True)
    assert_same(run(compiled, call, fp8=one), run(attend, call, fp8=other))


def test_new_lengths_do_not_recompile():
    one, other = twins("delayed", True)
    compiled = torch.compile(attend, backend="aot_eager", fullgraph=True, dynamic=True)
    for length in (17, 130, 64, 33):
        call = Call(PACKED.but(q_lens=(length, 11, 6)), DEVICE)
        strict = torch._dynamo.config.patch(error_on_recompile=length != 17)
        with strict, torch.fx.experimental._config.patch(use_duck_shape=False):
            assert_same(run(compiled, call, fp8=one), run(attend, call, fp8=other))


def test_delayed_scaling_under_inductor():
    def layer(query, key, value, fp8):
        return unattn.attention(query * 2, key, value, True, fp8=fp8) * 2

    compiled, (one, other) = torch.compile(layer, fullgraph=True), twins("delayed", True)
    for size in (1, 4, 2):
        args = [(x.detach() * size).requires_grad_() for x in Call(DENSE, DEVICE).args]
        assert_same(results_of(compiled, *args, one), results_of(layer, *args, other))
    torch.testing.assert_close(one.state_dict(), other.state_dict())


def test_a_float8_output_compiles():
    call, fp8 = Call(DENSE.but(grad=False, lse=False), DEVICE), unattn.Fp8(output=True)
    compiled = torch.compile(attend, backend="aot_eager", fullgraph=True, dynamic=True)
    got, right = ([x.float() for x in run(function, call, fp8=fp8)] for function in (compiled, attend))
    torch.testing.assert_close(got, right, rtol=0, atol=0)


class Layer(torch.nn.Module):
    def __init__(self, scaling):
        super().__init__()
        self.fp8 = unattn.Fp8(scaling, backward=True)

    def forward(self, query, key, value):
        return unattn.attention(query, key, value, True, fp8=self.fp8)


@pytest.mark.parametrize("scaling", ["delayed", "mxfp8"])
def test_an_exported_program_takes_other_lengths_and_has_gradients(scaling):
    example, other = Call(DENSE.but(grad=False), DEVICE), Call(DENSE.but(q_lens=(40, 40)), DEVICE)
    shapes = [{1: torch.export.Dim("tokens")}] * 3
    program = torch.export.export(Layer(scaling).to(DEVICE), example.args, dynamic_shapes=shapes)
    assert_same(results_of(program.module(), *other.args), results_of(Layer(scaling), *other.args))


@each_scaling
def test_meta_tensors_give_the_real_shapes(scaling):
    args = Call(DENSE.but(dim_v=8), DEVICE).args
    traced = results_of(Layer(scaling).to("meta"), *(x.detach().to("meta").requires_grad_() for x in args))
    assert [(x.shape, x.dtype) for x in traced] == [(x.shape, x.dtype) for x in results_of(Layer(scaling), *args)]


@pytest.mark.gpu
@each_scaling
def test_a_call_never_synchronises(scaling):
    call, (one, other) = Call(PACKED, DEVICE), twins(scaling, True)
    right = run(attend, call, fp8=other)
    with no_synchronising():
        got = run(attend, call, fp8=one)
    assert_same(got, right)


@pytest.mark.gpu
@each_scaling
def test_a_graph_replays_with_new_scales(scaling):
    args, captured, eager = Call(DENSE, DEVICE).args, Layer(scaling).to(DEVICE), Layer(scaling)
    graph, results = capture(captured, args)
    results_of(eager, *args)  # as capture did, to warm up
    for _ in range(2):
        args[2].detach().mul_(4)
        graph.replay()
        assert_same(results, results_of(eager, *args))
