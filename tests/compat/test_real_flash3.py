"""The FlashAttention-3 stand-in beside the real kernels: flash-attn-3's, or vLLM's fork of them once it is loaded."""

import contextlib
import random

import pytest
import torch

from tests.compat.flash_cases import (
    DIM,
    HEADS,
    HEADS_KV,
    draw_band,
    draw_cache_call,
    integers,
    normal,
    offsets_of,
    with_own_caches,
)
from tests.harness.checker import assert_close
from tests.harness.targets import DTYPE
from unattn import is_hopper
from unattn.compat import flash_attn_interface as ours

SEEDS = range(12)
# The ops' names for the Python functions' arguments.
_NAMES = {
    "k_cache": "k", "v_cache": "v", "qv": "q_v", "cache_seqlens": "seqused_k", "cache_batch_idx": "kv_batch_idx",
    "cache_leftpad": "leftpad_k", "rotary_seqlens": "seqlens_rotary", "causal": "is_causal",
    "rotary_interleaved": "is_rotary_interleaved",
}  # fmt: skip
_DEFAULTS = {"softcap": 0.0, "is_rotary_interleaved": True, "num_splits": 1, "sm_margin": 0, "attention_chunk": 0}
_DEFAULTS |= {"deterministic": False, "cp_world_size": 1, "cp_rank": 0}


@pytest.fixture(params=["flash_attn_3", "_vllm_fa3_C"])
def real(request):
    if not is_hopper():
        pytest.skip("needs a Hopper GPU")
    with contextlib.suppress(ImportError):
        import flash_attn_3._C  # noqa: F401
    ops = getattr(torch.ops, request.param)
    if not hasattr(ops, "fwd"):
        pytest.skip(f"needs FlashAttention-3 as torch.ops.{request.param}")
    return ops


def run(op, call):
    """Builds leave features out, and the fork has other arguments."""
    new = {"k": "k_new", "v": "v_new"} if "k_cache" in call else {}
    given = {(_NAMES | new).get(name, name): value for name, value in call.items()}
    given["window_size_left"], given["window_size_right"] = given.pop("window_size")
    given["softmax_scale"] = (DIM * (2 if "qv" in call else 1)) ** -0.5
    names = [argument.name for argument in op.default._schema.arguments]
    if lacking := given.keys() - set(names):
        pytest.skip(f"this build lacks {sorted(lacking)}")
    try:
        return op(*[(_DEFAULTS | given).get(name) for name in names])
    except RuntimeError as error:
        if "does not support" in str(error) or "only support" in str(error):
            pytest.skip(str(error).splitlines()[0])
        raise


def draw_call(seed, form):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    q_lens = [rng.randint(130, 250) for _ in range(3)]
    k_lens = [length + rng.choice([0, 0, 77]) for length in q_lens]
    q_shape, k_shape = ((3, q_lens[0]), (3, k_lens[0])) if form == "dense" else ((sum(q_lens),), (sum(k_lens),))
    call = {"q": normal(*q_shape, HEADS, DIM), **{name: normal(*k_shape, HEADS_KV, DIM) for name in "kv"}}
    if form != "dense":
        call |= {"cu_seqlens_q": offsets_of(q_lens), "cu_seqlens_k": offsets_of(k_lens)}
        call |= {"max_seqlen_q": max(q_lens), "max_seqlen_k": max(k_lens)}
    if form == "seqused":
        call["seqused_k"] = integers([rng.randint(*each) for each in zip(q_lens, k_lens, strict=True)])
    return call | draw_band(rng), ours.flash_attn_func if form == "dense" else ours.flash_attn_varlen_func


@pytest.mark.parametrize("form", ["dense", "packed", "seqused"])
def test_the_forward_pass(real, form):
    for seed in SEEDS:
        call, function = draw_call(seed, form)
        for got, right in zip(function(**call, return_attn_probs=True), run(real.fwd, call), strict=False):
            assert_close(got, right, f"seed {seed}", DTYPE)


@pytest.mark.parametrize("form", ["dense", "packed"])
def test_the_gradients(real, form):
    if not hasattr(real, "bwd"):
        pytest.skip("this build has no backward pass")
    for seed in SEEDS:
        call, function = draw_call(seed, form)
        out, lse, *_ = run(real.fwd, call)
        grad, right = torch.randn_like(out), {f"d{name}": torch.zeros_like(call[name]) for name in "qkv"}
        run(real.bwd, call | right | {"dout": grad, "out": out, "softmax_lse": lse})
        leaves = [call[name].requires_grad_() for name in "qkv"]
        for got, name in zip(torch.autograd.grad(function(**call), leaves, grad), right, strict=True):
            assert_close(got, right[name], f"{name} of seed {seed}")


@pytest.mark.parametrize(
    "features",
    [
        *("", "softcap", "chunk", "batch_idx", "leftpad", "packed paged", "append rotary leftpad"),
        "packed paged append rotary rotary_seqlens",
    ],
)
def test_the_cache(real, features):
    for seed in SEEDS:
        call = draw_cache_call(seed, features.split())
        if "cu_seqlens_k_new" in call:  # the real kernel appends nothing to the second sequence, which has no query
            call["cu_seqlens_k_new"] = call["cu_seqlens_k_new"][[0, 2, 2, 3]]
        own = with_own_caches(call)
        out, lse, *_ = run(real.fwd, own)
        got, got_lse, *_ = ours.flash_attn_with_kvcache(**call, return_softmax_lse=True)
        assert_close(got, out, f"out of seed {seed}")
        assert_close(got_lse, lse, f"lse of seed {seed}", DTYPE)
        assert_close(call["k_cache"], own["k_cache"], f"k_cache of seed {seed}")
        assert torch.equal(call["v_cache"], own["v_cache"])
