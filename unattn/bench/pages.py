"""A serving workload's keys and values, in shuffled pages."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from unattn.rounding import ceil_div


class Pages(NamedTuple):
    key: Tensor  # [pages, page_size, heads_kv, dim]
    value: Tensor
    table: Tensor
    lens: Tensor
    descale: Tensor | None  # [sequences, heads_kv], for a float8 cache


@torch.no_grad()
def make_pages(key: Tensor, value: Tensor, lens: Sequence[int], page_size: int, prefix: int, is_fp8: bool) -> Pages:
    """From packed [tokens, heads_kv, dim], which it changes to what the pages hold: one prefix, and rounded."""
    device, shared = key.device, prefix // page_size
    own = [ceil_div(length, page_size) - shared for length in lens]
    order = torch.randperm(shared + sum(own), generator=torch.Generator().manual_seed(0)).int()
    first, *rest = order.split([shared, *own])
    table = torch.nn.utils.rnn.pad_sequence([torch.cat([first, each]) for each in rest], batch_first=True).to(device)
    caches = []
    for packed in (key, value):
        if is_fp8:
            packed.copy_(packed.to(torch.float8_e4m3fn))
        cache, sequences = packed.new_zeros((len(order), page_size, *packed.shape[1:])), packed.split(list(lens))
        for row, tokens in zip(table, sequences, strict=True):
            tokens[:prefix] = sequences[0][:prefix].clone()
            position = torch.arange(len(tokens), device=device)
            cache[row[position // page_size], position % page_size] = tokens
        caches.append(cache.to(torch.float8_e4m3fn) if is_fp8 else cache)
    descale = torch.ones(len(lens), key.shape[1], device=device) if is_fp8 else None
    return Pages(caches[0], caches[1], table, torch.tensor(lens, dtype=torch.int32, device=device), descale)
