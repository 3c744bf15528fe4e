"""Which backend runs, and what the caller is told about it."""

import os
import re
import warnings

import pytest
import torch

import unattn
from tests.harness.case import Case
from tests.harness.checker import check
from tests.harness.doubles import Double
from tests.harness.targets import built_in, problem_of
from unattn.backends.cudnn import Cudnn
from unattn.backends.math import Math
from unattn.backends.sdpa import Flash
from unattn.backends.triton import Triton
from unattn.device import Device
from unattn.dispatch import plan, registry
from unattn.dispatch.checks.first_use import FirstUse
from unattn.dispatch.selection import Request, select
from unattn.problem import Axis

H100 = Device("cuda", "nvidia", "sm90", "H100", 132)
B200 = Device("cuda", "nvidia", "sm100", "B200", 148)
A100 = Device("cuda", "nvidia", "sm80", "A100", 108)
T4 = Device("cuda", "nvidia", "sm75", "T4", 40)
MI355X = Device("cuda", "amd", "gfx950", "MI355X", 256)


def qkv(grad=False, heads_kv=2, dtype=torch.float32):
    return [torch.randn(2, 6, heads, 8, dtype=dtype, requires_grad=grad) for heads in (2, heads_kv, heads_kv)]


def fail(*_):
    raise OSError("libkernel.so is missing")


@pytest.fixture
def add():
    """Registers a Double, beside `math` alone."""

    def register(name="double", **limits):
        double = Double(name, **limits)
        unattn.register_backend(double)
        return double

    with built_in([Math()]):
        yield register


def test_auto_reaches_a_fused_kernel_on_a_cpu():
    assert unattn.supported_backends("cpu")[:2] == ["sdpa", "math"]
    chosen = unattn.explain(*qkv(grad=True), is_causal=True)
    assert (chosen.backend, chosen.backward_backend, chosen.rewrites) == ("sdpa", "sdpa", [])
    assert unattn.explain(*qkv(), backend=None).backward_backend is None


def test_explain_runs_nothing_and_prints_every_verdict(add):
    first, _, _ = add("first", features=["softcap"]), add("second"), add("third", features=["softcap"])
    chosen = unattn.explain(*qkv(heads_kv=1), softcap=2.0, is_causal=False)
    assert first.passes == [] and chosen.refusals == {"second": ["does not support softcap"]}
    for line in ("first +runs forward", "second +does not support softcap", "math +could run it", "rewrite: repeat"):
        assert re.search(f"^{line}", str(chosen), re.MULTILINE), chosen


def test_a_named_backend_gives_all_its_reasons(add):
    add(dtypes=[torch.float16], max_head_dim=4, max_batch_and_heads=1, has_backward=False)
    options = {"softcap": 2.0, "backend": "double", "backend_kwargs": {"splits": 2}}
    with pytest.raises(unattn.UnsupportedError) as raised:
        unattn.attention(*qkv(grad=True), **options)
    chosen = unattn.explain(*qkv(grad=True), **options)
    assert isinstance(raised.value, ValueError) and chosen.backend is None
    for reason in ("not torch.float32", "softcap", "up to 4, not 8", "up to 1 seq", "no backward", "not 'splits'"):
        assert reason in str(raised.value) and reason in str(chosen)


def test_backend_kwargs_reach_the_backend(add):
    seen = []
    add(keywords=["splits", "tile"], prepare=lambda problem, backward: seen.append(dict(problem.kwargs)))
    for kwargs in ({"tile": (64, 32), "splits": 2}, {"splits": 3}):
        unattn.attention(*qkv(), backend="double", backend_kwargs=kwargs)
        assert seen[-1] == kwargs


def test_a_registered_backend_takes_over_a_call_already_planned(add):
    args = qkv()
    unattn.attention(*args)
    double = add()
    unattn.attention(*args)
    assert double.passes == ["forward"] and unattn.supported_backends("cpu") == ["double", "math"]


def test_an_approximate_backend_runs_only_when_named(add):
    double = add(approximate=True)
    unattn.attention(*qkv())
    assert double.passes == [] and unattn.supported_backends("cpu") == ["math", "double"]
    unattn.attention(*qkv(), backend="double")
    assert double.passes == ["forward"]


@pytest.mark.parametrize(
    "backend, error, message",
    [
        (Double, TypeError, "instance"),
        (Double("auto"), ValueError, "backend.name"),
        (Double("math"), ValueError, "backend.name"),
        (Double(features=["magic"]), ValueError, "magic"),
    ],
)
def test_a_bad_registration(add, backend, error, message):
    with pytest.raises(error, match=message):
        unattn.register_backend(backend)


def test_under_auto_the_passes_may_use_two_backends(add):
    fast, other = add("fast", has_backward=False), add("other")
    check(Case(sinks=True, lse_grad=True), "auto", "cpu")
    assert fast.passes == ["forward"] and set(other.passes) == {"backward"}


@pytest.mark.parametrize("grad", [False, True])
def test_dropout_keeps_to_one_backend_in_either_grad_mode(add, grad):
    add("fast", features=["dropout"], has_backward=False)
    add("constant_masks", features=["dropout", "mask"])
    assert unattn.explain(*qkv(grad), dropout_p=0.5).backend == "constant_masks"
    assert unattn.explain(*qkv(grad), dropout_p=0.5, attn_mask=torch.zeros(6, 6, requires_grad=grad)).backend == "math"


def test_deterministic_follows_torchs_flag_and_concerns_only_gradients(add):
    double = add()
    assert unattn.explain(*qkv(), deterministic=True).backend == "double"
    assert unattn.explain(*qkv(grad=True), deterministic=True).backward_backend == "math"
    unattn.attention(*qkv(grad=True))
    torch._C._set_deterministic_algorithms(True)
    try:
        unattn.attention(*qkv(grad=True)).sum().backward()
        assert "backward" not in double.passes
        assert unattn.explain(*qkv(grad=True), deterministic=False).backward_backend == "double"
    finally:
        torch._C._set_deterministic_algorithms(False)


def test_a_drawback_or_a_copy_of_the_keys_puts_a_backend_later_but_before_math(add):
    add("slow", features=["gqa", "causal"], drawback=lambda *_: "is slow here")
    add("copying")
    add("native", features=["gqa"])
    chosen = unattn.explain(*qkv(heads_kv=1))
    assert chosen.backend == "native" and "but is slow here" in str(chosen) and "would repeat" in str(chosen)
    assert unattn.explain(*qkv(), is_causal=True).backend == "slow"


def test_a_broken_probe_is_a_reason(add):
    add(probe=fail, install="pip install kernel")
    assert unattn.supported_backends("cpu") == ["math"]
    assert unattn.attention(*qkv()).shape == (2, 6, 2, 8)
    with pytest.raises(unattn.UnsupportedError, match=r"libkernel\.so is missing.*`pip install kernel`"):
        unattn.attention(*qkv(), backend="double")


def test_a_kernel_that_fails_to_prepare_is_passed_over(add):
    add(prepare=lambda problem, backward: backward and fail())
    chosen = unattn.explain(*qkv(grad=True))
    assert (chosen.backend, chosen.backward_backend) == ("double", "math")
    with pytest.raises(unattn.UnsupportedError, match="could not prepare its kernel: libkernel"):
        unattn.attention(*qkv(grad=True), backend="double")


def test_no_backend_sees_an_empty_call(add):
    double = add()
    check(Case(kv_lens=(0, 0), softcap=2.0, sinks=True, mask="float", mask_grad=True), "double", "cpu")
    assert double.passes == []


def test_use_backend_nests_and_is_undone_by_an_error(add):
    double, args = add(approximate=True), qkv()
    unattn.attention(*args)
    with pytest.raises(unattn.UnsupportedError), unattn.use_backend("double"):
        unattn.attention(*args)
        unattn.attention(*args, backend="math")
        with unattn.use_backend(None):
            unattn.attention(*args)
        unattn.attention(*args, backend=None)
        unattn.attention(*args, softcap=1.0)
    unattn.attention(*args)
    assert double.passes == ["forward"] * 2


def test_use_backend_checks_the_name_at_once():
    with pytest.raises(ValueError, match=r"backend must be one of .*'math'.*got 'maths'"), unattn.use_backend("maths"):
        pass


def test_sdpa_obeys_torchs_switches():
    args = qkv()
    unattn.attention(*args, backend="sdpa")
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        assert unattn.explain(*args).backend == "math"
        with pytest.raises(unattn.UnsupportedError, match=r"enable_flash_sdp\(False\)"):
            unattn.attention(*args, backend="sdpa")
    assert unattn.explain(*args).backend == "sdpa"


def test_unattn_check_leaves_a_valid_call_alone_and_host_lengths_need_no_check(monkeypatch):
    args, lengths = qkv(), torch.tensor([6, 2], dtype=torch.int32)
    expected = unattn.attention(*args, seqlens_Q=lengths, max_seqlen_Q=6)
    monkeypatch.setitem(os.environ, "UNATTN_CHECK", "1")
    assert torch.equal(unattn.attention(*args, seqlens_Q=lengths, max_seqlen_Q=6), expected)
    monkeypatch.delitem(os.environ, "UNATTN_CHECK")
    lengths[1] = 7
    with pytest.raises(ValueError, match="seqlens_Q must be at most the 6 tokens"):
        unattn.attention(*args, seqlens_Q=lengths, max_seqlen_Q=6)


def gpu_problem(length=1024, dtype=torch.bfloat16, **options):
    tensor = torch.empty(1, length, 16, 128, dtype=dtype, requires_grad=True)
    return problem_of(tensor, tensor, tensor, **options)._replace(device=torch.device("cuda", 0))


@pytest.fixture
def described_gpus(monkeypatch):
    """Lets the built-in backends be chosen for a GPU that is not here."""
    monkeypatch.setattr(torch.backends.cuda, "is_flash_attention_available", lambda: True)
    monkeypatch.setattr(torch.backends.cudnn, "version", lambda: 91900)
    for backend in registry.all_backends():
        if not isinstance(backend, Cudnn):  # it needs no GPU to prepare
            monkeypatch.setattr(type(backend), "prepare", lambda *_: None)
    monkeypatch.setattr(FirstUse, "objection", lambda *_: None)
    registry.why_unusable.cache_clear()
    yield
    registry.why_unusable.cache_clear()


def test_rocm_sdpa_is_not_given_a_mask_with_is_causal(described_gpus):
    mask = torch.ones(1024, 1024, dtype=torch.bool)
    assert select(gpu_problem(attn_mask=mask), MI355X, Request("sdpa")).forward.backend.kernel == "ROCm efficient"
    chosen = select(gpu_problem(attn_mask=mask, is_causal=True), MI355X, Request("sdpa"))
    assert chosen.forward is None and "attn_mask together with is_causal" in str(chosen.refusals)


@pytest.mark.parametrize("device", [H100, B200, T4, MI355X], ids=str)
@pytest.mark.parametrize("options", [{}, {"is_causal": True, "seqlens_Q": [1000, 24]}, {"window_size": (64, 0)}])
def test_selection_for_a_described_gpu(described_gpus, device, options):
    chosen = select(gpu_problem(**options), device, Request())
    names = {chosen.forward.backend.name, chosen.backward.backend.name}
    if device in (H100, B200):
        assert "math" not in names
    else:
        assert "cudnn" in chosen.refusals
    assert device == H100 or "hopper" not in names
    assert select(gpu_problem(dtype=torch.float64, **options), device, Request()).forward.backend.name == "math"


@pytest.mark.parametrize("device, name", [(H100, "triton"), (B200, "natten"), (A100, "natten")], ids=str)
def test_neighborhoods_go_to_natten_first_except_on_hopper(described_gpus, monkeypatch, device, name):
    monkeypatch.setattr(Triton, "probe", lambda *_: None)
    natten = Double("natten", dtypes=[torch.bfloat16], features=["neighborhood"])
    problem = gpu_problem()._replace(neighborhood=(Axis(32, 7, 1, 1, False),) * 2)
    with built_in([natten, Triton(), Math()]):
        chosen = select(problem, device, Request())
    assert chosen.refusals == {}
    assert chosen.forward.backend.name == chosen.backward.backend.name == name


@pytest.mark.parametrize(
    "queries, options, name",
    [(512, {}, "widened"), (511, {}, "native"), (512, {"seqlens_KV": [9]}, "native")],
)
def test_a_float8_cache_is_dequantised_for_1024_queries_a_kv_head(add, queries, options, name):
    add("widened", features=["gqa", "padded"])
    add("native", features=["gqa", "padded", "fp8"])
    query, cache = torch.zeros(1, queries, 4, 8), torch.zeros(1, 16, 2, 8, dtype=torch.float8_e4m3fn)
    assert unattn.explain(query, cache, cache, **options).backend == name


def test_changing_lengths_stop_going_to_cudnn_and_earlier_ones_stay(described_gpus):
    def choice(length):
        return select(gpu_problem(length), B200, Request()).forward.backend.name

    with built_in([Cudnn(), Flash(), Math()]):
        assert [choice(1000 + n) for n in range(20)] == ["cudnn"] * 16 + ["sdpa"] * 4
        assert (choice(1000), choice(1019)) == ("cudnn", "sdpa")


def test_a_large_gpu_call_on_math_warns_once_and_says_why(add, monkeypatch):
    add()
    monkeypatch.setattr(plan, "describe_device", lambda _: H100)
    monkeypatch.setattr(plan, "_has_warned_of_math", False)
    monkeypatch.setattr(FirstUse, "objection", lambda *_: None)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        plan.plan_for(gpu_problem(64, softcap=1.0))
        plan.plan_for(gpu_problem(softcap=1.0), "math")
        plan.plan_for(gpu_problem())
        assert not caught
        plan.plan_for(gpu_problem(softcap=1.0))
        plan.plan_for(gpu_problem(softcap=2.0))
    assert len(caught) == 1 and "double: does not support softcap" in str(caught[0].message)


def test_an_expanded_key_mask_is_not_taken_for_a_full_one():
    query, keys = torch.randn(2, 6, 2, 8), torch.rand(2, 1, 1, 6) > 0.3
    expanded = keys.expand(2, 1, 6, 6)
    assert problem_of(query, query, query, attn_mask=expanded).mask.shape == (2, 1, 1, 6)
    full = unattn.attention(query, query, query, attn_mask=expanded.contiguous())
    torch.testing.assert_close(unattn.attention(query, query, query, attn_mask=expanded), full)
