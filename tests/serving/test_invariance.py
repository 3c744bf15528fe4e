import pytest
import torch

import unattn
from tests.harness.case import Case
from tests.harness.doubles import Double
from tests.harness.targets import DEVICE, DTYPE, ON_GPU, TILE, built_in
from tests.serving.batching import attend_somehow, attend_whole, make_requests
from unattn.backends.math import invariant

HEADS = 8 if ON_GPU else 4
PER_HEAD = torch.linspace(0.01, 0.3, HEADS, device=DEVICE)
# With how many ways of batching a GPU tries each.
KINDS = {
    "causal": ({"is_causal": True}, 1000),
    "window and sinks": ({"window_size": (3 * TILE // 2, 0), "sinks": PER_HEAD}, 100),
    "softcap and ALiBi": ({"is_causal": True, "softcap": 30.0, "alibi_slopes": PER_HEAD}, 100),
    "float8 cache": ({"is_causal": True, "descale": (None, 0.5, 1.3)}, 100),
}


def assert_same_bits(requests, wholes, ways, options):
    for seed in range(ways):
        for number, chunk, *results in attend_somehow(requests, seed, options):
            for result, whole in zip(results, wholes[number], strict=True):
                assert torch.equal(result, whole[chunk]), f"seed {seed}, request {number}, queries {chunk}"


@pytest.mark.parametrize("kind", KINDS)
def test_the_same_tokens_give_the_same_bits_however_they_are_batched(target, kind):
    (options, ways), is_float8 = KINDS[kind], kind == "float8 cache"
    target.require(Case(dtype=DTYPE, batch_invariant=True, fp8="kv" if is_float8 else None))
    options, cache_dtype = options | {"backend": target.name}, torch.float8_e4m3fn if is_float8 else None
    lengths = [9 * TILE + 5, 2 * TILE, TILE - 3]
    requests = make_requests(lengths, HEADS, 2, 128 if ON_GPU else 16, DTYPE, DEVICE, cache_dtype)
    is_fast = ON_GPU and target.name != "math"
    with target.alone():
        wholes = [attend_whole(request, options) for request in requests]
        plain = unattn.attention(*(x[None] for x in requests[0]), **options | {"backend": "math"})
        torch.testing.assert_close(wholes[0][0], plain[0], atol=0.05, rtol=0.02)
        assert_same_bits(requests, wholes, ways if is_fast else ways // 50, options)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32], ids=str)
def test_math_keeps_the_last_bit_across_tiles_and_through_functions(dtype, monkeypatch):
    monkeypatch.setattr(invariant, "WIDTH", 32)
    options = {
        "window_size": (70, 0),
        "score_mod": lambda score, b, h, q, kv: torch.exp2(score.tanh()) * (score.abs() + 1) ** 0.37,
        "mask_mod": lambda b, h, q, kv: kv % 7 != 3,
        "backend": "math",
    }
    requests = make_requests([150, 33, 2], 6, 3, 19, dtype, DEVICE)
    assert_same_bits(requests, [attend_whole(request, options) for request in requests], 10, options)


def test_on_math_a_hidden_value_has_no_effect_whatever_it_holds():
    (request,), options = make_requests([40], 2, 1, 8, torch.float32, DEVICE), {"is_causal": True, "backend": "math"}
    before, _ = attend_whole(request, options)
    request.value[30], request.value[35] = 1e30, torch.nan
    after, _ = attend_whole(request, options)
    assert torch.equal(before[:30], after[:30]) and after[30:35].isfinite().all() and after[35:].isnan().any()


def test_a_function_with_an_unknown_operation_is_refused():
    query = torch.randn(1, 4, 2, 8)
    with pytest.raises(unattn.UnsupportedError, match=r"cannot promise batch_invariant for .*atan"):
        unattn.attention(query, query, query, score_mod=lambda score, b, h, q, kv: score.atan(), batch_invariant=True)


def test_a_float8_cache_goes_to_a_kernel_that_reads_it_in_place():
    query, cache = torch.randn(1, 4, 2, 16).bfloat16(), torch.randn(1, 4, 2, 16).to(torch.float8_e4m3fn)
    copying, reading = (Double(name, features={"batch_invariant", *more}) for name, *more in (["one"], ["two", "fp8"]))
    with built_in([copying, reading]):
        assert unattn.explain(query, cache, cache, batch_invariant=True).backend == "two"
        assert unattn.explain(query, query, query, batch_invariant=True).backend == "one"


def test_the_environment_sets_the_default(monkeypatch):
    query = torch.randn(1, 4, 2, 8)
    unattn.attention(query, query, query, backend="sdpa")
    monkeypatch.setenv("UNATTN_BATCH_INVARIANT", "1")
    with pytest.raises(unattn.UnsupportedError, match="does not support batch_invariant"):
        unattn.attention(query, query, query, backend="sdpa")
    unattn.attention(query, query, query, backend="sdpa", batch_invariant=False)


@pytest.mark.parametrize("obstacle", [{"dropout_p": 0.1}, {"fp8": unattn.Fp8()}], ids=["dropout", "fp8"])
def test_it_is_an_error_with_what_cannot_be_invariant(obstacle):
    query = torch.randn(1, 4, 2, 16, dtype=torch.bfloat16)
    with pytest.raises(ValueError, match=r"batch_invariant=True .* cannot hold with"):
        unattn.attention(query, query, query, batch_invariant=True, **obstacle)
