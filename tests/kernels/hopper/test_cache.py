"""Serving on the Hopper kernels: work balanced on the device, shared prefixes, small pages and float8 caches."""

import random

import pytest
import torch

import unattn
from tests.harness.case import Case
from tests.harness.checker import assert_close, check
from tests.harness.targets import DEVICE
from tests.kernels.hopper.test_stream_k import forget_launches
from tests.serving.batching import attend_somehow, attend_whole, make_requests
from unattn.kernels.cuda.sm90 import forward_schedule, schedule

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not unattn.is_hopper(), reason="needs a Hopper GPU")]
BASE = Case(dtype=torch.bfloat16, heads=8, heads_kv=2, dim=128, kv_form="paged", causal=True, sinks=True, grad=False)
BASE = BASE.but(lengths_as="bounded", data="peaked")
SKEWED = (9000, 0, 130, 1, 2500, 700, 64, 5000)
SHARING = (1100, 0, 1030, 3000, 1031, 1500)
MANY = tuple(random.Random(0).choices([0, 3, 40, 200, 1900], [2, 5, 5, 3, 1], k=300))
BATCHES = {
    "decoding": BASE.but(q_lens=(1,) * 8, kv_lens=SKEWED),
    "mixed": BASE.but(q_lens=(70, 0, 130, 1, 1, 3, 0, 200), kv_lens=SKEWED, q_form="packed"),
    "gapped": BASE.but(q_lens=(5, 2, 130, 1, 0, 3, 9, 40), kv_lens=SKEWED, q_form="gapped", causal=False),
    "padded": BASE.but(q_lens=(4, 0, 2, 1, 4, 3, 0, 4), kv_lens=SKEWED, q_form="padded", kv_form="padded"),
    "window": BASE.but(q_lens=(70, 0, 9, 1, 1, 3, 0, 200), kv_lens=SKEWED, q_form="packed", window=(2100, 0)),
    "padded window": BASE.but(q_lens=(2,) * 8, kv_lens=SKEWED, kv_form="padded", window=(2100, 0)),
    "many": BASE.but(q_lens=(1,) * 300, kv_lens=MANY, heads=2, heads_kv=1),
    "prefix": BASE.but(q_lens=(2,) * 6, kv_lens=SHARING, shared_prefix=1029),
    "prefix of a prefill": BASE.but(q_lens=(1, 0, 90, 3, 20, 1), kv_lens=SHARING, q_form="packed", shared_prefix=1029),
    "prefix, padded": BASE.but(q_lens=(1, 0, 2, 3, 0, 1), kv_lens=SHARING, q_form="padded", shared_prefix=1024),
}
KERNELS = {
    "plain": {},
    "one head each": {"heads": 3, "heads_kv": 3, "dim": 64, "dtype": torch.float16},
    "dim 256": {"dim": 256},
    "pages of 1": {"page_size": 1},
    "pages of 5": {"page_size": 5, "dim": 72},
    "float8 cache": {"fp8": "kv"},
    "float8 cache, by head": {"fp8": "kv", "descale": "heads", "page_size": 1, "dim": 80, "dtype": torch.float16},
    "float8 cache, dim 192": {"fp8": "kv", "dim": 192, "dim_v": 128},
    "float8": {"fp8": "qkv", "descale": "heads", "page_size": 3, "data": "normal"},
    "softcap and ALiBi": {"softcap": 20.0, "alibi": "bh", "max_logit": True},
    "invariant": {"batch_invariant": True},
    "invariant float8 cache": {"batch_invariant": True, "fp8": "kv", "descale": "heads", "dim": 64},
    "latent": {"dim": 576, "dim_v": 512, "latent": True, "heads": 5, "heads_kv": 1},
}


@pytest.fixture
def balanced(monkeypatch):
    """Balances every call that can be, and lists them."""
    seen = []
    monkeypatch.setattr(forward_schedule, "_needs_balancing", lambda problem, *_: seen.append(problem) or True)
    monkeypatch.setattr(forward_schedule, "plan_decoding", lambda *_: None)
    forget_launches()
    yield seen
    forget_launches()


@pytest.mark.parametrize("batch", BATCHES)
@pytest.mark.parametrize("kernel", KERNELS)
def test_balanced(kernel, batch, balanced):
    check(BATCHES[batch].but(**KERNELS[kernel]), "hopper", DEVICE)
    assert balanced


def paged_cache(sequences, keys, shared=0):
    key, value = torch.randn(2, sequences * keys // 16, 16, 2, 128, dtype=torch.bfloat16, device=DEVICE)
    table = torch.randperm(len(key), dtype=torch.int32, device=DEVICE).view(sequences, -1)
    table[:, : shared // 16] = table[0, : shared // 16].clone()
    return key, value, table


@pytest.mark.parametrize("most_queries", [4, 16])
def test_one_graph_serves_any_mix_of_lengths(most_queries):
    key, value, table = paged_cache(12, 8192)
    query = torch.randn(1, 200, 8, 128, dtype=torch.bfloat16, device=DEVICE)
    offsets, lens = (torch.zeros(size, dtype=torch.int32, device=DEVICE) for size in (13, 12))
    options = {"page_table": table, "cumulative_seqlen_Q": offsets, "seqlens_KV": lens, "causal_type": "bottom_right"}
    options |= {"max_seqlen_Q": most_queries, "max_seqlen_KV": 8192}
    unattn.attention(query, key, value, True, backend="hopper", **options)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = unattn.attention(query, key, value, True, backend="hopper", **options)
    draw = random.Random(0)
    for _ in range(8):
        offsets[1:] = torch.tensor([draw.choice([0, 1, 1, most_queries]) for _ in lens]).cumsum(0)
        lens.copy_(torch.tensor([draw.choice([16, 300, draw.randint(16, 8192)]) for _ in lens]))
        graph.replay()
        assert_close(out, unattn.attention(query, key, value, True, backend="math", **options))


def attend_with_wrong_offsets_and_lengths(shared_prefix):
    key, value, table = paged_cache(40, 2048, shared=512)
    query = torch.randn(1, 90, 8, 128, dtype=torch.bfloat16, device=DEVICE)
    guarded = torch.ones(3, 90, 8, 128, dtype=torch.bfloat16, device=DEVICE)
    for _ in range(10):
        offsets = torch.randint(-20, 120, (41,), dtype=torch.int32, device=DEVICE)
        lens = torch.randint(-500, 5000, (40,), dtype=torch.int32, device=DEVICE)
        unattn.attention(
            query, key, value, page_table=table, cumulative_seqlen_Q=offsets, seqlens_KV=lens, max_seqlen_Q=1,
            max_seqlen_KV=100, shared_prefix=shared_prefix, out=guarded[1:2], backend="hopper",
        )  # fmt: skip
    assert (guarded[::2] == 1).all()


def test_wrong_offsets_and_lengths_stay_in_bounds_when_balanced(balanced):
    attend_with_wrong_offsets_and_lengths(shared_prefix=512)
    assert balanced


def test_the_prefix_is_read_through_one_row_of_the_table():
    key, value, table = paged_cache(8, 2048, shared=1024)
    query = torch.randn(8, 1, 8, 128, dtype=torch.bfloat16, device=DEVICE)
    options = {"page_table": table, "seqlens_KV": torch.full((8,), 2000, dtype=torch.int32, device=DEVICE)}
    expected = unattn.attention(query, key, value, backend="math", **options)
    table[:-1, : 1024 // 16] = 0
    options["max_seqlen_KV"] = 2048  # so that the table is not read back and found wrong
    assert_close(unattn.attention(query, key, value, shared_prefix=1024, backend="hopper", **options), expected)


@pytest.mark.parametrize(
    "dim, cache_dtype", [(128, None), (64, None), (256, None), (512, None), (128, torch.float8_e4m3fn)]
)
@pytest.mark.parametrize("window", [None, (5000, 0)])
def test_bits_do_not_depend_on_who_folds_the_splits(dim, cache_dtype, window):
    lengths = [3 * schedule.INVARIANT_SPLIT_KEYS + 50, schedule.INVARIANT_SPLIT_KEYS + 1, 300]
    requests = make_requests(lengths, 8, 2, dim, torch.bfloat16, DEVICE, cache_dtype)
    options = {"is_causal": True, "window_size": window, "sinks": torch.rand(8, device=DEVICE), "backend": "hopper"}
    options["descale"] = cache_dtype and (None, 0.5, 1.3)
    wholes = [attend_whole(request, options) for request in requests]
    plain = unattn.attention(*(x[None] for x in requests[0]), **options)
    torch.testing.assert_close(wholes[0][0], plain[0], atol=0.03, rtol=0.02)
    for seed in range(40):
        for number, chunk, *results in attend_somehow(requests, seed, options):
            assert all(torch.equal(x, whole[chunk]) for x, whole in zip(results, wholes[number], strict=True)), seed


def test_bits_do_not_depend_on_a_shared_prefix():
    key, value, table = paged_cache(8, 9216, shared=8448)
    query = 3 * torch.randn(8, 2, 8, 128, dtype=torch.bfloat16, device=DEVICE)
    lens = torch.tensor([8448, 9000, 0, 9216, 8449, 8600, 8500, 9100], dtype=torch.int32, device=DEVICE)
    options = {"page_table": table, "seqlens_KV": lens, "causal_type": "bottom_right", "batch_invariant": True}
    apart, together = (
        unattn.attention(query, key, value, True, shared_prefix=prefix, return_lse=True, backend="hopper", **options)
        for prefix in (None, 8448)
    )
    assert apart[0].any() and all(map(torch.equal, apart, together))
