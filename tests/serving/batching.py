"""Seeded ways to batch, page and chunk the same tokens. Each gives the results of some queries, by position."""

import itertools
import math
import random
from typing import NamedTuple

import torch

import unattn


class Request(NamedTuple):
    """The tokens of one sequence, each [tokens, heads, dim]."""

    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor


def make_requests(lengths, heads, heads_kv, dim, dtype, device, cache_dtype=None):
    """Some rows have peaked scores and some have huge ones, which a kernel treats apart from their neighbours."""
    generator, requests = torch.Generator().manual_seed(0), []
    for length in lengths:
        query, key, value = (torch.randn(length, x, dim, generator=generator) for x in (heads, heads_kv, heads_kv))
        query *= torch.tensor([1, 1, 1, 1, 4, 12, 600.0])[torch.randint(7, (length, heads, 1), generator=generator)]
        cache = (x.to(cache_dtype or dtype).to(device) for x in (key, value))
        requests.append(Request(query.to(device, dtype), *cache))
    return requests


def attend_whole(request, options):
    """As training does."""
    is_trainable = request.key.itemsize > 1
    tensors = [x[None].detach().requires_grad_(is_trainable) for x in request]
    out, lse = unattn.attention(*tensors, return_lse=True, batch_invariant=True, **options)
    return out[0].detach(), lse[0].detach()


def attend_somehow(requests, seed, options):
    """Yields a request's number, the positions of some of its queries, and their `out` and `lse`."""
    generator = random.Random(seed)
    chunks = [_draw_chunk(generator, requests) for _ in range(generator.randint(1, 5))]
    queries = [requests[number].query[chunk] for number, chunk in chunks]
    caches = [[requests[number][side][: chunk.stop] for number, chunk in chunks] for side in (1, 2)]
    q_form, kv_form = generator.choice(["packed", "padded"]), generator.choice(["packed", "padded", "paged", "paged"])
    query, q_lengths = _lay_out(queries, q_form, "Q", seed)
    (key, kv_lengths), (value, _) = (_lay_out(cache, kv_form, "KV", seed) for cache in caches)
    out, lse = unattn.attention(
        query, key, value, causal_type="bottom_right", return_lse=True, batch_invariant=True,
        **q_lengths, **kv_lengths, **options,
    )  # fmt: skip
    starts = itertools.accumulate(map(len, queries), initial=0)
    for index, ((number, chunk), start) in enumerate(zip(chunks, starts, strict=False)):
        size = chunk.stop - chunk.start
        own = (0, slice(start, start + size)) if q_form == "packed" else (index, slice(size))
        yield number, chunk, out[own], lse[own]


def _draw_chunk(generator, requests):
    number = generator.randrange(len(requests))
    end = generator.randint(1, len(requests[number].query))
    return number, slice(end - min(end, generator.choice([1, 1, 2, 7, generator.randint(1, end), end])), end)


def _lay_out(parts, form, suffix, seed):
    """The tensor of one side, and the arguments that describe it."""
    generator, lens, like = random.Random(seed), [len(part) for part in parts], parts[0]
    longest = max(lens) + generator.choice([0, 3, 200])
    arguments = {f"max_seqlen_{suffix}": longest} if generator.random() < 0.5 else {}

    def on_device(values):
        return torch.tensor(values, dtype=torch.int32, device=like.device)

    if form == "packed":
        return torch.cat(parts)[None], arguments | {
            f"cumulative_seqlen_{suffix}": on_device([0, *itertools.accumulate(lens)])
        }
    arguments[f"seqlens_{suffix}"] = on_device(lens)
    page_size = generator.choice([1, 5, 16, 64, 256]) if form == "paged" else longest
    width = math.ceil(longest / page_size)
    rows = torch.full((len(parts), width * page_size, *like.shape[1:]), math.nan, device=like.device)
    for row, part in zip(rows, parts, strict=True):
        row[: len(part)] = part
    if form == "padded":
        return rows.to(like.dtype), arguments
    order = on_device(generator.sample(range(len(parts) * width), len(parts) * width))
    pages = rows.view(-1, page_size, *like.shape[1:])[order.argsort()]
    return pages.to(like.dtype), arguments | {"page_table": order.view(-1, width)}
