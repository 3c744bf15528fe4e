"""What computed float8 returns: attention on the rounded inputs, close to float64, with the contract kept."""

import math

import pytest
import torch

import unattn
from tests.fp8.formats import E4M3, E5M2, SCALINGS, relative_error, rounded_blocks, rounded_whole
from tests.harness.call import Call, inside, to_bshd, to_layout
from tests.harness.case import Case
from tests.harness.doubles import Double
from tests.harness.oracle import attend_batch
from tests.harness.running import results_of
from tests.harness.targets import DEVICE, built_in
from unattn.fp8.quantise import quantise, token_amax

BASE = Case(q_lens=(45, 45), heads=4, heads_kv=2, dim=40, dtype=torch.bfloat16)
PADDED = BASE.but(q_lens=(40, 0, 7), q_form="padded", kv_lens=(33, 70, 0), kv_form="padded", causal=True)
CASES = {
    "dense": BASE,
    "float16": BASE.but(dtype=torch.float16, causal=True, layout="bhsd", strides="wide", dim_v=24),
    "window": BASE.but(window=(9, 3), layout="sbhd", lse_grad=True, grad_strides="permuted"),
    "padded": PADDED,
    "packed": BASE.but(q_lens=(40, 0, 7), q_form="counted", layout="thd", causal=True, sinks=True, lse_grad=True),
    "gapped": PADDED.but(q_form="gapped", kv_form="packed", lengths_as="bounded", scale=-0.2),
    "bias": PADDED.but(mask="float", mask_grad=True, sinks=True, alibi="h", softcap=4.0, max_logit=True),
    "dropout": BASE.but(dropout=0.3),
    "no-keys": BASE.but(kv_lens=(0, 0), sinks=True),
    "no-queries": BASE.but(q_lens=(0, 0), kv_lens=(4, 4)),
    "no-batch": BASE.but(q_lens=()),
    "no-sequences": BASE.but(q_lens=(), q_form="packed"),
}
each_scaling = pytest.mark.parametrize("scaling", SCALINGS)


def normal(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, device=DEVICE).to(dtype)


def round_like_a_call(tensor, placement, layout, form, block_axis):
    """`block_axis` is None for one scale."""
    data, marks = to_bshd(tensor, layout), inside(placement).to(DEVICE)
    if block_axis is None or not data.numel():
        return to_layout(rounded_whole(data, form, marks), layout)
    return to_layout(rounded_blocks(data * marks[..., None, None], block_axis, form), layout)


def differentiate(call, qkv, grad_out, **options):
    torch.manual_seed(0)
    results = unattn.attention(*qkv, **call.kwargs, **options)
    ends = results[: 1 + call.case.lse_grad]
    upstream = [grad_out, torch.ones_like(results[1])][: len(ends)]
    return [*results, *torch.autograd.grad(ends, [*qkv, *list(call.leaves().values())[3:]], upstream)]


@pytest.mark.parametrize("backward", [False, True])
@each_scaling
@pytest.mark.parametrize("name", CASES)
def test_it_is_attention_on_independently_rounded_inputs(name, scaling, backward):
    call, layout = Call(CASES[name], DEVICE), CASES[name].layout
    with torch.no_grad():  # were it to reach a scale, all else would round to 0
        for tensor, placement in zip(call.args, (call.q, call.kv, call.kv), strict=True):
            to_bshd(tensor, layout)[~inside(placement)] *= 1e4
    grad_out = call.make_gradient(call.query.new_empty((*call.query.shape[:-1], call.dim_v)))
    to_bshd(grad_out, layout)[~inside(call.q)] *= 1e4
    before = [x.detach().clone() for x in (*call.args, grad_out)]
    got = differentiate(call, call.args, grad_out, fp8=unattn.Fp8(scaling, backward), backend="math")
    torch.testing.assert_close([*call.args, grad_out], before, rtol=0, atol=0, equal_nan=True)

    axes = (3, 3, 1) if scaling == "mxfp8" else (None,) * 3
    qkv = [
        round_like_a_call(tensor, placement, layout, E4M3, axis).requires_grad_()
        for tensor, placement, axis in zip(call.args, (call.q, call.kv, call.kv), axes, strict=True)
    ]
    grad_out = round_like_a_call(grad_out, call.q, layout, E5M2, axes[0]) if backward else grad_out
    right = differentiate(call, qkv, grad_out, backend="math")
    # A kernel answers float8 queries in bfloat16.
    close = {"rtol": 2**-7, "atol": 2**-7} if name == "float16" else {"rtol": 0, "atol": 0}
    torch.testing.assert_close(got, right, **close)


@each_scaling
@pytest.mark.parametrize("name", sorted(CASES.keys() - {"dropout"}))
def test_auto_agrees_with_math(name, scaling):
    call = Call(CASES[name], DEVICE)
    grad_out = call.make_gradient(call.query.new_empty((*call.query.shape[:-1], call.dim_v)))
    got, right = (
        differentiate(call, call.args, grad_out, fp8=unattn.Fp8(scaling, True), backend=backend)
        for backend in ("auto", "math")
    )
    limit = 0.05 if unattn.explain(*call.args, **call.kwargs, fp8=unattn.Fp8(scaling)).fp8_products else 0.02
    for one, other in zip(got, right, strict=True):
        is_finite = other.isfinite()
        assert torch.equal(one[~is_finite], other[~is_finite])
        assert (one - other)[is_finite].float().norm() <= limit * other[is_finite].float().norm()


@pytest.mark.parametrize("backward", [False, True])
@each_scaling
def test_the_error_is_small_and_level_across_key_counts(scaling, backward):
    errors = []
    for keys in (127, 128, 1000, 8192):
        qkv = [normal(1, tokens, 2, 64).requires_grad_() for tokens in (64, keys, keys)]
        grad_out = normal(1, 64, 2, 64)
        out = unattn.attention(*qkv, fp8=unattn.Fp8(scaling, backward))
        right, _ = attend_batch(*qkv)
        results = [(x, *torch.autograd.grad(x, qkv, grad_out.to(x.dtype))) for x in (out, right)]
        errors.append([relative_error(*pair) for pair in zip(*results, strict=True)])
    errors = torch.tensor(errors)
    assert errors[:, 0].max() < 0.06 and errors[:, 1:].max() < 0.15
    assert errors.min() > 0.02, "nothing was rounded"
    assert (errors.amax(0) < 1.3 * errors.amin(0)).all()


@each_scaling
@pytest.mark.parametrize(
    ("dtype", "sizes"),
    [(torch.bfloat16, (2.0**-80, 2.0**80, 2.0**-90)), (torch.float16, (2.0**-11, 2.0**11, 2.0**-8))],
    ids=str,
)
def test_the_scales_follow_the_magnitudes(scaling, dtype, sizes):
    qkv = [normal(1, 64, 2, 64, dtype=dtype) * size for size in sizes]
    assert relative_error(unattn.attention(*qkv, fp8=unattn.Fp8(scaling)), attend_batch(*qkv)[0]) < 0.06


@each_scaling
def test_the_largest_float16_stays_finite(scaling):
    query, value = normal(1, 4, 1, 8, dtype=torch.float16), torch.full((1, 4, 1, 8), 65504.0, device=DEVICE).half()
    assert relative_error(unattn.attention(query, query, value, fp8=unattn.Fp8(scaling)), value) < 0.07


def test_blocks_keep_small_values_that_one_scale_loses():
    query, key, value = (normal(1, 64, 2, 64) for _ in range(3))
    value[:, :, 0] *= 2.0**20
    right = attend_batch(query, key, value)[0][:, :, 1]
    one, blocks = (unattn.attention(query, key, value, fp8=unattn.Fp8(x))[:, :, 1] for x in ("current", "mxfp8"))
    assert relative_error(blocks, right) < 0.06 and relative_error(one, right) > 0.5


@each_scaling
def test_zeros_give_zeros(scaling):
    qkv = [torch.zeros(1, 5, 2, 8, dtype=torch.bfloat16, device=DEVICE, requires_grad=True) for _ in range(3)]
    out, lse = unattn.attention(*qkv, return_lse=True, fp8=unattn.Fp8(scaling, True))
    assert not any(x.any() for x in (out, *torch.autograd.grad(out, qkv, torch.zeros_like(out))))
    torch.testing.assert_close(lse, torch.full_like(lse, math.log(5)))


@each_scaling
@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize("which", range(3), ids=["query", "key", "value"])
def test_a_nan_or_infinity_shows_and_spoils_no_scale(scaling, bad, which):
    qkv, fp8 = [normal(2, 20, 2, 16) for _ in range(3)], unattn.Fp8(scaling)
    right, _ = attend_batch(*qkv)
    qkv[which][0, 3, 0, 0] = bad
    for _ in range(2):
        out = unattn.attention(*qkv, fp8=fp8)
        assert out[0, 3, 0, 0].isnan() and relative_error(out[1], right[1]) < 0.08


@each_scaling
def test_an_overflowed_gradient_reaches_the_loss_scaler(scaling):
    qkv = [normal(1, 20, 2, 16, dtype=torch.float16).requires_grad_() for _ in range(3)]
    out = unattn.attention(*qkv, fp8=unattn.Fp8(scaling, True))
    grad_out = torch.ones_like(out)
    grad_out[0, 3, 0, 0] = math.inf
    assert not any(grad.isfinite().all() for grad in torch.autograd.grad(out, qkv, grad_out))


def test_autocast_comes_first():
    qkv = [normal(1, 20, 2, 16, dtype=torch.float32) for _ in range(3)]
    with torch.autocast(DEVICE.type, torch.bfloat16):
        out = unattn.attention(*qkv, fp8=unattn.Fp8())
    assert torch.equal(out, unattn.attention(*(x.bfloat16() for x in qkv), fp8=unattn.Fp8()))


class TensorCores(Double):
    def forward(self, problem, inputs):
        self.seen = inputs
        return super().forward(problem, inputs)


@pytest.mark.parametrize("scaling", ["current", "delayed"])
def test_a_kernel_with_float8_products_gets_float8_tensors_and_explain_says_so(scaling, unchecked):
    cores = TensorCores("cores", features=("fp8",), has_backward=False, fp8_products=True)
    qkv = [normal(1, 20, 2, 16).requires_grad_() for _ in range(3)]
    with built_in([cores, Double("wide")]):
        results_of(unattn.attention, *qkv, fp8=unattn.Fp8(scaling))
        told = unattn.explain(*qkv, fp8=unattn.Fp8(scaling, True))
        blocks = unattn.explain(*(x.detach() for x in qkv), fp8=unattn.Fp8("mxfp8"))
        named = unattn.explain(*qkv, fp8=unattn.Fp8(scaling), backend="cores")
    for tensor, stored, descale in zip(qkv, cores.seen, cores.seen[11:14], strict=False):
        assert stored.dtype == torch.float8_e4m3fn and descale.shape == (1, 2)
        assert torch.equal(stored.float() * descale[0, 0], rounded_whole(tensor, E4M3).float())
    assert (told.backend, told.backward_backend, told.fp8_products) == ("cores", "wide", True)
    assert "forward pass runs on float8 products" in repr(told) and "backward pass runs on 16-bit" in repr(told)
    assert blocks.backend == "cores" and not blocks.fp8_products and "forward pass runs on 16-bit" in repr(blocks)
    assert named.backend is None and named.refusals == {"cores": ["has no backward pass"]}


def test_explain_moves_no_history_and_admits_wide_products():
    x, fp8 = normal(1, 20, 2, 16), unattn.Fp8("delayed")
    told = unattn.explain(x, x, x, fp8=fp8, backend="math")
    assert not told.fp8_products and "to e4m3, with delayed scaling" in repr(told) and "16-bit products" in repr(told)
    assert not fp8.history.any()
    assert "fp8" not in repr(unattn.explain(x, x, x))


@pytest.mark.parametrize("name", ["float16", "padded", "packed", "no-batch"])
def test_the_output_in_float8(name):
    call = Call(CASES[name].but(grad=False, max_logit=True), DEVICE)
    out, *others = unattn.attention(*call.args, **call.kwargs, fp8=unattn.Fp8())
    stored, *same, descale = unattn.attention(*call.args, **call.kwargs, fp8=unattn.Fp8(output=True))
    assert (stored.dtype, descale.dtype, descale.shape) == (torch.float8_e4m3fn, torch.float32, ())
    assert torch.equal(stored.float() * descale, rounded_whole(out, E4M3).float())
    torch.testing.assert_close(same, others, rtol=0, atol=0)


def test_one_layers_output_is_the_next_ones_input():
    x = normal(1, 20, 2, 16)
    stored, descale = unattn.attention(x, x, x, fp8=unattn.Fp8(output=True))
    second, last = unattn.attention(stored, stored, stored, descale=[descale] * 3, fp8=unattn.Fp8(output=True))
    right = unattn.attention(stored, stored, stored, descale=[descale] * 3)
    assert torch.equal(second.float() * last, rounded_whole(right, E4M3).float())


def test_over_a_stored_cache_only_the_query_is_quantised():
    call = Call(PADDED.but(kv_form="paged", fp8="kv", fp8_dtype=torch.float8_e5m2, descale="heads"), DEVICE)
    query = round_like_a_call(call.query, call.q, "bshd", E4M3, None)
    got = unattn.attention(*call.args, **call.kwargs, fp8=unattn.Fp8("delayed"), backend="math")
    torch.testing.assert_close(got, unattn.attention(query, *call.args[1:], **call.kwargs, backend="math"))


@pytest.mark.gpu
@pytest.mark.parametrize("fp8", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_gpu_quantises_every_value_as_the_cpu_does(dtype, fp8):
    every = torch.arange(-(2**15), 2**15).short().view(dtype).view(4, 16, 16, 64).transpose(1, 2)
    assert torch.equal(token_amax(every.cuda()).cpu(), token_amax(every))
    for descale in map(torch.tensor, (2.0**-20, 2.0**-3, 1.0, 2.0**8, 2.0**119)):
        got, right = quantise(every.cuda(), descale.cuda(), fp8), quantise(every, descale, fp8)
        torch.testing.assert_close(got.cpu().float(), right.float(), rtol=0, atol=0, equal_nan=True)
