"""The attention function that each layer of a transformers model calls."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.utils.import_utils import is_tracing

from unattn.errors import UnsupportedError
from unattn.frontend.attention import attention
from unattn.integrations.transformers.lazy import LazyMask
from unattn.integrations.transformers.masks import band_options, packing_options
from unattn.integrations.transformers.patterns import Pattern
from unattn.problem import lse_dtype

# Models also pass on whatever keywords their callers add, so unknown ones cannot be refused.
_REFUSED = {
    "output_attentions": "it never forms the attention weights",
    "head_mask": "it never forms the attention weights",
    "indices": "it has no sparse selection of keys",
    "block_indices": "it has no sparse selection of keys",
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
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """Takes [B, H, S, D] and returns [B, S, H, Dv]."""
    for name in kwargs.keys() & _REFUSED.keys():
        if kwargs[name] is not None and kwargs[name] is not False:
            raise UnsupportedError(
                f"unattn cannot honour {name}, which {type(module).__name__} passed: {_REFUSED[name]}. "
                "Use attn_implementation='eager'"
            )
    batch, _, q_length, _ = query.shape
    shape = (batch, 1, q_length, key.shape[2])

    has_offsets = kwargs.get("cu_seq_lens_q") is not None or kwargs.get("cu_seq_lens_k") is not None
    if isinstance(attention_mask, LazyMask):
        options = _read_lazy_mask(attention_mask, shape, None if has_offsets else kwargs.get("position_ids"))
    elif attention_mask is None:
        options = _read_layer(module, shape, kwargs.get("is_causal"), kwargs.get("sliding_window"))
    else:
        options = {"attn_mask": attention_mask}
    if has_offsets:
        options = options | _read_offsets(kwargs, shape)

    if "cumulative_seqlen_Q" in options:
        if position_bias is None and "attn_mask" not in options and "seqlens_KV" not in options:
            query, key, value = (x.transpose(1, 2).flatten(0, 1)[None].transpose(1, 2) for x in (query, key, value))
        else:
            options = _unpack(options, shape)
    if position_bias is not None:
        options = options | {"attn_mask": _combine(position_bias, options.get("attn_mask"))}

    out = attention(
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
    return out if out.shape[0] == batch else out.view(batch, q_length, *out.shape[2:]), None


def _read_layer(module: nn.Module, shape: tuple[int, ...], is_causal: bool | None, window: Any) -> dict[str, Any]:
    """Without a mask, the layer's own settings count. A window of W includes the query."""
    is_causal = getattr(module, "is_causal", False) if is_causal is None else is_causal
    if window is not None and not isinstance(window, int):
        raise TypeError(f"sliding_window must be a number of keys or None, got {window!r}")
    reach = None if window is None else window - 1
    options = band_options(Pattern(reach, 0 if is_causal else reach))
    # As for transformers' sdpa: one query is the latest token, and several start at the first key.
    return options if shape[2] == 1 else options | {"causal_type": "top_left"}


def _read_lazy_mask(mask: LazyMask, shape: tuple[int, ...], positions: Any) -> dict[str, Any]:
    if mask.shape != shape:  # it may still broadcast
        return {"attn_mask": mask.visible()}
    pattern, (batch, _, tokens, _) = mask.pattern, shape
    if pattern is None or pattern.right != 0 or pattern.documents is not None or tokens < 2:
        return mask.options
    if not isinstance(positions, Tensor) or positions.shape not in ((1, tokens), (batch, tokens)):
        return mask.options
    # transformers looks for packed documents only when there is no cache, and by default there is one.
    if mask.by_positions is not None and mask.by_positions[0] is positions:
        return mask.by_positions[1]
    restarts = positions[:, 1:] == positions.amin(1, keepdim=True)
    if is_tracing(positions):
        torch._assert_async(~restarts.any(), "packed position_ids need use_cache=False when compiled or captured")
        return mask.options
    options = mask.options
    if restarts.any():
        options = options | packing_options(F.pad(restarts, (1, 0), value=True).expand(batch, -1))
    mask.by_positions = positions, options
    return options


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
    """Moves the documents into a dense mask, because a mask or a bias is indexed by row, not by document."""
    batch, _, q_length, kv_length = shape
    options = dict(options)
    q_offsets = options.pop("cumulative_seqlen_Q")
    kv_offsets = options.pop("cumulative_seqlen_KV", q_offsets)
    if q_length != kv_length:
        raise UnsupportedError(
            "cu_seq_lens can be combined with padding, a static cache, a dense mask or a position bias only when "
            f"queries and keys are equal in number, got {q_length} and {kv_length}"
        )
    mask = options.pop("attn_mask", None)
    tokens = torch.arange(batch * q_length, device=q_offsets.device).view(batch, 1, q_length)
    rows, columns = (torch.searchsorted(offsets, tokens, right=True) for offsets in (q_offsets, kv_offsets))
    together = rows[..., None] == columns[..., None, :]
    options["max_seqlen_Q"], options["max_seqlen_KV"] = q_length, kv_length  # these bounded documents, not rows
    return options | {"attn_mask": together if mask is None else _combine(mask, together)}


def _combine(scores: Tensor, mask: Tensor | None) -> Tensor:
    if mask is None:
        return scores
    if scores.dtype == torch.bool:
        return scores & mask
    return torch.where(mask, scores, -math.inf) if mask.dtype == torch.bool else scores + mask
