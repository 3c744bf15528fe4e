"""A repeated call, or one at a new length, gets what it would have got in a new process."""

import functools
import random

import pytest
import torch

import unattn
from tests.harness.call import Call
from tests.harness.doubles import Double
from tests.harness.running import DENSE, FORMS, PACKED, PAGED, assert_same, results_of
from tests.harness.targets import DEVICE, DTYPE, built_in, forget_plans, problem_of
from unattn import _torch
from unattn.backends import BUILT_IN, Math
from unattn.device import Device
from unattn.dispatch import plan, registry, selection
from unattn.dispatch.checks.first_use import FirstUse
from unattn.frontend import call_cache
from unattn.kernels.cuda.sm90.schedule import with_rounded_lengths
from unattn.layouts import from_bshd
from unattn.rounding import length_class

CASES = FORMS | {
    "lists": PACKED.but(q_form="counted", lengths_as="list"),
    "counted": PACKED.but(kv_lens=(9, 100, 70), kv_form="counted"),
    "int64": PACKED.but(lengths_as="device"),
    "thd": PACKED.but(layout="thd", alibi="h", sinks=True),
    "bhsd": DENSE.but(layout="bhsd", mask="bool", mask_axes="k", lse=False),
    "full-mask": DENSE.but(q_lens=(160, 160), layout="sbhd", mask="float", mask_axes="hqk"),
    "float8-cache": PAGED.but(fp8="kv", descale="scalar"),
    "float8": PAGED.but(fp8="qkv", descale="heads"),
    "max_logit": DENSE.but(max_logit=True),
}


@pytest.mark.parametrize("name", CASES)
def test_repeats_on_new_tensors_equal_first_calls(target, backend, name):
    case = CASES[name].but(grad=False)
    target.require(case)
    lens = case.q_lens
    cases = [case.but(seed=seed, q_lens=lens[seed % 3 :] + lens[: seed % 3]) for seed in range(4)]
    calls = [Call(each, DEVICE, wild_padding=False) for each in (*cases[:1] * 2, *cases, case.but(strides="offset1"))]
    repeated = [results_of(unattn.attention, *call.args, backend=backend, **call.kwargs) for call in calls]
    for call, got in zip(calls, repeated, strict=True):
        forget_plans()
        first = results_of(unattn.attention, *call.args, backend=backend, **call.kwargs)
        assert_same(got, first)
        assert got[0].stride() == first[0].stride()


@pytest.mark.parametrize(
    "valid, invalid",
    [
        ({"softcap": 1.0}, {"softcap": True}),
        ({"scale": 1}, {"scale": True}),
        ({"dropout_p": 0.0}, {"dropout_p": False}),
        ({"window_size": (2, 0)}, {"window_size": (2.0, 0.0)}),
        ({"window_size": [1, 0]}, {"window_size": [True, False]}),
        ({"seqlens_Q": [1, 3]}, {"seqlens_Q": [True, 3]}),
        ({"seqlens_Q": [1, 3]}, {"seqlens_Q": [1.0, 3.0]}),
        ({"max_seqlen_Q": 4}, {"max_seqlen_Q": 4.0}),
    ],
    ids=str,
)
def test_an_equal_value_of_a_wrong_type_is_an_error_after_a_valid_call(valid, invalid):
    x = torch.randn(1, 4, 1, 8, device=DEVICE, dtype=DTYPE)
    for _ in range(3):
        unattn.attention(x, x, x, **valid)
    with pytest.raises(TypeError, match=next(iter(invalid))):
        unattn.attention(x, x, x, **invalid)


def test_a_frequent_call_is_told_from_others_with_its_shapes_of_query_and_key():
    q, k, v = torch.randn(3, 1, 160, 2, 64, device=DEVICE, dtype=DTYPE)
    usual = {"query": q, "key": k, "value": v, "seqlens_Q": (lengths := [100, 60])}
    changes = [{"value": v[..., :32]}, {"key": k.transpose(1, 2).contiguous().transpose(1, 2)}, {"seqlens_Q": [9, 151]}]
    changes += [{"query": q.half(), "key": k.half(), "value": v.half()}, {"value": torch._neg_view(v)}]
    for change in changes:
        forget_plans()
        first = unattn.attention(**usual | change)
        forget_plans()
        for _ in range(3):
            unattn.attention(**usual)
        assert len(call_cache._frequent) == 1
        assert_same([unattn.attention(**usual | change)], [first])
    lengths[0] = 101
    with pytest.raises(ValueError, match="seqlens_Q"):
        unattn.attention(**usual)


def test_a_full_cache_drops_only_its_oldest_call(monkeypatch):
    monkeypatch.setattr(call_cache, "CAPACITY", 4)
    forget_plans()
    for tokens in range(1, 7):
        x = torch.randn(1, tokens, 1, 8)
        unattn.attention(x, x, x)
    assert [sizes[0][1] for _, sizes in call_cache._calls] == [3, 4, 5, 6]


def test_a_new_length_of_a_known_kind_needs_no_new_selection(monkeypatch):
    selections = []
    monkeypatch.setattr(
        plan, "select", lambda *args, **kwargs: selections.append(1) or selection.select(*args, **kwargs)
    )
    query, cache = torch.randn(1, 1, 2, 8), torch.randn(1, 2048, 2, 8)
    forget_plans()
    for keys in range(1100, 1200):
        out = unattn.attention(query, cache[:, :keys], cache[:, :keys])
    assert len(selections) == 1
    assert_same([out], [unattn.attention(query, cache[:, :keys], cache[:, :keys], backend="math")])


def test_a_plug_in_is_asked_about_every_length():
    class EvenOnly(Double):
        def refusals(self, problem, device, backward):
            return ["takes even lengths"] * (problem.kv.longest % 2)

    with built_in([Math()]):
        unattn.register_backend(double := EvenOnly())
        for tokens in range(100, 106):
            unattn.attention(*torch.randn(3, 1, tokens, 1, 8))
    assert len(double.passes) == 3


@pytest.mark.parametrize("device", [Device("cpu"), Device("cuda", "nvidia", "sm90", "H100", 132)], ids=str)
def test_calls_of_one_kind_get_one_choice(device, monkeypatch):
    ours = [backend for backend in BUILT_IN if backend._judges_by_kind]
    for backend in ours:
        monkeypatch.setattr(type(backend), "prepare", lambda *_: None)
        monkeypatch.setattr(type(backend), "probe", lambda *_: None)
    monkeypatch.setattr(FirstUse, "objection", lambda *_: None)
    registry.why_unusable.cache_clear()
    rng, row, choices = random.Random(0), torch.empty(256, dtype=torch.bfloat16, requires_grad=True), {}
    with built_in(ours):
        for _ in range(1500):
            tokens, count = rng.choice((40, 64, 100, 128, 1500)) + rng.randint(-3, 3), rng.choice((2, 17, 30))
            x, lengths = rng.choice((row, row.float())).expand(1, tokens, 3, 256), [tokens // count] * count
            problem = problem_of(
                x, x, x, True, seqlens_Q=rng.choice((None, lengths)), dropout_p=rng.choice((0, 0, 0.1))
            )
            chosen = selection.select(problem, device, selection.Request(), thorough=False)
            choice = [(route.backend, [rewrite for rewrite, _ in route.rewrites]) for route in chosen[:2]]
            assert chosen.holds_for_kind and choices.setdefault(selection.kind_of(problem), choice) == choice
    registry.why_unusable.cache_clear()
    assert len(choices) < 300 and len(set(map(str, choices.values()))) > 1


@pytest.mark.parametrize("backward", [False, True])
def test_lengths_of_one_class_get_one_choice_and_one_schedule(backward):
    rng, row, seen = random.Random(0), torch.empty(64, dtype=torch.bfloat16, device="meta"), {}
    offsets = torch.empty(6, dtype=torch.int32, device="meta")
    for _ in range(3000):
        tokens, bound = (rng.choice((40, 128, 1024, 4096, 8192)) + rng.randint(-39, 39) for _ in range(2))
        x, heads = row.expand(1, tokens, 8, 64), rng.choice((8, 64))
        packed = problem_of(x, x, x, True, cumulative_seqlen_Q=offsets, max_seqlen_Q=bound)
        for problem in (packed, problem_of(row.expand(1, 1, heads, 64), x, x))[: 2 - backward]:
            choices = selection.kind_of(problem), with_rounded_lengths(problem, backward)
            lengths = (problem.q.tokens, problem.kv.tokens, problem.kv.longest)
            assert seen.setdefault((problem.heads, problem.q.form, *map(length_class, lengths)), choices) == choices
    assert len(seen) < 1000


@pytest.mark.parametrize("layout", ["bshd", "bhsd", "sbhd", "thd"])
@pytest.mark.parametrize("form", ["packed", "cache", "window"])
def test_calls_at_new_lengths_equal_first_calls(target, backend, form, layout):
    target.require(PACKED.but(grad=False, window=(9, 0)))
    offsets, batch = torch.tensor([0, 30, 31, 160], dtype=torch.int32, device=DEVICE), 1 + (layout != "thd")

    def normal(batch, tokens, heads):
        return from_bshd(torch.randn(batch, tokens, heads, 64, device=DEVICE, dtype=DTYPE), layout).contiguous()

    def call(tokens):
        options = {"return_lse": True, "layout": layout, "backend": backend}
        if form == "packed":
            options |= {"is_causal": True, "cumulative_seqlen_Q": offsets, "max_seqlen_Q": tokens - 20}
            return functools.partial(unattn.attention, *(normal(1, tokens, heads) for heads in (4, 2, 2)), **options)
        options |= {"window_size": (166, 0), "causal_type": "bottom_right"} if form == "window" else {}
        cache = (normal(batch, tokens, 2) for _ in range(2))
        return functools.partial(unattn.attention, normal(batch, 1, 4), *cache, **options)

    calls = [call(tokens) for tokens in (160, 161, 175, 162, 175, 192, 193)]
    for each, got in zip(calls, [each() for each in calls], strict=True):
        forget_plans()
        assert_same(got, first := each())
        assert [x.shape for x in got] == [x.shape for x in first]
    with pytest.raises(ValueError, match="value must have key's shape"):
        each.func(*each.args[:2], calls[0].args[2], **each.keywords)


def test_the_check_of_a_tensors_metadata_sees_all_that_a_kernel_would():
    x = torch.randn(2, 3)
    others = [
        *(x.double(), x.to("meta"), x.to_sparse(), x[0], torch.nn.Parameter(x, False), x.clone().requires_grad_()),
        *(torch._neg_view(x), torch._efficientzerotensor(2, 3)),
    ]
    exact, any_sizes = _torch.metadata_check(x), _torch.metadata_check(x, any_sizes=True)
    assert exact(x + 1) and any_sizes(x.T) and not exact(x.T.contiguous().T) and not exact(x[:1])
    assert not any(map(exact, others)) and not any(map(any_sizes, others))
