"""Both stand-ins for `flash_attn_with_kvcache`."""

import math

import pytest
import torch

from tests.compat.flash_cases import (
    DIM,
    HEADS,
    ROOM,
    attend_to_cache,
    draw_cache_call,
    integers,
    normal,
    with_own_caches,
)
from tests.harness.checker import assert_close
from tests.harness.oracle import attend_batch
from tests.harness.targets import DEVICE, DTYPE
from unattn.compat import flash_attn, flash_attn_interface

IN_BOTH = ["", "append", "append rotary", "paged append rotary", "batch_idx append", "leftpad", "softcap"]
IN_BOTH += ["leftpad batch_idx append rotary"]
IN_THIRD = ["packed", "packed paged append rotary", "packed batch_idx append rotary rotary_seqlens", "paged qv"]
IN_THIRD += ["append rotary rotary_seqlens", "paged batch_idx leftpad append", "packed leftpad append rotary chunk"]


def check(call, function):
    own = with_own_caches(call)
    right, right_lse = attend_to_cache(own)
    if function is flash_attn.flash_attn_with_kvcache:
        call["block_table"] = call.pop("page_table", None)
    out, lse, *rest = function(**call, return_softmax_lse=True)
    assert_close(out, right, "out")
    assert_close(lse, right_lse, "lse", DTYPE)
    assert_close(call["k_cache"], own["k_cache"], "k_cache")
    assert torch.equal(call["v_cache"], own["v_cache"]) and out.is_contiguous() and lse.is_contiguous()
    return rest


@pytest.mark.parametrize("features", IN_BOTH)
def test_flash_attn(features):
    for seed in range(8):
        slopes = {"alibi_slopes": torch.rand(HEADS, device=DEVICE) / 4} if seed == 0 else {}
        assert check(draw_cache_call(seed, features.split()) | slopes, flash_attn.flash_attn_with_kvcache) == []


@pytest.mark.parametrize("features", IN_BOTH + IN_THIRD)
def test_flash_attn_interface(features):
    for seed in range(8):
        rest = check(draw_cache_call(seed, features.split()), flash_attn_interface.flash_attn_with_kvcache)
        assert rest == [None, None]


@pytest.mark.parametrize("features", ["", "paged", "batch_idx", "leftpad", "packed"])
@pytest.mark.parametrize("length", [None, 90])
def test_cache_seqlens_may_be_an_int_or_left_out(features, length):
    call = draw_cache_call(0, features.split())
    right, _ = attend_to_cache(call | {"cache_seqlens": integers([length or ROOM] * 3)})
    assert_close(flash_attn_interface.flash_attn_with_kvcache(**call | {"cache_seqlens": length}), right)


def test_padding_on_either_side_and_spare_rows_may_hold_nan():
    call = draw_cache_call(1, ["leftpad"])
    right, _ = attend_to_cache(call)
    token = torch.arange(ROOM, device=DEVICE)
    is_padding = (token < call["cache_leftpad"][:, None]) | (token >= call["cache_seqlens"][:, None])
    for name in ("k_cache", "v_cache"):
        call[name][is_padding] = math.nan
        call[name] = torch.cat([call[name], torch.full_like(call[name], math.nan)])
    assert_close(flash_attn.flash_attn_with_kvcache(**call), right)


def test_a_latent_cache_is_not_copied(monkeypatch):
    call = draw_cache_call(0, ["paged", "qv"])
    call["v_cache"], call["k_cache"] = torch.cat([call["v_cache"], call["k_cache"]], 3).split(DIM, 3)
    right, joined, cat = attend_to_cache(call)[0], [], torch.cat
    monkeypatch.setattr(torch, "cat", lambda parts, *args: joined.append(parts[0]) or cat(parts, *args))
    assert_close(flash_attn_interface.flash_attn_with_kvcache(**call), right)
    assert joined[0] is call["qv"] and all(part is not call["v_cache"] for part in joined)


def test_a_float8_cache_is_written_through_its_descales():
    call = draw_cache_call(0, ["append"])
    stored = {name: (call[name] * 4).to(torch.float8_e4m3fn) for name in ("k_cache", "v_cache")}
    descale = torch.full((3, 2), 0.25, device=DEVICE)
    rounded = {name: (call[name] * 4).to(torch.float8_e4m3fn).to(DTYPE) / 4 for name in ("k", "v", *stored)}
    out = flash_attn_interface.flash_attn_with_kvcache(**call | stored, k_descale=descale, v_descale=descale)
    assert_close(out, attend_to_cache(call | rounded)[0])


def test_inputs_may_require_gradients_but_the_result_has_none():
    call = draw_cache_call(0, ["append"])
    right, _ = attend_to_cache(with_own_caches(call))
    out = flash_attn.flash_attn_with_kvcache(**call | {name: call[name].requires_grad_() for name in "qkv"})
    assert_close(out, right)
    assert not out.requires_grad


def test_torch_func_gets_the_gradient_or_an_error_and_never_a_zero():
    q, k, v = normal(2, 3, HEADS, DIM), normal(2, 9, HEADS, DIM), normal(2, 9, HEADS, DIM)
    got = torch.func.grad(lambda q: flash_attn.flash_attn_with_kvcache(q, k, v).sum())(q)
    assert_close(got, torch.func.grad(lambda q: attend_batch(q, k, v)[0].sum())(q.double()), dtype=DTYPE)
    with pytest.raises(ValueError, match="for inference"):
        torch.func.grad(lambda q: flash_attn.flash_attn_with_kvcache(q, k, v, q, q, cache_seqlens=2).sum())(q)


@pytest.mark.parametrize("dynamic", [False, True])
def test_it_compiles_whole(dynamic):
    call = draw_cache_call(0, ["append", "rotary", "batch_idx", "leftpad"])
    own = with_own_caches(call)
    compiled = torch.compile(flash_attn.flash_attn_with_kvcache, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    assert_close(compiled(**call), attend_to_cache(own)[0])
    assert torch.equal(call["v_cache"], own["v_cache"])


@pytest.mark.parametrize(
    "change, message",
    [
        ({"cache_seqlens": None}, "k and v need cache_seqlens"),
        ({"cache_seqlens": ROOM + 1}, "cache_seqlens must be at most the 96"),
        ({"cache_seqlens": ROOM}, "cache_seqlens plus the . new tokens"),
        ({"v": None}, "v must be a torch.Tensor"),
        ({"k": None, "v": None}, "are for new tokens"),
        ({"rotary_sin": None}, "rotary_sin must be a torch.Tensor"),
        ({"cache_batch_idx": integers([0])}, "cache_batch_idx must have an entry for each of the 3"),
        ({"cache_leftpad": integers([0])}, "cache_leftpad must have an entry for each of the 3"),
        ({"q": normal(3, HEADS, DIM)}, "q must be .batch"),
    ],
)
def test_a_bad_call_is_refused_before_anything_is_written(change, message):
    call = draw_cache_call(0, ["append", "rotary"])
    before = call["k_cache"].clone()
    with pytest.raises((ValueError, TypeError), match=message):
        flash_attn.flash_attn_with_kvcache(**call | change)
    assert torch.equal(call["k_cache"], before)
