"""The attention function that each layer of a transformers model calls."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from unattn.errors import UnsupportedError
from unattn.frontend.attention import attention
from unattn.integrations.layers import attend_with_options
from unattn.integrations.transformers.continuous import is_continuous, read_batch
from unattn.integrations.transformers.functions import within_labels
from unattn.integrations.transformers.guard import is_eager_only
from unattn.integrations.transformers.lazy import LazyMask
from unattn.integrations.transformers.masks import band_options
from unattn.integrations.transformers.patterns import Pattern
from unattn.integrations.transformers.selection import SelectionMask, as_mask, is_worth_gathering
from unattn.problem import lse_dtype

# Models also pass on whatever keywords their callers add, so unknown ones cannot be refused.
_REFUSED = {
    "output_attentions": "it never forms the attention weights",
    "head_mask": "it never forms the attention weights",
    "block_indices": "it has no sparse selection of blocks",
    "sinks": "it takes one sink for each head, not for each token",
}


def attention_forward(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | LazyMask | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    indices: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """Takes [B, H, S, D] and returns [B, S, H, Dv]."""
    check_keywords(module, kwargs)
    batch, _, q_length, _ = query.shape
    shape = (batch, 1, q_length, key.shape[2])

    has_offsets = kwargs.get("cu_seq_lens_q") is not None or kwargs.get("cu_seq_lens_k") is not None
    is_joined = False
    if is_continuous(kwargs):
        for name, given in (("attention_mask", attention_mask), ("position_bias", position_bias), ("indices", indices)):
            if given is not None:
                raise _refusal(module, name, "continuous batching has no positions to index it by")
        (key, value, options), has_offsets = read_batch(module, key, value, kwargs), False
    elif isinstance(attention_mask, SelectionMask):
        options = {} if attention_mask.selection is indices else {"attn_mask": attention_mask.visible()}
    elif isinstance(attention_mask, LazyMask):
        options = attention_mask.options
        is_joined = "cumulative_seqlen_Q" in options
        is_combined = has_offsets or position_bias is not None or indices is not None
        # Another shape may still broadcast. A mask that is indexed by document combines with nothing.
        if attention_mask.shape != shape or (is_joined and is_combined and "attn_mask" in options):
            options, is_joined = {"attn_mask": attention_mask.visible()}, False
    elif attention_mask is None:
        options = _read_layer(module, shape, kwargs.get("is_causal"), kwargs.get("sliding_window"))
    else:
        options = {"attn_mask": attention_mask}
    if has_offsets:
        is_joined = "attn_mask" not in options and "mask_mod" not in options and "seqlens_KV" not in options
        options = options | _read_offsets(kwargs, shape)

    if is_joined and position_bias is None and indices is None:
        query, key, value = (x.transpose(1, 2).flatten(0, 1)[None].transpose(1, 2) for x in (query, key, value))
    elif "cumulative_seqlen_Q" in options and not is_continuous(kwargs):
        options = _unpack(options, shape)
    if indices is not None:
        options = _select_keys(module, query, key, indices, options)
    if position_bias is not None:
        options = options | {"attn_mask": _combine(position_bias, options.get("attn_mask"))}

    out = attend_with_options(
        attention,
        query,
        key,
        value,
        scale=scaling,
        layout="bhsd",
        softcap=softcap,
        sinks=None if s_aux is None else s_aux.to(lse_dtype(query.dtype)),  # so that a repeated call skips the checks
        dropout_p=dropout,
        deterministic=kwargs.get("deterministic") or None,
        **options,
    ).transpose(1, 2)
    return out.view(batch, q_length, *out.shape[2:]) if is_joined else out, None


def check_keywords(module: nn.Module, kwargs: dict[str, Any]) -> None:
    for name in kwargs.keys() & _REFUSED.keys():
        if kwargs[name] is not None and kwargs[name] is not False:
            raise _refusal(module, name, _REFUSED[name])


def _refusal(module: nn.Module, name: str, reason: str) -> UnsupportedError:
    return UnsupportedError(
        f"unattn cannot honour {name}, which {type(module).__name__} passed: {reason}. Use attn_implementation='eager'"
    )


def _read_layer(module: nn.Module, shape: tuple[int, ...], is_causal: bool | None, window: Any) -> dict[str, Any]:
    """Without a mask, the layer's own settings count. A window of W includes the query."""
    is_causal = getattr(module, "is_causal", False) if is_causal is None else is_causal
    if window is not None and not isinstance(window, int):
        raise TypeError(f"sliding_window must be a number of keys or None, got {window!r}")
    if (is_causal or window is not None) and is_eager_only(type(module).__module__):  # so nothing has read them
        is_causal, window = False, None
    if not is_causal and window is not None and 1 < shape[2] != shape[3]:  # a cache has already applied the window
        window = None
    reach = None if window is None else window - 1
    options = band_options(Pattern(reach, 0 if is_causal else reach))
    # As for transformers' sdpa: one query is the latest token, and several start at the first key.
    return options if shape[2] == 1 else options | {"causal_type": "top_left"}


def _select_keys(
    module: nn.Module, query: Tensor, key: Tensor, indices: Tensor, options: dict[str, Any]
) -> dict[str, Any]:
    if indices.ndim != 3 or indices.shape[:2] != (query.shape[0], query.shape[2]) or indices.is_floating_point():
        raise _refusal(module, "indices", f"it takes [batch, queries, n] integers, got shape {tuple(indices.shape)}")
    if is_worth_gathering(query, key, indices):
        return options | {"key_indices": indices[:, None]}
    return options | {"attn_mask": _combine(as_mask(indices, key.shape[2]), options.get("attn_mask"))}


def _read_offsets(kwargs: dict[str, Any], shape: tuple[int, ...]) -> dict[str, Any]:
    options: dict[str, Any] = {}
    for side, suffix, tokens in (("q", "Q", shape[2]), ("k", "KV", shape[3])):
        offsets, longest = kwargs.get(f"cu_seq_lens_{side}"), kwargs.get(f"max_length_{side}")
        if offsets is None:
            raise ValueError(f"cu_seq_lens_q and cu_seq_lens_k must be given together, got no cu_seq_lens_{side}")
        options[f"cumulative_seqlen_{suffix}"] = offsets
        # Reading a tensor would make every layer wait for the GPU, and any upper bound will do.
        options[f"max_seqlen_{suffix}"] = shape[0] * tokens if isinstance(longest, Tensor) else longest
    return options


def _unpack(options: dict[str, Any], shape: tuple[int, ...]) -> dict[str, Any]:
    """Moves the documents into the mask, because a mask or a bias is indexed by row, not by document."""
    batch, _, q_length, kv_length = shape
    options = dict(options)
    q_offsets = options.pop("cumulative_seqlen_Q")
    kv_offsets = options.pop("cumulative_seqlen_KV", q_offsets)
    if q_length != kv_length:
        raise UnsupportedError(
            "cu_seq_lens can be combined with padding, a static cache, another mask or a position bias only when "
            f"queries and keys are equal in number, got {q_length} and {kv_length}"
        )
    tokens = torch.arange(batch * q_length, device=q_offsets.device).view(batch, q_length)
    rows, columns = (torch.searchsorted(offsets, tokens, right=True) for offsets in (q_offsets, kv_offsets))
    # These bounded documents, not rows.
    options["max_seqlen_Q"], options["max_seqlen_KV"] = None, kv_length if "seqlens_KV" in options else None
    if (own := options.get("mask_mod")) is not None:
        labels = [(rows.to(own.device), columns.to(own.device))]
        return options | {"mask_mod": lambda b, h, q, kv: within_labels(own(b, h, q, kv), labels, b, q, kv)}
    together = rows[:, None, :, None] == columns[:, None, None, :]
    return options | {"attn_mask": _combine(together, options.get("attn_mask"))}


def _combine(scores: Tensor, mask: Tensor | None) -> Tensor:
    if mask is None:
        return scores
    if scores.dtype == torch.bool:
        return scores & mask if mask.dtype == torch.bool else _combine(mask, scores)
    return torch.where(mask, scores, -math.inf) if mask.dtype == torch.bool else scores + mask
