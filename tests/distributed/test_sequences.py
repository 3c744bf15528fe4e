"""Cross-attention, right-padded batches and replicated tokens, against `math` on the whole in float64."""

import math
import random

import pytest
import torch
import torch.distributed as dist

import unattn
from tests.distributed.compare import context_of
from tests.distributed.pool import groups
from tests.distributed.test_options import MODES

ALIGNMENTS = (unattn.CausalType.TopLeft, unattn.CausalType.BottomRight)
WINDOWS = (None, None, (0, 0), (2, 1), (9, None), (None, 3), (13, 11))
in_each_mode = pytest.mark.parametrize("mode", MODES.values(), ids=MODES)


def normal(*shape):
    return torch.randn(shape, dtype=torch.float64)


def differentiate(attention, tensors, grads, **options):
    """The results, then the gradients of query, key, value and sinks."""
    *qkv, sinks = leaves = [x.detach().requires_grad_() for x in tensors]
    results = attention(*qkv, sinks=sinks, return_lse=True, return_max_logit=True, **options)
    return *results, *torch.autograd.grad(results[:2], leaves, grads)


def summed(tensor, mode):
    total = tensor.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=groups[mode.ranks])
    return total


def assert_same(actual, wanted, note):
    for x, y in zip(actual, wanted, strict=True):
        torch.testing.assert_close(x, y, atol=1e-10 if x.itemsize == 8 else 1e-6, rtol=0, msg=lambda x: f"{note}: {x}")


def attend_with_two_sides(mode, seed, wrap=lambda function: function):
    torch.manual_seed(seed)
    cp, pick = context_of(mode), random.Random(seed).choice
    form = ("dense", "padded", "packed", "padded keys", "padded self")[seed % 5]
    count = 1 if form == "dense" else 3
    q_lens, kv_lens = ([pick([0, 1, 7, 16, 23, 30]) for _ in range(count)] for _ in range(2))
    kv_lens = q_lens if form == "padded self" else kv_lens
    batch, cuts, spare = {"dense": 2, "packed": 1}.get(form, 3), (None, None), pick([0, 9])
    queries, keys = max(q_lens) + spare, max(kv_lens) + spare
    if form == "packed":
        queries, keys, cuts = sum(q_lens), sum(kv_lens), (q_lens, kv_lens)
    if form == "padded keys":
        queries, q_lens = 24, None
    lengths = {"seqlens_Q": q_lens, "seqlens_KV": None if form == "padded self" else kv_lens}
    options = {"is_causal": pick([False, True]), "window_size": pick(WINDOWS), "causal_type": pick(ALIGNMENTS)}
    if form == "padded self":
        options["alibi_slopes"] = normal(batch, 4).abs()
    elif form == "dense" and pick([False, True]):
        options["attn_mask"] = normal(batch, 1, 1, keys) > -1
    *qkv, sinks = tensors = [
        normal(batch, queries, 4, 8),
        normal(batch, keys, 2, 8),
        normal(batch, keys, 2, 4),
        normal(4),
    ]
    grads = [normal(batch, queries, 4, 4), normal(batch, queries, 4, 1)]
    by_row = {name: x and x * (batch if form == "dense" else 1) for name, x in lengths.items()}
    wanted = differentiate(unattn.attention, tensors, grads, backend="math", **by_row, **options)

    def shard(x, side, padding=0.0):
        is_real = cp.shard(torch.ones_like(x, dtype=torch.bool), 1, cuts[side])
        return cp.shard(x.detach(), 1, cuts[side]).masked_fill(~is_real, padding)

    shards = [shard(x, side, math.nan) for x, side in zip(qkv, (0, 1, 1), strict=True)]
    *actual, grad_sinks = differentiate(
        wrap(cp.attention), [*shards, sinks], [shard(x, 0) for x in grads], **lengths, **options
    )
    out, lse, max_logit, dq, dk, dv, _ = wanted
    local = shard(out, 0), shard(lse, 0, -math.inf), max_logit, shard(dq, 0), shard(dk, 1), shard(dv, 1), wanted[-1]
    assert_same([*actual, summed(grad_sinks, mode)], local, (form, lengths, options))


@in_each_mode
def test_cross_attention_and_right_padded_batches(pool, mode):
    for seed in range(10):
        pool.run(mode.ranks, attend_with_two_sides, mode, seed + 100 * mode.ranks + 10 * len(mode.comm))


def attend_beside_replicated_tokens(mode, seed, wrap=lambda function: function):
    torch.manual_seed(seed)
    cp, pick, rank = context_of(mode), random.Random(seed).choice, dist.get_rank(groups[mode.ranks])
    text, video = pick([1, 5, 12]), pick([0, 7, 24, 29])
    options = {"is_causal": pick([False, True]), "window_size": pick(WINDOWS)}
    options["alibi_slopes"] = pick([None, normal(4).abs()])
    mask = pick([None, normal(2, 1, 1, text + video) > -1, normal(1, 4, text + video, text + video)])
    *qkv, sinks = tensors = [*(normal(2, text + video, heads, 8) for heads in (4, 2, 2)), normal(4)]
    grads = [normal(2, text + video, 4, 8), normal(2, text + video, 4, 1)]
    wanted = differentiate(unattn.attention, tensors, grads, backend="math", attn_mask=mask, **options)

    def shard(x, share=1.0, padding=0.0):
        is_real = cp.shard(torch.ones_like(x[:, text:], dtype=torch.bool))
        return torch.cat([x[:, :text] * share, cp.shard(x[:, text:]).masked_fill(~is_real, padding)], 1).detach()

    if mask is not None and mask.shape[2] > 1:
        mask = shard(mask.transpose(1, 2)).transpose(1, 2)
    share = (rank + 1) / sum(range(mode.ranks + 1))
    out, lse, max_logit, *shares, grad_sinks = differentiate(
        wrap(cp.attention), [*(shard(x, padding=math.nan) for x in qkv), sinks], [shard(x, share) for x in grads],
        seqlens=[video], replicated=text, attn_mask=mask, **options,
    )  # fmt: skip
    totals = [torch.cat([summed(x[:, :text], mode), x[:, text:]], 1) for x in shares]
    local = shard(wanted[0]), shard(wanted[1], padding=-math.inf), wanted[2], *map(shard, wanted[3:6]), wanted[6]
    assert_same([out, lse, max_logit, *totals, summed(grad_sinks, mode)], local, (text, video, options))


@in_each_mode
def test_replicated_tokens_beside_sharded_ones(pool, mode):
    for seed in range(5):
        pool.run(mode.ranks, attend_beside_replicated_tokens, mode, seed + 100 * mode.ranks + 10 * len(mode.comm))


def attend_in_float8(mode):
    torch.manual_seed(0)
    cp, (query, key) = context_of(mode), (torch.randn(2, tokens, 4, 16).bfloat16() for tokens in (24, 48))
    calls = [
        ((query, key, key), {"seqlens_Q": [24, 9], "seqlens_KV": [30, 48]}, 0),
        ((key, key, key), {}, 24),
    ]
    for qkv, lengths, text in calls:

        def shard(x, text=text):
            return torch.cat([x[:, :text], cp.shard(x[:, text:])], 1)

        out = cp.attention(*map(shard, qkv), replicated=text, fp8=unattn.Fp8("current"), **lengths)
        wanted = shard(unattn.attention(*qkv, fp8=unattn.Fp8("current"), **lengths))
        assert (out - wanted).norm() < 0.03 * wanted.norm()


@pytest.mark.parametrize("mode", ["p2p-3", "a2a+p2p-4"])
def test_computed_float8(pool, mode):
    pool.run(MODES[mode].ranks, attend_in_float8, MODES[mode])
