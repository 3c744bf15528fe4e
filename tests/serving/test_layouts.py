"""Caches in vLLM's and SGLang's layouts are written and read where they lie."""

import itertools
import math

import pytest
import torch

import unattn
from tests.harness.case import Case
from tests.harness.checker import assert_close
from tests.harness.targets import DEVICE, DTYPE, ON_GPU

HEADS, HEADS_KV, DIM = 4, 2, 128
SLOTS = 2**18 if ON_GPU else 2**14  # so that a copy of the keys would dwarf a kernel's workspace
Q_LENS, KV_LENS = (1, 20, 0, 3), (300, 45, 0, 3)
# A page size; the axes in memory, of [k]ey or value, [p]age, [t]oken, [h]ead and [d]im.
LAYOUTS = {
    "vLLM, keys beside values": (16, "pthkd"),
    "vLLM, keys beside values, heads first": (16, "phtkd"),
    "keys beside values, heads outermost": (16, "hptkd"),
    "vLLM, a page of keys then one of values": (256, "pkthd"),
    "SGLang, pages of 1": (1, "kpthd"),
    "SGLang, pages of 64": (64, "kpthd"),
}


def largest_allocation(function):
    """In bytes. On a GPU it is the peak of all of them."""
    if ON_GPU:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        function()
        return torch.cuda.max_memory_allocated() - before
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        function()
    return max(event.self_cpu_memory_usage for event in profile.function_events)


def formula(query, key, value):
    """For one sequence, causal from the bottom right."""
    key, value = (x.double().repeat_interleave(HEADS // HEADS_KV, 1) for x in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query.double(), key) / math.sqrt(DIM)
    is_hidden = torch.ones_like(scores, dtype=torch.bool).triu(len(key) - len(query) + 1)
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(is_hidden, -math.inf).softmax(-1), value)


def offsets_of(lens):
    return torch.tensor([*itertools.accumulate(lens, initial=0)], dtype=torch.int32, device=DEVICE)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [DTYPE, torch.float8_e4m3fn], ids=str)
def test_a_cache_is_used_in_place(target, layout, dtype):
    page_size, axes = LAYOUTS[layout]
    case = Case(Q_LENS, KV_LENS, "packed", "paged", heads=HEADS, heads_kv=HEADS_KV, dim=DIM, dtype=DTYPE, causal=True)
    target.require(case.but(page_size=page_size, fp8=None if dtype == DTYPE else "kv", grad=False, lse=False))
    sizes = dict(k=2, p=SLOTS // page_size, t=page_size, h=HEADS_KV, d=DIM)
    memory = torch.zeros([sizes[axis] for axis in axes], dtype=dtype, device=DEVICE)
    caches = memory.permute([axes.index(axis) for axis in "kpthd"]).unbind()
    width = math.ceil(max(KV_LENS) / page_size)
    table = torch.randperm(sizes["p"], dtype=torch.int32)[: len(KV_LENS) * width].view(-1, width).to(DEVICE)
    query = torch.randn(sum(Q_LENS), HEADS, DIM, dtype=DTYPE, device=DEVICE)
    key, value = torch.randn(2, sum(KV_LENS), HEADS_KV, DIM, device=DEVICE).to(dtype).to(DTYPE)
    out, q_offsets, kv_offsets = torch.empty_like(query), offsets_of(Q_LENS), offsets_of(KV_LENS)
    lens = kv_offsets.diff()

    def step():
        unattn.append_kv(*caches, key, value, torch.zeros_like(lens), page_table=table, cumulative_seqlen_Q=kv_offsets)
        unattn.attention(
            query, *caches, True, "bottom_right", seqlens_KV=lens, cumulative_seqlen_Q=q_offsets, page_table=table,
            layout="thd", out=out, backend=target.name,
        )  # fmt: skip

    expected = torch.cat([*map(formula, query.split(Q_LENS), key.split(KV_LENS), value.split(KV_LENS))])
    with target.alone():
        step()
        assert_close(out, expected)
        out.zero_()
        assert largest_allocation(step) < caches[0].nbytes
        assert_close(out, expected)
