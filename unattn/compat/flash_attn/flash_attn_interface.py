"""The functions of flash-attn 2.8. The diagonal is at the bottom right, and `S_dmask` is always None."""

from typing import Any, NoReturn

from torch import Tensor

from unattn.compat.flash_common.arguments import read_longest, unpack
from unattn.compat.flash_common.cache import append, detach, read_cache, read_rotary, room_of, skip_left_padding
from unattn.compat.flash_common.call import attend
from unattn.errors import UnsupportedError


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Any = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """For `[batch, seqlen, heads, dim]`. Returns `out`, or `(out, lse, None)` with `lse` `[batch, heads, seqlen]`."""
    results = attend(
        q, k, v, softmax_scale, causal, window_size, softcap, deterministic, return_attn_probs,
        dropout_p=dropout_p, alibi_slopes=alibi_slopes,
    )  # fmt: skip
    return (*results, None) if return_attn_probs else results


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Any = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """As `flash_attn_func`, with `kv` `[batch, seqlen, 2, heads, dim]`."""
    k, v = unpack("kv", kv, 2, 5)
    return flash_attn_func(
        q, k, v, dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    )


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Any = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """As `flash_attn_func`, with `qkv` `[batch, seqlen, 3, heads, dim]`."""
    q, k, v = unpack("qkv", qkv, 3, 5)
    return flash_attn_func(
        q, k, v, dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    )


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int | Tensor,
    max_seqlen_k: int | Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Any = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """For packed `[total, heads, dim]`; `lse` is `[heads, total]`. With `block_table`, `k` and `v` are pages."""
    if cu_seqlens_q is None or cu_seqlens_k is None:
        raise TypeError("cu_seqlens_q and cu_seqlens_k must be integer tensors, got None")
    results = attend(
        q, k, v, softmax_scale, causal, window_size, softcap, deterministic, return_attn_probs,
        dropout_p=dropout_p, alibi_slopes=alibi_slopes, q_offsets=cu_seqlens_q, k_offsets=cu_seqlens_k,
        table=block_table, longest_q=read_longest(max_seqlen_q), longest_k=read_longest(max_seqlen_k),
    )  # fmt: skip
    return (*results, None) if return_attn_probs else results


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int | Tensor,
    max_seqlen_k: int | Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Any = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """As `flash_attn_varlen_func`, with `kv` `[total, 2, heads, dim]`."""
    k, v = unpack("kv", kv, 2, 4)
    return flash_attn_varlen_func(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k,
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs,
    )  # fmt: skip


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int | Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Any = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """As `flash_attn_varlen_func`, with `qkv` `[total, 3, heads, dim]`."""
    (q, k, v), longest = unpack("qkv", qkv, 3, 4), read_longest(max_seqlen)
    return flash_attn_varlen_func(
        q, k, v, cu_seqlens, cu_seqlens, longest, longest,
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs,
    )  # fmt: skip


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Any = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Write `k` and `v` into the cache at `cache_seqlens`, then attend to it. The result has no gradient.

    Returns `out`, or `(out, lse)`. `num_splits` tunes flash-attn's kernels, and has no effect here.
    """
    q, k_cache, v_cache, k, v = detach(q, k_cache, v_cache, k, v)
    cache = read_cache(q, k_cache, v_cache, cache_seqlens, cache_batch_idx, cache_leftpad, block_table, None)
    rotary = read_rotary(rotary_cos, rotary_sin, rotary_interleaved, None, causal, window_size)
    q, cache = append(cache, cache_seqlens, q, k, v, rotary)
    keys, values, lens, table = cache if cache_leftpad is None else skip_left_padding(cache, cache_leftpad)
    return attend(
        q, keys, values, softmax_scale, causal, window_size, softcap, False, return_softmax_lse,
        alibi_slopes=alibi_slopes, k_lens=lens, table=table, longest_k=room_of(keys, table),
    )  # fmt: skip


def _get_block_size_n(device: Any, head_dim: int, is_dropout: bool, is_causal: bool) -> NoReturn:
    """flash-attn's tests, and models that copied from them, import it whether or not they call it."""
    raise UnsupportedError("_get_block_size_n describes the layout of S_dmask, which is always None here")
