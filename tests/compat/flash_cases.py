"""Seeded calls of `flash_attn_with_kvcache`, and its documented meaning as a loop over sequences."""

import itertools
import random

import torch

from tests.harness import oracle
from tests.harness.targets import DEVICE, DTYPE

HEADS, HEADS_KV, DIM = 4, 2, 64
SEQUENCES, ROWS, ROOM, PAGE = 3, 5, 96, 16


def normal(*shape):
    return torch.randn(shape, device=DEVICE).to(DTYPE)


def integers(values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def offsets_of(lens):
    return integers([0, *itertools.accumulate(lens)])


def draw_band(rng):
    return {"causal": rng.random() < 0.5, "window_size": rng.choice([(-1, -1), (-1, -1), (9, 0), (20, 3)])}


def draw_cache_call(seed, features):
    """FlashAttention-3's keywords, with every one of `features`."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    queries = rng.choice([1, 5])
    new = rng.choice([queries, queries, 3])
    lens = [rng.randint(6, ROOM - 8) for _ in range(SEQUENCES)]
    rows = ROWS if "batch_idx" in features else SEQUENCES
    shape = (rows * ROOM // PAGE, PAGE) if "paged" in features else (rows, ROOM)
    q_shape, new_shape = (SEQUENCES, queries), (SEQUENCES, new)
    call = {"cache_seqlens": integers(lens), **draw_band(rng)}
    if "packed" in features:
        q_lens = [queries, 0, 2]
        q_shape, new_shape = (sum(q_lens),), (sum(q_lens),)
        call |= {"cu_seqlens_q": offsets_of(q_lens), "max_seqlen_q": max(q_lens)}
        if "append" in features:
            call["cu_seqlens_k_new"] = call["cu_seqlens_q"] if new == queries else offsets_of([1, queries, 1])
    call |= {"q": normal(*q_shape, HEADS, DIM), "k_cache": normal(*shape, HEADS_KV, DIM)}
    call["v_cache"] = normal(*shape, HEADS_KV, DIM)
    if "paged" in features:
        call["page_table"] = integers(rng.sample(range(shape[0]), shape[0])).view(rows, -1)
    if "batch_idx" in features:
        call["cache_batch_idx"] = integers(rng.sample(range(rows), SEQUENCES))
    if "leftpad" in features:
        call["cache_leftpad"] = integers([rng.randrange(length - 4) for length in lens])
    if "append" in features:
        call |= {"k": normal(*new_shape, HEADS_KV, DIM), "v": normal(*new_shape, HEADS_KV, DIM)}
    if "rotary" in features:
        angles = 6 * torch.rand(ROOM, rng.choice([16, 32]), device=DEVICE)
        call |= {"rotary_cos": angles.cos().to(DTYPE), "rotary_sin": angles.sin().to(DTYPE)}
        call["rotary_interleaved"] = rng.random() < 0.5
    if "rotary_seqlens" in features:
        call["rotary_seqlens"] = call["cache_seqlens"] // 2
    if "chunk" in features:
        call["attention_chunk"] = 11
    if "softcap" in features:
        call["softcap"] = 1.5
    if "qv" in features:
        call["qv"] = normal(*q_shape, HEADS, DIM)
    return call


def with_own_caches(call):
    return call | {name: call[name].clone() for name in ("k_cache", "v_cache")}


def attend_to_cache(call):
    """`(out, lse)` in float64. It writes the new tokens into the call's caches."""
    keys, values, table, chunk = call["k_cache"], call["v_cache"], call.get("page_table"), call.get("attention_chunk")
    advances = call["causal"] or call["window_size"] != (-1, -1) or bool(chunk)
    outs, lses = [], []
    for index, length in enumerate(call["cache_seqlens"].tolist()):
        row, first, start = (
            int(call[name][index]) if name in call else default
            for name, default in (("cache_batch_idx", index), ("cache_leftpad", 0), ("rotary_seqlens", length))
        )
        token = torch.arange(ROOM, device=DEVICE)
        page, slot = (token * 0 + row, token) if table is None else (table[row, token // PAGE], token % PAGE)
        q = _rotated(_own(call, "q", "cu_seqlens_q", index), call, start, advances)
        if "k" in call:
            k, v = (_own(call, name, "cu_seqlens_k_new", index) for name in "kv")
            place = page[length : length + len(k)], slot[length : length + len(k)]
            keys[place], values[place], length = _rotated(k, call, start, True), v, length + len(k)
        q, k, v = q.double(), keys[page, slot][first:length].double(), values[page, slot][first:length].double()
        if "qv" in call:
            q, k = torch.cat([q, _own(call, "qv", "cu_seqlens_q", index)], 2), torch.cat([k, v], 2)
        place = torch.arange(len(k) - len(q), len(k), device=DEVICE)[:, None]
        out, lse, *_ = oracle.attend(
            q, k, v, bottom_right=True, causal=call["causal"], window=call["window_size"], softcap=call.get("softcap"),
            slopes=call.get("alibi_slopes"), mask=place // chunk == token[: len(k)] // chunk if chunk else None,
        )  # fmt: skip
        outs.append(out)
        lses.append(lse[..., 0].T)
    return (torch.cat(outs), torch.cat(lses, 1)) if "cu_seqlens_q" in call else (torch.stack(outs), torch.stack(lses))


def _own(call, name, offsets, index):
    return call[name][slice(*call[offsets][index : index + 2].tolist()) if offsets in call else index]


def _rotated(x, call, start, advances):
    if "rotary_cos" not in call:
        return x
    position = start + torch.arange(len(x), device=DEVICE) * advances
    turn = torch.complex(call["rotary_cos"].double(), call["rotary_sin"].double())[position, None]
    pairs, result = turn.shape[-1], x.to(torch.float64, copy=True)
    real, imaginary = (
        (result[..., 0 : 2 * pairs : 2], result[..., 1 : 2 * pairs : 2])
        if call["rotary_interleaved"]
        else (result[..., :pairs], result[..., pairs : 2 * pairs])
    )
    turned = torch.complex(real, imaginary) * turn
    real[:], imaginary[:] = turned.real, turned.imag
    return result.to(x.dtype)
