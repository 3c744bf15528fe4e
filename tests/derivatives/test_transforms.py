"""Each transform, in eager, compiled and recorded calls and in the stand-ins: right, or an error, and never zero."""

import functools

import pytest
import torch
from torch.autograd import forward_ad
from torch.func import grad, hessian, jacfwd, jacrev, jvp, vjp, vmap
from torch.utils.checkpoint import checkpoint

import unattn
from tests.api.test_recorded import RECORDER_NAMES, RECORDERS
from tests.harness.doubles import Double
from tests.harness.oracle import attend_batch
from tests.harness.targets import DEVICE, built_in
from unattn.backends.math import Math
from unattn.compat import cosmos, flash_attn, flash_attn_interface
from unattn.problem import FEATURES

pytestmark = pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.(trace|script)")
CAUSAL = functools.partial(unattn.attention, is_causal=True)


def ours(x, attend=CAUSAL):
    return attend(x, x.cos(), x * x)


def formula(x):
    return attend_batch(x, x.cos(), x * x, causal=True)[0]


class Layer(torch.nn.Module):
    def forward(self, x):
        return ours(x)


def scalar(f):
    return lambda x: f(x).sin().sum()


def dual(f, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(f(forward_ad.make_dual(x, x.sin()))).tangent


def gradient(f, x, **options):
    return torch.autograd.grad(scalar(f)(x), x, **options)[0]


def double_backward(f, x):
    x = x.clone().requires_grad_()
    return gradient(lambda x: gradient(f, x, create_graph=True), x)


def dual_backward(f, x):
    return dual(functools.partial(gradient, f), x.clone().requires_grad_())


def backward_of_jvp(f, x):
    return gradient(lambda x: torch.mul(*jvp(f, (x,), (x.sin(),))), x.clone().requires_grad_())


def mapped_backward(f, x):
    out = f(x := x.clone().requires_grad_())
    return vmap(lambda g: torch.autograd.grad(out, x, g, retain_graph=True)[0])(torch.stack([x, x.sin()]).detach())


FUNCTIONAL = {
    "grad": lambda f, x: grad(scalar(f))(x),
    "vjp": lambda f, x: vjp(f, x)[1](x.sin())[0],
    "jvp": lambda f, x: jvp(f, (x,), (x.sin(),))[1],
    "dual": dual,
    "vmap": lambda f, x: vmap(f)(torch.stack([x, x.sin()])),
    "vmap of grad": lambda f, x: vmap(grad(scalar(f)))(torch.stack([x, x.sin()])),
    "grad of vmap": lambda f, x: grad(scalar(vmap(f)))(torch.stack([x, x.sin()])),
    "jacrev": lambda f, x: jacrev(f)(x),
    "jacfwd": lambda f, x: jacfwd(f)(x),
    "hessian": lambda f, x: hessian(scalar(f))(x),
    "jacrev of jacrev": lambda f, x: jacrev(jacrev(scalar(f)))(x),
    "jacrev of jacfwd": lambda f, x: jacrev(jacfwd(scalar(f)))(x),
}
TRANSFORMS = FUNCTIONAL | {
    "double backward": double_backward,
    "dual backward": dual_backward,
    "backward of jvp": backward_of_jvp,
    "mapped backward": mapped_backward,
    "vhp": lambda f, x: torch.autograd.functional.vhp(scalar(f), x, x.sin())[1],
}
BEYOND = {
    "jacfwd of jacfwd": lambda f, x: jacfwd(jacfwd(scalar(f)))(x),
    "jvp of jvp": lambda f, x: jvp(lambda x: jvp(f, (x,), (x,))[1], (x,), (x,))[1],
    "third, in reverse": lambda f, x: grad(scalar(grad(scalar(grad(scalar(f))))))(x),
    "third, forward last": lambda f, x: jvp(grad(scalar(grad(scalar(f)))), (x,), (x,))[1],
    "third, forward twice": lambda f, x: jacfwd(hessian(scalar(f)))(x),
    "third, by autograd": lambda f, x: double_backward(functools.partial(gradient, f, create_graph=True), x),
}


@pytest.fixture
def x():
    torch.compiler.reset()
    return torch.randn(1, 4, 2, 2, dtype=torch.float64, device=DEVICE)


def assert_right(got, name, x):
    expected = TRANSFORMS[name](formula, x)
    assert expected.abs().max() > 0.01
    torch.testing.assert_close(got, expected)


@pytest.mark.parametrize("name", TRANSFORMS)
def test_eager(name, x):
    ours(x), ours(x.clone().requires_grad_())  # so that the call cache has both
    assert_right(TRANSFORMS[name](ours, x), name, x)


@pytest.mark.parametrize("recorder", RECORDER_NAMES)
def test_around_a_recorded_program(recorder, x):
    program = RECORDERS[recorder](Layer(), (x,))
    for name, transform in TRANSFORMS.items():
        if "export" in recorder and "dual" in name:
            with pytest.raises(NotImplementedError, match="compiled or exported program"):
                transform(program, x)
        else:
            assert_right(transform(program, x), name, x)


@pytest.mark.parametrize("name", FUNCTIONAL)
def test_inside_compile(name, x):
    compiled = torch.compile(lambda x: FUNCTIONAL[name](ours, x), fullgraph=True, backend="aot_eager")
    assert_right(compiled(x), name, x)


def test_a_compiled_tangent_takes_any_length(x):
    compiled = torch.compile(
        functools.partial(FUNCTIONAL["jvp"], ours), fullgraph=True, backend="aot_eager", dynamic=True
    )
    for tokens in (5, 7):
        x = torch.randn(3, tokens, 2, 4, dtype=x.dtype, device=DEVICE)
        assert_right(compiled(x), "jvp", x)


@pytest.mark.parametrize("compiler", ["eager", "inductor"])
def test_training_through_a_compiled_tangent(compiler, x):
    def loss(f, x):
        return (f(x) * FUNCTIONAL["jvp"](f, x * 2) * dual(f, x * 3)).sum()

    x.requires_grad_()
    got = torch.compile(functools.partial(loss, ours), fullgraph=True, backend=compiler)(x)
    torch.testing.assert_close(torch.autograd.grad(got, x), torch.autograd.grad(loss(ours, x), x))


def test_a_mapped_capture_inside_compile(x):
    def attend(table):
        return unattn.attention(x, x, x, score_mod=lambda s, b, h, q, kv: s * table[kv])

    tables = torch.randn(2, 4, dtype=x.dtype, device=DEVICE)
    got = torch.compile(vmap(grad(scalar(attend))), fullgraph=True, backend="aot_eager")(tables)
    torch.testing.assert_close(got, torch.stack([gradient(attend, t.clone().requires_grad_()) for t in tables]))


@pytest.mark.parametrize("name", ["jvp", "vmap"])
def test_a_transform_around_a_compiled_function_is_right_unless_torch_refuses_it(name, x):
    try:
        got = TRANSFORMS[name](torch.compile(ours, backend="aot_eager"), x)
    except RuntimeError as error:
        assert "torch.func" in str(error) or "functorch" in str(error)
    else:
        assert_right(got, name, x)


@pytest.mark.parametrize("name", ["dual", "dual backward", "double backward"])
def test_autograd_around_a_compiled_function_is_an_error(name, x):
    with pytest.raises(RuntimeError, match=r"compiled or exported program|jvp function|double backward|donated"):
        TRANSFORMS[name](torch.compile(ours, backend="aot_eager"), x)


@pytest.mark.parametrize("name", BEYOND)
def test_what_is_beyond_the_passes_is_an_error(name, x):
    for function in (ours, RECORDERS["export"](Layer(), (x,))):
        with pytest.raises(RuntimeError, match=r"has no (third|forward-mode) derivative"):
            BEYOND[name](function, x)


@pytest.mark.parametrize("strategy", ["reverse-mode", "forward-mode"])
def test_autograds_vectorized_jacobian_and_hessian(strategy, x, monkeypatch):
    own, sizes = Math.backward, []
    monkeypatch.setattr(Math, "backward", lambda *given: sizes.append(given[1].sequences) or own(*given))
    on_math = functools.partial(ours, attend=functools.partial(CAUSAL, backend="math"))
    assert_right(torch.autograd.functional.jacobian(on_math, x, vectorize=True, strategy=strategy), "jacrev", x)
    assert sizes == ([x.numel()] if strategy == "reverse-mode" else [])
    options = {"vectorize": True, "outer_jacobian_strategy": strategy}
    assert_right(torch.autograd.functional.hessian(scalar(ours), x, **options), "hessian", x)


@pytest.mark.parametrize("mapped", [0, 1], ids=["out", "lse"])
def test_batched_gradients_can_be_differentiated(mapped, x):
    def second(attend):
        result = attend(x, x.cos(), x * x)[mapped]
        upstream = torch.stack([result.sin(), result.cos()]).detach()
        (grads,) = torch.autograd.grad(result, x, upstream, is_grads_batched=True, create_graph=True)
        return grads, *torch.autograd.grad(grads.square().sum(), x)

    x.requires_grad_()
    expected = second(functools.partial(attend_batch, causal=True))
    torch.testing.assert_close(second(functools.partial(CAUSAL, return_lse=True)), expected)


def test_checkpointing_under_a_double_backward(x):
    assert_right(double_backward(functools.partial(checkpoint, ours, use_reentrant=False), x), "double backward", x)


def heads_first(function):
    return lambda *qkv: function(*(x.transpose(1, 2) for x in qkv)).transpose(1, 2)


def varlen(q, k, v):
    offsets = torch.tensor([0, 4], dtype=torch.int32, device=DEVICE)
    return flash_attn.flash_attn_varlen_func(q[0], k[0], v[0], offsets, offsets, 4, 4, causal=True)[None]


STAND_INS = {
    "sdpa": heads_first(functools.partial(unattn.scaled_dot_product_attention, is_causal=True)),
    "flex": heads_first(
        functools.partial(unattn.flex_attention, score_mod=lambda s, b, h, q, kv: torch.where(q >= kv, s, -torch.inf))
    ),
    "flash_attn": functools.partial(flash_attn.flash_attn_func, causal=True),
    "flash_attn varlen": varlen,
    "flash_attn_interface": functools.partial(flash_attn_interface.flash_attn_func, causal=True),
    "cosmos": lambda *qkv: cosmos.attention(*qkv, is_causal=True, causal_type=cosmos.CausalType.TopLeft),
    "neighborhood": functools.partial(unattn.neighborhood_attention, window_size=4, is_causal=True),
}


@pytest.mark.parametrize("stand_in", STAND_INS)
def test_the_stand_ins(stand_in, x):
    for name in ("dual", "double backward", "vmap of grad", "hessian"):
        assert_right(TRANSFORMS[name](functools.partial(ours, attend=STAND_INS[stand_in]), x), name, x)


@pytest.mark.parametrize("name", ["jvp", "dual", "double backward"])
def test_a_plug_in_gets_them_but_not_with_dropout(name, x):
    plug_in = Double(features=FEATURES, dtypes=[torch.float64])
    attend = functools.partial(unattn.attention, is_causal=True, backend=plug_in.name)
    with built_in([plug_in, Math()]):
        assert_right(TRANSFORMS[name](functools.partial(ours, attend=attend), x), name, x)
        with pytest.raises(unattn.UnsupportedError, match="need backend='math'"):
            TRANSFORMS[name](lambda x: attend(x, x, x, dropout_p=0.5), x)


INFERENCE = {
    "paged": lambda x: unattn.attention(x, x, x, seqlens_KV=[4], page_table=x.new_zeros((1, 1), dtype=torch.int32)),
    "float8": lambda x: unattn.attention(x, *[x.detach().to(torch.float8_e4m3fn)] * 2),
    "alibi": lambda x: unattn.attention(x, x, x, alibi_slopes=x[0, 0, 0]),
    "fp8=": lambda x: unattn.attention(*[x.bfloat16()] * 3, fp8=unattn.Fp8()),
}


@pytest.mark.parametrize("call", INFERENCE)
@pytest.mark.parametrize("name", ["jvp", "dual", "hessian", "double backward"])
def test_what_has_no_such_derivative_says_so(call, name, x):
    INFERENCE[call](x)  # so that the call cache has it
    with pytest.raises((RuntimeError, ValueError), match=r"has no \S+ derivative|for inference|no gradient|functorch"):
        TRANSFORMS[name](INFERENCE[call], x)


def test_a_tangent_reaches_out(x):
    assert_right(dual(lambda x: unattn.attention(x, x.cos(), x * x, True, out=x.new_empty(x.shape)), x), "dual", x)
