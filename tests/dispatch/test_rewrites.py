"""Each exact rewrite, through a backend that lacks what it removes. On the CPU, since no kernel is under test."""

import pytest
import torch

import unattn
from tests.harness.call import Call
from tests.harness.case import Case
from tests.harness.checker import check
from tests.harness.doubles import Double
from tests.harness.sweep import draw, variants
from tests.harness.targets import built_in, problem_of
from unattn.dispatch import rewrites
from unattn.dispatch.routes import route_for
from unattn.problem import FEATURES

DENSE = Case(q_lens=(9, 9), kv_lens=(14, 14), heads=4, dim=8, lse=False)
RAGGED = DENSE.but(q_lens=(9, 0, 12), kv_lens=(0, 5, 37), q_form="gapped", kv_form="padded", causal=True, lse=True)
NEEDS = [
    (rewrites.GatherPages, {"kv_form": "paged", "page_size": 4}),
    (rewrites.Dequantise, {"fp8": "kv", "descale": "heads"}),
    (rewrites.Dequantise, {"fp8": "qkv", "descale": "scalar"}),
    (rewrites.SinksThroughLse, {"sinks": True}),
    (rewrites.PositiveScale, {"scale": -0.3}),
    (rewrites.PositiveScale, {"scale": 0.0}),
    (rewrites.PadHeadDims, {"dim_v": 3}),
    (rewrites.PadHeadDims, {"dim": 3, "dim_v": 8}),
    (rewrites.RepeatKvHeads, {"heads_kv": 2}),
    (rewrites.LseGradient, {"lse_grad": True}),
]
REMOVABLE = {rewrite.feature for rewrite in rewrites.REWRITES}


def lacking(*features, **limits):
    return built_in([Double(features=set(FEATURES) - set(features), **limits)])


def rewrites_of(case):
    call = Call(case, "cpu")
    return unattn.explain(*call.args, **call.kwargs).rewrites


def test_every_rewrite_is_listed_here():
    assert {rewrite for rewrite, _ in NEEDS} | {rewrites.ReplaceUnseenPages} == set(rewrites.REWRITES)


@pytest.mark.parametrize("base", [DENSE, RAGGED.but(dtype=torch.bfloat16)], ids=["dense", "ragged"])
@pytest.mark.parametrize("rewrite, change", NEEDS, ids=[rewrite.__name__ for rewrite, _ in NEEDS])
def test_a_rewrite_is_exact_and_used_only_when_needed(base, rewrite, change):
    case = base.but(**change)
    with lacking(rewrite.feature):
        assert rewrites_of(case) == [rewrite.description]
        check(case, "auto", "cpu")
    with lacking():
        assert rewrites_of(case) == []


def test_unseen_pages_are_replaced_for_a_backend_that_may_read_them():
    case = RAGGED.but(kv_form="paged", page_size=4, window=(5, 0), align="bottom_right")
    with lacking():
        assert rewrites_of(case) == [rewrites.ReplaceUnseenPages.description]
        check(case, "auto", "cpu")


def test_gathered_pages_have_no_shared_prefix():
    call = Call(DENSE.but(kv_form="paged", page_size=4, shared_prefix=8, fp8="kv", descale="heads"), "cpu")
    problem = problem_of(*call.args, **call.kwargs)
    route = route_for(Double(features=set(FEATURES) - {"fp8"}), problem, False)
    assert (problem.shared_prefix, route.problem.shared_prefix, route.problem.kv.form) == (8, None, "padded")


def test_head_dims_are_padded_to_a_multiple():
    case = DENSE.but(dim=5, dim_v=17)
    with lacking(head_dim_multiple=16):
        assert rewrites_of(case) == [rewrites.PadHeadDims.description]
        check(case, "auto", "cpu")


@pytest.mark.parametrize(
    "change", [{"sinks": True}, {"mask": "float", "mask_grad": True}, {"dropout": 0.5}, {"dim": 1}]
)
def test_the_second_backward_pass_beside_other_options(change):
    with lacking("lse_grad"):
        check(RAGGED.but(lse_grad=True, **change), "auto", "cpu")


def test_descales_follow_repeated_heads():
    with lacking("gqa"):
        check(RAGGED.but(fp8="qkv", descale="heads", heads_kv=2), "auto", "cpu")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[..., :8],
        lambda x: x[..., 1:9],
        lambda x: x[..., :3],
        lambda x: x[..., ::2],
        lambda x: x[:1].expand_as(x),
    ],
    ids=["aligned", "offset", "odd", "strided", "broadcast"],
)
def test_heads_are_repeated_from_any_view(dtype, view):
    query, key, value = (view(torch.randn(2, 5, heads, 16, dtype=dtype)) for heads in (4, 2, 2))
    with lacking("gqa"):
        out = unattn.attention(query, key, value)
        repeated = unattn.attention(query, key.repeat_interleave(2, 2), value.repeat_interleave(2, 2))
    torch.testing.assert_close(out, repeated)


def test_a_page_shared_by_two_sequences_takes_each_ones_descale():
    query, (key, value) = torch.randn(2, 1, 1, 8), torch.randn(2, 1, 4, 1, 8).to(torch.float8_e4m3fn)
    options = {"page_table": torch.zeros(2, 1, dtype=torch.int32), "seqlens_KV": [4, 4]}
    with lacking("fp8"):
        out = unattn.attention(query, key, value, descale=(None, None, torch.tensor([[1.0], [3.0]])), **options)
        unscaled = unattn.attention(query, key, value, **options)
    torch.testing.assert_close(out, unscaled * torch.tensor([1.0, 3.0]).view(2, 1, 1, 1))


def test_a_forward_only_feature_is_rewritten_in_the_backward_pass():
    with lacking(forward_only_features=("sinks", "gqa", "dim_v")):
        check(RAGGED.but(sinks=True, heads_kv=1, dim_v=3, lse_grad=True), "auto", "cpu")


@pytest.mark.parametrize("seed", range(80))
def test_all_rewrites_together_on_a_random_case(seed):
    pool = variants(torch.float32)
    with lacking(*REMOVABLE, head_dim_multiple=16):
        check(draw(seed, pool[seed % len(pool)], tile=4), "auto", "cpu")
