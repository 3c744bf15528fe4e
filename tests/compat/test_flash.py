"""The stand-ins for flash-attn's dense and packed functions, and for `bert_padding`."""

import functools
import inspect
import itertools

import numpy
import pytest
import torch

import unattn
from tests.compat.flash_cases import integers, normal, offsets_of
from tests.harness import oracle
from tests.harness.checker import assert_close
from tests.harness.targets import DEVICE, DTYPE
from unattn.compat import flash_attn as second
from unattn.compat import flash_attn_interface as third
from unattn.compat.flash_attn.layers.rotary import apply_rotary_emb

_SECOND = (
    "dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, alibi_slopes=None, "
    "deterministic=False, return_attn_probs=False"
)
_DESCALES = "q_descale=None, k_descale=None, v_descale=None"
_BAND = "window_size=(-1, -1), attention_chunk=0, softcap=0.0"
_THIRD = (
    f"softmax_scale=None, causal=False, qv=None, {_DESCALES}, {_BAND}, num_splits=1, pack_gqa=None, "
    "deterministic=False, sm_margin=0, return_attn_probs=False"
)
_LENGTHS = "cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k"
_CACHE = "rotary_cos=None, rotary_sin=None, cache_seqlens=None, cache_batch_idx=None, cache_leftpad=None"
# Those of flash-attn 2.8.3 and flash-attn-3 3.0.0.
SIGNATURES = {
    second.flash_attn_func: f"q, k, v, {_SECOND}",
    second.flash_attn_kvpacked_func: f"q, kv, {_SECOND}",
    second.flash_attn_qkvpacked_func: f"qkv, {_SECOND}",
    second.flash_attn_varlen_func: f"q, k, v, {_LENGTHS}, {_SECOND}, block_table=None",
    second.flash_attn_varlen_kvpacked_func: f"q, kv, {_LENGTHS}, {_SECOND}",
    second.flash_attn_varlen_qkvpacked_func: f"qkv, cu_seqlens, max_seqlen, {_SECOND}",
    second.flash_attn_with_kvcache: f"q, k_cache, v_cache, k=None, v=None, {_CACHE}, block_table=None, "
    "softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, rotary_interleaved=True, alibi_slopes=None, "
    "num_splits=0, return_softmax_lse=False",
    third.flash_attn_func: f"q, k, v, {_THIRD}",
    third.flash_attn_qkvpacked_func: f"qkv, softmax_scale=None, causal=False, {_DESCALES}, {_BAND}, "
    "deterministic=False, num_heads_q=None, sm_margin=0, return_attn_probs=False",
    third.flash_attn_varlen_func: f"q, k, v, {_LENGTHS}, seqused_q=None, seqused_k=None, {_THIRD}",
    third.flash_attn_with_kvcache: f"q, k_cache, v_cache, k=None, v=None, qv=None, {_CACHE}, page_table=None, "
    f"cu_seqlens_q=None, cu_seqlens_k_new=None, max_seqlen_q=None, rotary_seqlens=None, {_DESCALES}, "
    f"softmax_scale=None, causal=False, {_BAND}, rotary_interleaved=True, scheduler_metadata=None, num_splits=0, "
    "pack_gqa=None, sm_margin=0, return_softmax_lse=False",
    third.flash_attn_combine: "out_partial, lse_partial, out=None, out_dtype=None",
    apply_rotary_emb: "x, cos, sin, interleaved=False, inplace=False, seqlen_offsets=0, cu_seqlens=None, "
    "max_seqlen=None",
    third.get_scheduler_metadata: "batch_size, max_seqlen_q, max_seqlen_k, num_heads_q, num_heads_kv, headdim, "
    "cache_seqlens, qkv_dtype=torch.bfloat16, headdim_v=None, cu_seqlens_q=None, cu_seqlens_k_new=None, "
    "cache_leftpad=None, page_size=None, max_seqlen_k_new=0, causal=False, window_size=(-1, -1), attention_chunk=0, "
    "has_softcap=False, num_splits=0, pack_gqa=None, sm_margin=0",
}
OPTIONS = {"softmax_scale": 0.2, "causal": True, "window_size": (7, 2), "softcap": 3.0, "return_attn_probs": True}
MEANING = {"scale": 0.2, "causal": True, "window": (7, 2), "softcap": 3.0, "bottom_right": True}


def dense(queries=12, keys=20, heads_kv=2):
    return normal(2, queries, 4, 32), normal(2, keys, heads_kv, 32), normal(2, keys, heads_kv, 32)


def right_dense(q, k, v, **meaning):
    out, lse = oracle.attend_batch(q, k, v, **MEANING | meaning)
    return out, lse[..., 0].mT


def right_packed(q, k, v, q_lens, k_lens, **meaning):
    sequences = zip(q.double().split(q_lens), k.double().split(k_lens), v.double().split(k_lens), strict=True)
    parts = [oracle.attend(*each, **MEANING | meaning) for each in sequences]
    return torch.cat([part.out for part in parts]), torch.cat([part.lse for part in parts])[..., 0].T


def compare(run, right, tensors):
    """The output, the LSE and the gradients. Returns any further results."""
    tensors = [x.requires_grad_() for x in tensors]
    (out, lse, *rest), (right_out, right_lse) = run(*tensors), right(*tensors)
    assert out.is_contiguous() and lse.is_contiguous() and lse.dtype == torch.float32
    grad = torch.randn_like(out)
    got = out, lse, *torch.autograd.grad(out, tensors, grad)
    for ours, theirs in zip(got, (right_out, right_lse, *torch.autograd.grad(right_out, tensors, grad)), strict=True):
        assert_close(ours, theirs, dtype=DTYPE)
    return rest


@pytest.mark.parametrize("function", SIGNATURES, ids=lambda function: function.__name__)
def test_the_signature_is_the_real_one(function):
    parameters = inspect.signature(function).parameters.values()
    assert ", ".join(str(each.replace(annotation=each.empty)) for each in parameters) == SIGNATURES[function]


@pytest.mark.parametrize(
    "run",
    [
        second.flash_attn_func,
        lambda q, k, v, **options: second.flash_attn_kvpacked_func(q, torch.stack([k, v], 2), **options),
        lambda *qkv, **options: second.flash_attn_qkvpacked_func(torch.stack(qkv, 2), **options),
    ],
)
def test_flash_attn_dense(run):
    slopes = torch.rand(4, device=DEVICE)
    run, right = functools.partial(run, **OPTIONS, alibi_slopes=slopes), functools.partial(right_dense, slopes=slopes)
    assert compare(run, right, dense(20, 20, 4)) == [None]


@pytest.mark.parametrize(
    "run",
    [
        lambda q, k, v, cu, **options: second.flash_attn_varlen_func(q, k, v, cu, cu.clone(), 13, 13, **options),
        lambda q, k, v, cu, **o: second.flash_attn_varlen_kvpacked_func(q, torch.stack([k, v], 1), cu, cu, 13, 13, **o),
        lambda *qkv, cu, **options: second.flash_attn_varlen_qkvpacked_func(torch.stack(qkv, 1), cu, 13, **options),
    ],
)
def test_flash_attn_packed(run):
    lens, slopes = [13, 0, 6], torch.rand(4, device=DEVICE)
    run = functools.partial(run, cu=offsets_of(lens), **OPTIONS, alibi_slopes=slopes)
    right = functools.partial(right_packed, q_lens=lens, k_lens=lens, slopes=slopes)
    assert compare(run, right, [normal(19, 4, 32) for _ in range(3)]) == [None]


@pytest.mark.parametrize("module", [second, third])
def test_the_diagonal_is_at_the_bottom_right(module):
    compare(functools.partial(module.flash_attn_func, **OPTIONS), right_dense, dense())
    q_lens, k_lens = [3, 9], [15, 5]  # four queries see nothing
    lengths = offsets_of(q_lens), offsets_of(k_lens), 9, 15
    compare(
        lambda *qkv: module.flash_attn_varlen_func(*qkv, *lengths, **OPTIONS),
        functools.partial(right_packed, q_lens=q_lens, k_lens=k_lens),
        [x[0] for x in dense()],
    )


def test_the_third_takes_qkv_stacked_or_along_the_heads():
    packed = functools.partial(third.flash_attn_qkvpacked_func, **OPTIONS)
    assert compare(lambda *qkv: packed(torch.stack(qkv, 2)), right_dense, dense(20, 20, 4)) == []
    assert compare(lambda *qkv: packed(torch.cat(qkv, 2), num_heads_q=4), right_dense, dense(20, 20)) == []


def test_qv_and_chunks():
    def right(q, k, v, qv):
        chunks = torch.arange(20, device=DEVICE) // 6
        mask = chunks[8:, None] == chunks
        return right_dense(torch.cat([q, qv], 3), torch.cat([k, v], 3), v, mask=mask, scale=None)

    options = OPTIONS | {"softmax_scale": None, "attention_chunk": 6}
    compare(lambda q, k, v, qv: third.flash_attn_func(q, k, v, qv=qv, **options), right, [*dense(), dense()[0]])


@pytest.mark.parametrize("packs_q, packs_k, uses_k", list(itertools.product([False, True], repeat=3)))
def test_either_side_may_be_packed_and_use_part_of_its_room(packs_q, packs_k, uses_k):
    (q, k, v), q_lens, k_lens = dense(), [5, 12], [17, 14] if uses_k else [20, 20]
    out = third.flash_attn_varlen_func(
        *(x.flatten(0, 1) if packs else x for x, packs in ((q, packs_q), (k, packs_k), (v, packs_k))),
        offsets_of([12, 12]) if packs_q else None, offsets_of([20, 20]) if packs_k else None, 12, 20,
        integers(q_lens), integers(k_lens) if uses_k else None, **OPTIONS,
    )[0].view_as(q)  # fmt: skip
    for row, (queries, keys) in enumerate(zip(q_lens, k_lens, strict=True)):
        right, _ = right_dense(q[row, None, :queries], k[row, None, :keys], v[row, None, :keys])
        assert_close(out[row, None, :queries], right)


@pytest.mark.parametrize("window", [[7, -1], torch.tensor([7, -1]), (torch.tensor(7), -5), numpy.array([7, -1])])
def test_numbers_may_come_as_tensors(window):
    (q, k, v), offsets = (x[0] for x in dense(20, 20)), offsets_of([14, 6])
    longest, scale = offsets.diff().max(), torch.tensor(0.25)
    out = second.flash_attn_varlen_func(q, k, v, offsets, offsets, longest, longest, 0, scale, None, window, -1.0)
    right, _ = right_packed(q, k, v, [14, 6], [14, 6], scale=0.25, causal=False, window=(7, -1), softcap=None)
    assert_close(out, right)


def test_dropout_follows_torchs_generator():
    qkv = dense()
    torch.manual_seed(1)
    out = second.flash_attn_func(*qkv, 0.5)
    torch.manual_seed(1)
    assert torch.equal(out, unattn.attention(*qkv, dropout_p=0.5))


def test_autocast_leaves_16_bit_inputs_alone():
    qkv = [x.half() for x in dense()]
    with torch.autocast(DEVICE.type, torch.bfloat16):
        out = second.flash_attn_func(*qkv)
    assert torch.equal(out, second.flash_attn_func(*qkv))


def test_pages_and_float8_run_with_inputs_that_require_gradients_and_refuse_the_backward_pass():
    q, k, v = (x.requires_grad_() for x in dense())
    lengths, table = (offsets_of([12, 12]), offsets_of([20, 20]), 12, 20), integers([[1], [0]])
    paged = second.flash_attn_varlen_func(q.flatten(0, 1), k, v, *lengths, **OPTIONS, block_table=table)[0]
    assert_close(paged.view_as(q), right_dense(q, k.flip(0), v.flip(0))[0])
    stored, descale = [x.to(torch.float8_e4m3fn) for x in (q, k, v)], torch.full((2, 2), 0.5, device=DEVICE)
    narrow = third.flash_attn_func(*stored, **OPTIONS, k_descale=descale, v_descale=descale)[0]
    right, _ = right_dense(stored[0], stored[1].float() / 2, stored[2].float() / 2)
    assert narrow.dtype == torch.bfloat16 and (narrow - right).abs().max() < right.abs().max() / 10
    for out in (paged, narrow):
        with pytest.raises(RuntimeError, match="has no backward pass"):
            out.sum().backward()


def test_it_compiles_with_symbolic_numbers():
    run = torch.compile(second.flash_attn_func, fullgraph=True, dynamic=True, backend="aot_eager")
    compare(functools.partial(run, **OPTIONS), right_dense, dense())


def test_a_packed_call_compiles_whole():
    offsets = offsets_of([13, 6])
    run = functools.partial(second.flash_attn_varlen_qkvpacked_func, **OPTIONS)
    compiled = torch.compile(lambda qkv: run(qkv, offsets, offsets.diff().max()), fullgraph=True, backend="aot_eager")
    compare(compiled, lambda qkv: right_packed(*qkv.unbind(1), [13, 6], [13, 6]), [normal(19, 3, 4, 32)])


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda q, k, v: second.flash_attn_func(q, None, v), "k must be a torch.Tensor"),
        (lambda q, k, v: second.flash_attn_func(q, k, v, window_size=3), "window_size must be a pair"),
        (lambda q, k, v: second.flash_attn_qkvpacked_func(q), r"qkv must be \[batch, seqlen, 3,"),
        (lambda q, k, v: second.flash_attn_varlen_func(q[0], k[0], v[0], None, None, 1, 1), "cu_seqlens_q and"),
        (lambda q, k, v: third.flash_attn_qkvpacked_func(q, num_heads_q=1), "num_heads_q must leave"),
        (lambda q, k, v: third.flash_attn_func(q, k, v, qv=k), "qv must have q's shape"),
        (lambda q, k, v: third.flash_attn_func(q, k, v, attention_chunk=-2), "attention_chunk must not be negative"),
        (lambda q, k, v: third.flash_attn_func(q, k, v, k_descale=q.new_ones(2, 2)), "descale is for float8"),
    ],
)
def test_a_bad_call_is_refused(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(*dense())


def test_unpadding_and_padding_again():
    padding, x = second.bert_padding, normal(2, 4, 3).requires_grad_()
    mask = integers([[0, 1, 1, 0], [1, 1, 1, 1]])
    tokens, indices, offsets, longest, used = padding.unpad_input(x, mask)
    assert (indices.tolist(), offsets.tolist(), longest, used.tolist()) == ([1, 2, 4, 5, 6, 7], [0, 2, 6], 4, [2, 4])
    assert offsets.dtype == used.dtype == torch.int32
    restored = padding.pad_input(tokens, indices, 2, 4)
    assert torch.equal(restored, x * mask[..., None])
    assert torch.equal(torch.autograd.grad(restored.sum(), x)[0], mask[..., None].expand_as(x).to(DTYPE))

    *_, offsets, _, used = padding.unpad_input(x, mask.bool(), integers([[0, 0, 0, 1], [0] * 4]).bool())
    assert (offsets.tolist(), used.tolist()) == ([0, 3, 7], [2, 4])
    _, indices, offsets, longest = padding.unpad_input_for_concatenated_sequences(x, integers([[1, 2, 0, 0], [1] * 4]))
    assert (indices.tolist(), offsets.tolist(), longest) == ([0, 1, 2, 4, 5, 6, 7], [0, 1, 3, 4, 5, 6, 7], 2)


def test_a_schedule_can_be_copied_into_a_buffer_and_passed_on():
    q, k, v = dense()
    lens, buffer = torch.full((2,), 20, device=q.device), torch.zeros(3, dtype=torch.int32, device=q.device)
    schedule = third.get_scheduler_metadata(2, 12, 20, 4, 2, 32, lens, q.dtype, causal=True)
    assert (schedule.dtype, schedule.device) == (buffer.dtype, buffer.device)
    buffer[: len(schedule)] = schedule
    out = third.flash_attn_with_kvcache(q, k, v, cache_seqlens=lens, causal=True, scheduler_metadata=schedule)
    assert_close(out, oracle.attend_batch(q, k, v, causal=True, bottom_right=True)[0], dtype=DTYPE)


def test_combining_splits_gives_the_whole_and_skips_those_with_no_keys():
    q, k, v = dense()
    parts = [
        third.flash_attn_func(q, *pair, return_attn_probs=True)
        for pair in zip(k.split(7, 1), v.split(7, 1), strict=True)
    ]
    parts.append((torch.full_like(q, torch.nan), torch.full_like(parts[0][1], -torch.inf)))
    outs, lses = (torch.stack(each).float() for each in zip(*parts, strict=True))
    right, right_lse = third.flash_attn_func(q, k, v, return_attn_probs=True)
    out, lse = third.flash_attn_combine(outs, lses.mT, out_dtype=DTYPE)
    assert_close(out, right)
    assert_close(lse, right_lse.mT, dtype=DTYPE)
    assert third.flash_attn_combine(outs, lses.mT, given := torch.empty_like(out))[0] is given and given.equal(out)
    with pytest.raises(ValueError, match="lse_partial the same without dim"):
        third.flash_attn_combine(outs, lses)


@pytest.mark.parametrize("interleaved", [False, True])
def test_the_rotary_embedding_multiplies_pairs_as_complex_numbers(interleaved):
    x, angles, starts = normal(2, 5, 3, 16), torch.rand(9, 6, device=DEVICE) * 6, integers([4, 1])
    pairs = (slice(0, 12, 2), slice(1, 12, 2)) if interleaved else (slice(0, 6), slice(6, 12))
    turned = torch.complex(*(x[..., part].float() for part in pairs))
    turned = turned * torch.exp(1j * angles[starts[:, None] + torch.arange(5, device=DEVICE)])[:, :, None]
    right, rotary = x.clone(), (angles.cos(), angles.sin(), interleaved)
    right[..., pairs[0]], right[..., pairs[1]] = turned.real, turned.imag
    assert_close(apply_rotary_emb(x, *rotary, seqlen_offsets=starts), right)
    assert_close(apply_rotary_emb(x[:1], *rotary, seqlen_offsets=4), right[:1])
    packed = x.flatten(0, 1)[:8].clone()
    assert apply_rotary_emb(packed, *rotary, True, starts, offsets_of([5, 3]), 5) is packed
    assert_close(packed, right.flatten(0, 1)[:8])
    with pytest.raises(ValueError, match="a row for each of 5 positions from 5"):
        apply_rotary_emb(x, *rotary, seqlen_offsets=5)
