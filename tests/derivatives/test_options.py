"""Every derivative of every differentiable option, against finite differences and the formula."""

import math

import pytest
import torch
from torch.autograd import forward_ad, gradcheck
from torch.autograd.gradcheck import gradgradcheck
from torch.func import grad, jvp, vmap
from torch.utils._python_dispatch import TorchDispatchMode

import unattn
from tests.derivatives.cases import CASES, RAGGED, SMALL, as_function, energy, like
from tests.harness.call import Call
from tests.harness.catalogue import catalogue
from tests.harness.oracle import attend_batch
from tests.harness.running import bind
from tests.harness.targets import DEVICE
from unattn.backends.math import Math, groups

TIGHT = {"fast_mode": True, "atol": 1e-8, "rtol": 1e-5, "nondet_tol": 1e-12}
each_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


def check_all_orders(function, args):
    args, count = [x.clone().requires_grad_() for x in args], len(args)
    assert gradcheck(function, args, check_forward_ad=True, **TIGHT)
    assert gradgradcheck(function, args, check_fwd_over_rev=True, **TIGHT)
    tangents = [x.requires_grad_() for x in like(args)]
    assert gradcheck(lambda *x: jvp(function, x[:count], x[count:])[1], [*args, *tangents], **TIGHT)


@each_case
def test_against_finite_differences(case):
    check_all_orders(*as_function(case, "math" if case.dropout else "auto"))


def is_quick_and_differentiable(case):
    is_small = max(case.q_lens + (case.kv_lens or ()), default=0) <= 200 and len(case.q_lens) <= 12 and case.heads <= 16
    return is_small and case.has_gradients and case.data == "normal" and case.strides != "broadcast" and case.dim == 64


@pytest.mark.parametrize("group", ["shape", "band", "form", "memory", "score", "mask", "function"])
def test_the_catalogue_along_one_direction(group):
    cases = {name: x for name, x in catalogue(16, torch.float64).items() if name.startswith(group)}
    cases = {name: x for name, x in cases.items() if is_quick_and_differentiable(x)}
    assert cases
    for name, case in cases.items():
        case = case.but(dtype=torch.float64, lse=True, dim=8, dim_v=case.dim_v and 5)
        function, args = as_function(case, "math" if case.dropout else "auto")
        gradient, tangents = grad(energy(function), tuple(range(len(args)))), like(args)
        moved = [[x + step * t for x, t in zip(args, tangents, strict=True)] for step in (1e-6, -1e-6)]
        above, below = ((*function(*x), *gradient(*x)) for x in moved)
        for got, high, low in zip(higher_results(function, args, tangents), above, below, strict=True):
            expected = (high - low) / 2e-6
            assert (got - expected).norm() <= 1e-5 * expected.norm() + 1e-6, name


@pytest.mark.parametrize("options", [{"window_size": 3}, {"window_size": 2, "dilation": (2, 1), "is_causal": True}])
def test_neighborhoods(options):
    args = torch.randn(3, 2, 4, 3, 2, 3, dtype=torch.float64, device=DEVICE)
    check_all_orders(lambda *x: unattn.neighborhood_attention(*x, return_lse=True, **options), args)


def test_merging():
    def merged(query, key, value):
        parts = [
            unattn.attention(query, key[:, x], value[:, x], return_lse=True) for x in map(slice, (0, 0, 2), (0, 2, 5))
        ]
        return unattn.merge_attentions(*zip(*parts, strict=True))

    check_all_orders(merged, as_function(SMALL)[1])


def test_a_score_function_that_is_replayed():
    def function(query, key, value, table):
        def score_mod(score, b, h, q, kv):
            return torch.atan(score * table[h].cumsum(0)[kv])

        return unattn.attention(query, key, value, is_causal=True, score_mod=score_mod, return_lse=True)

    check_all_orders(function, (*as_function(SMALL)[1], torch.randn(4, 5, dtype=torch.float64, device=DEVICE)))


def higher_results(function, args, tangents):
    """The tangents of the results, then the product of the Hessian and the tangents."""
    gradient = grad(energy(function), tuple(range(len(args))))
    return *jvp(function, args, tangents)[1], *jvp(gradient, args, tangents)[1]


@pytest.mark.parametrize(
    "dtype, error", [(torch.float64, 1e-12), (torch.float32, 1e-5), (torch.bfloat16, 0.03)], ids=str
)
def test_many_tiles_against_the_formula(monkeypatch, dtype, error):
    monkeypatch.setattr(groups, "tile_budget", lambda device: 1)
    shapes = (2, 150, 4, 16), (2, 170, 2, 16), (2, 170, 2, 8), (4, 150, 170), (4,)
    args = tuple(torch.randn(shape, device=DEVICE).to(dtype) for shape in shapes)
    tangents = like(args)

    def ours(query, key, value, mask, sinks):
        options = {"window_size": (90, 0), "softcap": 3.0, "attn_mask": mask, "sinks": sinks, "return_lse": True}
        return unattn.attention(query, key, value, causal_type="bottom_right", **options)

    def formula(*x):
        return attend_batch(*x[:3], bottom_right=True, window=(90, 0), softcap=3.0, mask=x[3], sinks=x[4])

    expected = higher_results(formula, *(tuple(x.double() for x in each) for each in (args, tangents)))
    for got, wanted in zip(higher_results(ours, args, tangents), expected, strict=True):
        assert (got - wanted).norm() < error * wanted.norm()


def test_nan_in_padding_and_in_hidden_tangents_stays_there():
    case = RAGGED.but(mask="float", mask_grad=True)
    function, clean = as_function(case)
    wild = tuple(x.detach() for x in Call(case, DEVICE).leaves().values())
    tangents = like(clean)
    spoiled = tuple(t.masked_fill(~x.isfinite(), math.nan) for x, t in zip(wild, tangents, strict=True))
    assert all(x.isnan().any() for x in spoiled)
    torch.testing.assert_close(higher_results(function, wild, spoiled), higher_results(function, clean, tangents))


@pytest.mark.parametrize("lengths", [(), (0, 0)])
def test_no_queries(lengths):
    function, args = as_function(SMALL.but(q_lens=lengths, kv_lens=(3,) * len(lengths)))
    results = higher_results(function, args, like(args))
    assert [x.shape for x in results[2:]] == [x.shape for x in args] and not any(x.any() for x in results)


@each_case
def test_per_sample_derivatives_equal_a_loop(case):
    function, args = as_function(case, "math" if case.dropout else "auto")
    tangents, gradient = like(args), grad(energy(function), tuple(range(len(args))))

    def everything(*x):
        return *function(*x), *gradient(*x), *higher_results(function, x, tangents)

    for mapped in (range(len(args)), [len(args) - 1]):
        samples = [[x + torch.randn_like(x) / 9 if at in mapped else x for at, x in enumerate(args)] for _ in range(2)]
        stacked = [torch.stack(x, -1) if at in mapped else x[0] for at, x in enumerate(zip(*samples, strict=True))]
        dims = tuple(-1 if at in mapped else None for at in range(len(args)))
        expected = tuple(map(torch.stack, zip(*(everything(*x) for x in samples), strict=True)))
        torch.testing.assert_close(vmap(everything, dims, randomness="same")(*stacked), expected)


@pytest.mark.parametrize("name", ["causal", "padded", "packed", "gapped", "bias", "nan if later"])
def test_vmap_makes_one_call_of_each_pass(monkeypatch, name):
    (function, args), runs = as_function(CASES[name], "math"), []
    for method in ("forward", "backward", "_tangent", "_second_order"):
        own = getattr(Math, method)
        monkeypatch.setattr(Math, method, lambda *x, own=own: runs.append(own.__name__) or own(*x))
    vmap(lambda *x: jvp(grad(energy(function)), x, x))(*(torch.stack([x] * 3) for x in args))
    assert sorted(runs) == ["_second_order", "_tangent", "backward", "backward", "forward"]


@pytest.mark.parametrize("name", ["seqlens_KV", "cumulative_seqlen_Q"])
def test_vmap_over_lengths(name):
    x = torch.randn(2, 1, 6, 2, 4, device=DEVICE)
    lengths = torch.tensor([[2], [5]] if name == "seqlens_KV" else [[0, 2, 6], [0, 5, 5]])

    def function(x, lengths):
        return unattn.attention(x, x, x, **{name: lengths})

    torch.testing.assert_close(vmap(function)(x, lengths), torch.stack(list(map(function, x, lengths))))


@pytest.mark.parametrize(
    "case", [RAGGED.but(kv_form="paged"), SMALL.but(max_logit=True, grad=False)], ids=["paged", "max_logit"]
)
def test_vmap_for_inference(case):
    call = Call(case, DEVICE, wild_padding=False)
    queries = torch.stack([call.query, call.query * 2])
    expected = tuple(map(torch.stack, zip(*(bind(call)(x, call.key, call.value) for x in queries), strict=True)))
    torch.testing.assert_close(vmap(bind(call), (0, None, None))(queries, call.key, call.value), expected)


def test_dropout_follows_vmaps_randomness():
    def function(x):
        return unattn.attention(x, x, x, dropout_p=0.5)

    twins = torch.randn(1, 8, 2, 8, device=DEVICE).expand(2, -1, -1, -1, -1)
    assert torch.equal(*vmap(function, randomness="same")(twins))
    assert not torch.equal(*vmap(function, randomness="different")(twins))
    with pytest.raises(RuntimeError, match="randomness"):
        vmap(function)(twins)


def test_no_tensor_grows_with_the_square_of_the_length(monkeypatch):
    sizes, tokens = [], 2048

    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            sizes.append(result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    def watched(*args, own=Math._second_order):
        with Sizes():
            return own(*args)

    monkeypatch.setattr(Math, "_second_order", watched)
    x = torch.randn(1, tokens, 1, 8, requires_grad=True)
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x, torch.randn_like(x))
        tangent = forward_ad.unpack_dual(unattn.attention(dual, dual, dual)).tangent
    tangent.square().sum().backward()
    assert x.numel() <= max(sizes) <= tokens**2 // 8
