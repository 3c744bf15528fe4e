"""Stands in for FlashAttention-3's `flash_attn_interface`. The diagonal is at the bottom right.

`num_splits`, `pack_gqa`, `sm_margin` and `scheduler_metadata` tune its kernels, and have no effect here.
"""

from typing import Any

import torch
from torch import Tensor

from unattn.compat.flash_common.arguments import read_descales, read_longest, unpack
from unattn.compat.flash_common.cache import append, detach, read_cache, read_rotary, room_of, skip_left_padding
from unattn.compat.flash_common.call import attend
from unattn.frontend.merge import merge_attentions
from unattn.frontend.tensors import check_tensor

__all__ = [
    "flash_attn_combine",
    "flash_attn_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "get_scheduler_metadata",
]


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Any = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """For `[batch, seqlen, heads, dim]`. Returns `out`, or `(out, lse)` with `lse` `[batch, heads, seqlen]`."""
    return attend(
        q, k, v, softmax_scale, causal, window_size, softcap, deterministic, return_attn_probs, qv, attention_chunk,
        descale=read_descales(q_descale, k_descale, v_descale),
    )  # fmt: skip


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Any = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    deterministic: bool = False,
    num_heads_q: int | None = None,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """As `flash_attn_func`. `qkv` is `[batch, seqlen, 3, heads, dim]`, or has all the heads on one axis."""
    check_tensor("qkv", qkv)
    if qkv.ndim != 4:
        q, k, v = unpack("qkv", qkv, 3, 5)
    elif num_heads_q is None or not 0 < num_heads_q < qkv.shape[2] or (qkv.shape[2] - num_heads_q) % 2:
        raise ValueError(
            f"num_heads_q must leave as many of qkv's {qkv.shape[2]} heads for the keys as for the values, "
            f"got {num_heads_q}"
        )
    else:
        heads_kv = (qkv.shape[2] - num_heads_q) // 2
        q, k, v = qkv.split_with_sizes((num_heads_q, heads_kv, heads_kv), 2)
    return attend(
        q, k, v, softmax_scale, causal, window_size, softcap, deterministic, return_attn_probs, None, attention_chunk,
        descale=read_descales(q_descale, k_descale, v_descale),
    )  # fmt: skip


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: int | Tensor | None,
    max_seqlen_k: int | Tensor | None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Any = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """For packed `[total, heads, dim]`; `lse` is `[heads, total]`. A side without `cu_seqlens_*` has a batch axis."""
    if cu_seqlens_k is None and seqused_k is None:  # or `attention` would give the keys the queries' lengths
        check_tensor("k", k)
        seqused_k = torch.full(k.shape[:1], k.shape[1], dtype=torch.int32, device=k.device)
        max_seqlen_k = k.shape[1]
    elif cu_seqlens_k is not None and cu_seqlens_q is None:
        k, v = k[None], v[None]
    return attend(
        q, k, v, softmax_scale, causal, window_size, softcap, deterministic, return_attn_probs, qv, attention_chunk,
        descale=read_descales(q_descale, k_descale, v_descale), q_offsets=cu_seqlens_q, k_offsets=cu_seqlens_k,
        q_lens=seqused_q, k_lens=seqused_k, longest_q=read_longest(max_seqlen_q), longest_k=read_longest(max_seqlen_k),
    )  # fmt: skip


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | Tensor | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Any = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Any = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Write `k` and `v` into the cache at `cache_seqlens`, then attend to it. The result has no gradient.

    Returns `out`, or `(out, lse, None, None)`, where FlashAttention-3 has the partial results of its splits.
    """
    q, k_cache, v_cache, k, v, qv = detach(q, k_cache, v_cache, k, v, qv)
    cache = read_cache(q, k_cache, v_cache, cache_seqlens, cache_batch_idx, cache_leftpad, page_table, cu_seqlens_q)
    rotary = read_rotary(
        rotary_cos, rotary_sin, rotary_interleaved, rotary_seqlens, causal, window_size, attention_chunk
    )
    q, cache = append(cache, cache_seqlens, q, k, v, rotary, cu_seqlens_q, cu_seqlens_k_new, (k_descale, v_descale))
    keys, values, lens, table = cache if cache_leftpad is None else skip_left_padding(cache, cache_leftpad)
    results = attend(
        q, keys, values, softmax_scale, causal, window_size, softcap, False, return_softmax_lse, qv, attention_chunk,
        descale=read_descales(q_descale, k_descale, v_descale), q_offsets=cu_seqlens_q, k_lens=lens, table=table,
        longest_q=read_longest(max_seqlen_q), longest_k=room_of(keys, table),
    )  # fmt: skip
    return (*results, None, None) if return_softmax_lse else results


def flash_attn_combine(
    out_partial: Tensor, lse_partial: Tensor, out: Tensor | None = None, out_dtype: torch.dtype | None = None
) -> tuple[Tensor, Tensor]:
    """Merge `[splits, batch, seqlen, heads, dim]` by its LSEs, `[splits, batch, seqlen, heads]`, into `(out, lse)`."""
    check_tensor("out_partial", out_partial)
    check_tensor("lse_partial", lse_partial)
    if out_partial.ndim != 5 or lse_partial.shape != out_partial.shape[:-1]:
        raise ValueError(
            "out_partial must be [splits, batch, seqlen, heads, dim], and lse_partial the same without dim, "
            f"got shapes {tuple(out_partial.shape)} and {tuple(lse_partial.shape)}"
        )
    if out is not None and out.shape != out_partial.shape[1:]:
        raise ValueError(f"out must have shape {tuple(out_partial.shape[1:])}, got {tuple(out.shape)}")
    lses = lse_partial[..., None]
    # A split with no keys is left unwritten.
    merged, lse = merge_attentions(out_partial.masked_fill(lses.isneginf(), 0).unbind(), lses.unbind())
    return merged.to(out_dtype or merged.dtype) if out is None else out.copy_(merged), lse.squeeze(-1)


def get_scheduler_metadata(
    batch_size: int,
    max_seqlen_q: int,
    max_seqlen_k: int,
    num_heads_q: int,
    num_heads_kv: int,
    headdim: int,
    cache_seqlens: Tensor,
    qkv_dtype: torch.dtype = torch.bfloat16,
    headdim_v: int | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_size: int | None = None,
    max_seqlen_k_new: int = 0,
    causal: bool = False,
    window_size: Any = (-1, -1),
    attention_chunk: int = 0,
    has_softcap: bool = False,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
) -> Tensor:
    """An empty schedule, since our kernels make their own. It is a tensor because callers copy it into buffers."""
    check_tensor("cache_seqlens", cache_seqlens)
    return cache_seqlens.new_empty(0, dtype=torch.int32)
