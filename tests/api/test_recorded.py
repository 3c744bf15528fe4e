"""A recorded program is right on inputs that differ from its example, or raises."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

import unattn
from tests.harness.running import assert_same, results_of
from tests.harness.targets import DEVICE, DTYPE

pytestmark = pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.trace")
RECORDERS = {
    "export": lambda module, args: torch.export.export(module, args).module(),
    "strict export": lambda module, args: torch.export.export(module, args, strict=True).module(),
    "jit.trace": lambda module, args: torch.jit.trace(module, args, check_trace=False),
    "make_fx": lambda module, args: make_fx(module)(*args),
}
RECORDER_NAMES = [pytest.param(name, marks=[pytest.mark.torchscript] * (name == "jit.trace")) for name in RECORDERS]


class Layer(torch.nn.Module):
    def __init__(self, *names, **options):
        super().__init__()
        self.names, self.options = names, options

    def forward(self, query, key, value, *others):
        return unattn.attention(query, key, value, **dict(zip(self.names, others, strict=True)), **self.options)


@pytest.fixture(params=RECORDER_NAMES)
def record(request):
    return RECORDERS[request.param]


def normal(*shape, dtype=DTYPE):
    return torch.randn(shape, device=DEVICE, dtype=dtype)


def qkv(queries=24, keys=24, dtype=DTYPE):
    return tuple(normal(2, tokens, 2, 64, dtype=dtype) for tokens in (queries, keys, keys))


def test_a_full_mask_after_an_expanded_example(record):
    layer, args = Layer("attn_mask"), (*qkv(), normal(2, 1, 24, 24))
    program = record(layer, (*qkv(), normal(2, 1, 1, 24).expand(2, 1, 24, 24)))
    assert_same([program(*args)], [layer(*args)])


def test_gradients_after_an_example_that_needed_none(record):
    layer, args = Layer("attn_mask", "sinks"), (*qkv(), normal(2, 1, 24, 24), normal(2))
    program = record(layer, args)
    args = [x.requires_grad_() for x in args]
    assert_same(results_of(program, *args), results_of(layer, *args))


def test_a_gradient_that_cannot_be_had_is_an_error(record):
    slopes = normal(2, dtype=torch.float32)
    with pytest.raises((ValueError, RuntimeError), match="alibi_slopes gets no gradient"):
        record(Layer("alibi_slopes"), (*qkv(), slopes))(*qkv(), slopes.clone().requires_grad_())


@pytest.mark.parametrize("how", ["jvp", "dual"])
def test_a_tangent_of_computed_float8_is_an_error_and_never_zero(record, how):
    if record is RECORDERS["jit.trace"]:
        pytest.skip("jit.trace cannot record the bit casts of computed float8")
    args = qkv(dtype=torch.bfloat16)
    program = record(Layer(fp8=unattn.Fp8()), args)
    with pytest.raises(RuntimeError, match="no forward-mode derivative"):
        if how == "jvp":
            torch.func.jvp(program, args, qkv(dtype=torch.bfloat16))
        with forward_ad.dual_level():
            program(forward_ad.make_dual(args[0], args[1]), *args[1:])


@pytest.mark.torchscript
@pytest.mark.parametrize("causal_type", ["top_left", "bottom_right"])
def test_a_trace_of_equal_lengths_aligns_unequal_ones(causal_type):
    layer, args = Layer(is_causal=True, causal_type=causal_type), qkv(5, 40)
    assert_same([torch.jit.trace(layer, qkv())(*args)], [layer(*args)])


@pytest.mark.torchscript
@pytest.mark.parametrize(
    "args, message",
    [
        (lambda: qkv(5, 40), "needs equal lengths"),
        (lambda: (*qkv()[:2], qkv(dtype=torch.float64)[2]), "must share one of"),
        (lambda: (*qkv()[:2], qkv(keys=9)[2]), "value must have key's shape"),
    ],
)
def test_a_trace_validates_what_it_is_given(args, message):
    with pytest.raises(RuntimeError, match=message):
        torch.jit.trace(Layer(is_causal=True), qkv())(*args())


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_an_aot_inductor_package_runs(tmp_path):
    layer, args = Layer("attn_mask", is_causal=True, return_lse=True), (*qkv(), normal(24, 24))
    path = torch._inductor.aoti_compile_and_package(
        torch.export.export(layer, args), package_path=str(tmp_path / "a.pt2")
    )
    assert_same(torch._inductor.aoti_load_package(path)(*args), layer(*args))
