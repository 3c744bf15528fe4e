"""Score and mask functions get the indices of the whole. Against `math` on the whole, in float64."""

import functools
import math
import random

import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask

import unattn
from tests.distributed.cases import Case
from tests.distributed.compare import context_of
from tests.distributed.test_models import in_one_graph
from tests.distributed.test_options import MODES
from tests.distributed.test_sequences import ALIGNMENTS, assert_same, in_each_mode, normal, summed
from tests.harness.functions import LEARNED, MASK_MODS, SCORE_MODS, draw_captures
from unattn.distributed.link import Link

HEADS, HEADS_KV = 4, 2
FORMS = ("dense", "packed", "padded", "cross", "packed cross", "replicated")
SCORES = (None, "relative", "twice", "two_biases", "gated", "capped", "hiding")
MASKS = {name: MASK_MODS[name] for name in ("causal", "strict_window", "prefix", "documents", "by_head", "nothing")}
MASKS |= {None: None, "band": lambda t, b, h, q, kv: (q - kv < 6) & (kv <= q + 2) & ((q + b) % 4 != kv % 3)}


def differentiate(attention, qkv, grads, captures, score, mask, **options):
    """The results, the gradients of query, key and value, and those of the learned captures."""
    leaves = [x.detach().requires_grad_() for x in qkv]
    learned = {name: captures[name].to(qkv[0].dtype).requires_grad_() for name in LEARNED.get(score, ())}
    score_mod, mask_mod = (x and functools.partial(x, captures | learned) for x in (SCORE_MODS.get(score), MASKS[mask]))
    results = attention(*leaves, score_mod=score_mod, mask_mod=mask_mod, return_lse=True, **options)
    return *results, *torch.autograd.grad(results, [*leaves, *learned.values()], grads)


def attend(mode, seed, wrap=lambda function: function):
    torch.manual_seed(seed)
    cp, pick, form = context_of(mode), random.Random(seed).choice, FORMS[seed % len(FORMS)]
    count, text = 3 if form.startswith("pa") else 1, 5 * (form == "replicated")
    q_lens = [pick([1, 7, 16, 23, 30] + [0] * (count > 1)) for _ in range(count)]
    kv_lens = [pick([9, 16, 27]) for _ in range(count)] if "cross" in form else q_lens
    batch, cuts = (1, (q_lens, kv_lens)) if "packed" in form else (3, (None, None))
    queries, keys = (text + (sum if batch == 1 else max)(x) for x in (q_lens, kv_lens))
    score, mask = SCORES[seed % len(SCORES)], pick(list(MASKS))
    captures = draw_captures(None, 3, HEADS, *[max(queries, keys)] * 2)
    options = {"is_causal": pick([False, False, True]), "causal_type": pick(ALIGNMENTS)}
    if "cross" not in form and pick([False, True]):
        options["alibi_slopes"] = normal(HEADS).abs()
    qkv = [normal(batch, queries, HEADS, 8), normal(batch, keys, HEADS_KV, 8), normal(batch, keys, HEADS_KV, 4)]
    grads = [normal(batch, queries, HEADS, 4), normal(batch, queries, HEADS, 1)]
    lengths = {"seqlens_Q": q_lens, "seqlens_KV": kv_lens if "cross" in form else None}
    rest = captures, score, mask
    wanted = differentiate(
        unattn.attention, qkv, grads, *rest, backend="math", **options, **(lengths if count > 1 else {})
    )

    def shard(x, side, padding=0.0, share=1.0):
        is_real = cp.shard(torch.ones_like(x[:, text:], dtype=torch.bool), 1, cuts[side])
        own = cp.shard(x[:, text:], 1, cuts[side]).masked_fill(~is_real, padding)
        return torch.cat([x[:, :text] * share, own], 1).detach()

    out, lse, *shares = differentiate(
        wrap(cp.attention), [shard(x, side, math.nan) for x, side in zip(qkv, (0, 1, 1), strict=True)],
        [shard(x, 0, share=1 / mode.ranks) for x in grads], *rest, **options,
        **({"seqlens": q_lens, "replicated": text} if text else lengths),
    )  # fmt: skip
    totals = [torch.cat([summed(x[:, :text], mode), x[:, text:]], 1) for x in shares[:3]]
    local = shard(wanted[0], 0), shard(wanted[1], 0, -math.inf), *map(shard, wanted[2:5], (0, 1, 1))
    note = form, q_lens, kv_lens, score, mask, options
    assert_same([out, lse, *totals, *(summed(x, mode) for x in shares[3:])], (*local, *wanted[5:]), note)


@in_each_mode
def test_functions_and_the_gradients_of_their_captures(pool, mode):
    first = 7 * list(MODES.values()).index(mode)
    for seed in range(first, first + 7):
        pool.run(mode.ranks, attend, mode, seed)


def attend_compiled(mode, seed):
    attend(mode, seed, lambda function: in_one_graph(function, "aot_eager"))


@pytest.mark.parametrize("mode, seed", [("p2p-3", 1), ("a2a+p2p-4", 3), ("a2a-3", 14)])
def test_compiled(pool, mode, seed):
    pool.run(MODES[mode].ranks, attend_compiled, MODES[mode], seed)


def attend_by_blocks(mode):
    torch.manual_seed(0)
    cp, qkv, table = context_of(mode), normal(3, 2, 24, HEADS, 8), normal(2, HEADS, 5, 4) > 0
    flex = create_block_mask(lambda b, h, q, kv: (q + h) // 7 >= kv // 9, None, HEADS, 24, 24, "cpu", 8)
    for options in ({"block_mask": table, "block_size": (5, 6)}, {"block_mask": flex}):
        wanted = unattn.attention(*qkv, backend="math", **options)
        assert_same([cp.attention(*map(cp.shard, qkv), **options)], [cp.shard(wanted)], options)
    with pytest.raises(ValueError, match=r"block_mask must broadcast .* \(2, 4, 4, 4\)"):
        cp.attention(*map(cp.shard, qkv), block_mask=table, block_size=6)


@pytest.mark.parametrize("mode", ["p2p-3", "a2a+p2p-4"])
def test_a_block_mask_is_that_of_the_whole(pool, mode):
    pool.run(MODES[mode].ranks, attend_by_blocks, MODES[mode])


def count_bytes_sent(options):
    cp, shard, sent = context_of(Case(ranks=4)), normal(1, 32, 1, 8), []
    with pytest.MonkeyPatch.context() as patch:
        start = Link._start
        patch.setattr(Link, "_start", lambda *args: sent.extend(len(x) for _, x in args[2]) or start(*args))
        cp.attention(shard, shard, shard, **options)
    return sum(sent)


def is_near(b, h, q, kv):
    return (q >= kv) & (q - kv <= 3) & (kv % 2 == 0)


def test_a_band_within_a_mask_limits_what_is_sent(pool):
    by_function = pool.run(4, count_bytes_sent, {"mask_mod": is_near})
    assert by_function == pool.run(4, count_bytes_sent, {"window_size": (3, 0)})
    assert 0 < sum(by_function) < sum(pool.run(4, count_bytes_sent, {"is_causal": True})) / 4


def attend_in_16_bits(mode, device, fp8):
    torch.manual_seed(0)
    cp, tokens = context_of(mode), 1024 if device == "cuda" else 32
    *qkv, grad = (
        normal(2, tokens, heads, 64).to(device, torch.bfloat16) for heads in (HEADS, HEADS_KV, HEADS_KV, HEADS)
    )
    captures = {name: x.to(device) for name, x in draw_captures(None, 2, HEADS, tokens, tokens).items()}
    grads, rest = [grad, torch.zeros_like(grad[..., :1]).float()], (captures, "relative", "documents")
    wanted = differentiate(unattn.attention, qkv, grads, *rest, backend="math", fp8=fp8)
    *actual, share = differentiate(cp.attention, [*map(cp.shard, qkv)], [*map(cp.shard, grads)], *rest, fp8=fp8)
    for got, right in zip(
        [*actual, summed(share.cpu().float(), mode)], [*map(cp.shard, wanted[:5]), wanted[5].cpu()], strict=True
    ):
        assert (got - right).norm() < 0.03 * right.norm()


def test_computed_float8(pool):
    pool.run(4, attend_in_16_bits, MODES["a2a+p2p-4"], "cpu", unattn.Fp8("current"))


@pytest.mark.gpu
def test_on_the_fused_kernels(pool):
    pool.run(4, attend_in_16_bits, MODES["a2a+p2p-4"], "cuda", None)
