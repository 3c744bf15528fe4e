"""What masks cost beyond `unattn bench -w masks`: tensor masks, the first call, and memory at a million tokens."""

import argparse
import functools
import os
import tempfile
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import unattn
from unattn.timing import time_calls

_HEADS, _HEADS_KV, _DIM = 32, 8, 128
_MILLION = 2**20
_GPU = torch.device("cuda", 0)


@torch.no_grad()
def main() -> None:
    argparse.ArgumentParser("python -m benchmarks.masks", description=__doc__).parse_args()
    print("A bool attn_mask, and the nearest call with no mask, in us")
    for case in (_draft_tree, _left_padding, _documents):
        with _GPU:
            calls = case()
        masked, fair = time_calls(dict(enumerate(calls)), _GPU).values()
        print(f"{case.__doc__:64}{masked:8.1f}{fair:8.1f}", flush=True)
    _memory()
    _first_call()


def _draft_tree() -> tuple[Callable[[], Any], ...]:
    """32 x 16 draft tokens over 4096 paged keys; causal"""
    query, _, _ = _qkv(32, 16, 1)
    _, key, value = _qkv(32 * 256, 1, 16)
    pages = {"page_table": torch.randperm(len(key)).int().view(32, -1), "seqlens_KV": torch.full((32,), 4096).int()}
    mask = torch.ones(32, 1, 16, 4096, dtype=torch.bool)
    mask[..., -16:] = (torch.rand(32, 1, 16, 16) < 0.3).tril() | torch.eye(16, dtype=torch.bool)
    attend = functools.partial(unattn.attention, query, key, value, max_seqlen_KV=4096, **pages)
    return functools.partial(attend, attn_mask=mask), functools.partial(attend, True, "bottom_right")


def _left_padding() -> tuple[Callable[[], Any], ...]:
    """32 decodes over the last 512 of 4096 keys; right-padded"""
    attend = functools.partial(unattn.attention, *_qkv(32, 1, 4096))
    mask, lens = (torch.arange(4096) >= 4096 - 512).repeat(32, 1, 1, 1), torch.full((32,), 512).int()
    return functools.partial(attend, attn_mask=mask), functools.partial(attend, seqlens_KV=lens, max_seqlen_KV=512)


def _documents() -> tuple[Callable[[], Any], ...]:
    """8 causal documents in 8192 tokens; packed"""
    attend, ids = functools.partial(unattn.attention, *_qkv(1, 8192, 8192)), torch.arange(8192) // 1024
    mask = (ids[:, None] == ids).tril()
    return functools.partial(attend, attn_mask=mask), functools.partial(attend, True, seqlens_Q=[1024] * 8)


def _first_call() -> None:
    qkv, stride = _qkv(1, 4096, 4096), 2 + time.time_ns() % 1000  # so that the driver has not seen it either
    with tempfile.TemporaryDirectory() as os.environ["UNATTN_CACHE_DIR"]:
        start = time.perf_counter()
        unattn.attention(*qkv, mask_mod=lambda b, h, q, kv: (q >= kv) & ((q - kv < 256) | (kv % stride == 0)))
        torch.cuda.synchronize()
        print(f"A new function's first call: {time.perf_counter() - start:.1f} s")


def _memory() -> None:
    qkv, ids = _qkv(1, _MILLION, _MILLION), torch.arange(_MILLION, device=_GPU) // 10000
    masks = {
        "streaming": lambda b, h, q, kv: (q >= kv) & ((q - kv < 1024) | (kv < 64)),
        "documents": lambda b, h, q, kv: (q >= kv) & (ids[q] == ids[kv]),
    }
    for name, mask in masks.items():
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        unattn.attention(*qkv, mask_mod=mask)
        extra = torch.cuda.max_memory_allocated() - before - qkv[0].nbytes
        print(f"{name} over {_MILLION} tokens: {extra / 2**20:.0f} MiB beyond the inputs and the output")


def _qkv(batch: int, queries: int, keys: int) -> list[Tensor]:
    sizes = ((queries, _HEADS), (keys, _HEADS_KV), (keys, _HEADS_KV))
    return [torch.randn(batch, *size, _DIM, dtype=torch.bfloat16, device=_GPU) for size in sizes]


if __name__ == "__main__":
    main()
