"""`scaled_dot_product_attention`: torch's signature and meaning, on our dispatch."""

import math
import sys
from typing import Any

import torch
from torch import Tensor

from unattn.frontend.attention import attention
from unattn.frontend.tensors import check_tensor


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Stand in for `torch.nn.functional.scaled_dot_product_attention`.

    Args:
        query, key, value: `[..., heads, tokens, dim]`; the axes before `tokens` broadcast.
        attn_mask: a bool (True is visible) or added float mask, `causal_upper_left(...)` or `causal_lower_right(...)`.
        dropout_p: the chance that a probability is dropped.
        is_causal: hide the keys after the diagonal, which starts at the top left.
        scale: multiplies the dot products; `dim ** -0.5` by default.
        enable_gqa: let key and value have any number of heads that divides the query's.
    """
    is_ready = _is_ready(query, key, value, enable_gqa)
    for name, tensor in () if is_ready else (("query", query), ("key", key), ("value", value)):
        check_tensor(name, tensor)
        if tensor.ndim < 2:
            raise ValueError(f"{name} must be [..., tokens, dim], got shape {tuple(tensor.shape)}")
    causal_type = "top_left"
    if attn_mask is not None and _is_causal_bias(attn_mask):
        causal_type = _read_causal_bias(attn_mask, is_causal, query, key)
        attn_mask, is_causal = None, True

    was_contiguous, shape = query.is_contiguous(), None
    if not is_ready:
        leading = _leading_axes(query, key, value, enable_gqa)
        shape = (*leading, query.shape[-2], value.shape[-1])
        query, key, value, attn_mask = _as_four_axes(query, key, value, attn_mask, leading)
    out = attention(
        query, key, value, is_causal, causal_type, scale=scale, layout="bhsd", attn_mask=attn_mask, dropout_p=dropout_p
    )
    # torch lays the result out like the query, and callers rely on that when they `view` it.
    out = out.contiguous() if was_contiguous else out
    return out if shape is None else out.reshape(shape)


def _is_causal_bias(mask: Any) -> bool:
    # Importing that module would import Dynamo, and no such mask exists until someone else has.
    module = None if type(mask) is Tensor else sys.modules.get("torch.nn.attention.bias")
    return module is not None and isinstance(mask, module.CausalBias)


def _read_causal_bias(bias: Any, is_causal: bool, query: Tensor, key: Tensor) -> str:
    if is_causal:
        raise ValueError("is_causal must be False when attn_mask is a causal bias, which has its own alignment")
    if bias.variant.name == "UPPER_LEFT":
        return "top_left"
    if bias.seq_len_q != query.shape[-2] or bias.seq_len_kv != key.shape[-2]:
        raise ValueError(
            f"attn_mask must be causal_lower_right({query.shape[-2]}, {key.shape[-2]}) for this query and key, "
            f"got lengths {bias.seq_len_q} and {bias.seq_len_kv}"
        )
    return "bottom_right"


def _is_ready(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> bool:
    """Whether these are already `attention`'s [B, H, S, D], with nothing to broadcast."""
    are_tensors = isinstance(query, Tensor) and isinstance(key, Tensor) and isinstance(value, Tensor)
    if not are_tensors or query.is_nested or key.is_nested or value.is_nested or query.layout != torch.strided:
        return False
    q, k, v = query.shape, key.shape, value.shape
    if not len(q) == len(k) == len(v) == 4:
        return False
    return q[0] == k[0] == v[0] and 0 < k[1] == v[1] <= q[1] and (enable_gqa or q[1] == k[1])


def _heads(tensor: Tensor) -> int:
    return tensor.shape[-3] if tensor.ndim > 2 else 1


def _leading_axes(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> tuple[int, ...]:
    """The result's axes before `tokens`."""
    shapes = [query.shape[:-2]]
    for tensor in (key, value):
        is_grouped = enable_gqa and 1 < _heads(tensor) < _heads(query) and _heads(query) % _heads(tensor) == 0
        shapes.append(torch.Size((*tensor.shape[:-3], 1)) if is_grouped else tensor.shape[:-2])
    try:
        return tuple(torch.broadcast_shapes(*shapes))
    except RuntimeError:
        raise ValueError(
            "query, key and value must broadcast in all but their last two axes, though with enable_gqa=True their "
            f"heads may divide the query's; got {tuple(query.shape)}, {tuple(key.shape)} and {tuple(value.shape)}"
        ) from None


def _as_four_axes(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, leading: tuple[int, ...]
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    if leading and leading[-1] == 0:  # `attention` takes an empty batch, but needs a head
        query, key, value = query.unsqueeze(-3), key.unsqueeze(-3), value.unsqueeze(-3)
        mask = mask.unsqueeze(-3) if isinstance(mask, Tensor) and mask.ndim > 2 else mask
        leading = (*leading, 1)
    batch, heads = leading[:-1], leading[-1] if leading else 1
    heads_kv = _heads(key) if _heads(key) == _heads(value) else heads
    query, key, value = _fold(query, batch, heads), _fold(key, batch, heads_kv), _fold(value, batch, heads_kv)
    if isinstance(mask, Tensor) and mask.ndim > 3:
        own = mask.shape[:-3]
        if len(own) > len(batch) or [1 for a, b in zip(own[::-1], batch[::-1], strict=False) if a != 1 and a != b]:
            raise ValueError(f"attn_mask must broadcast to {(*leading, 'Sq', 'Skv')}, got shape {tuple(mask.shape)}")
        mask = _fold(mask, own if math.prod(own) == 1 else batch, _heads(mask))
    return query, key, value, mask


def _fold(tensor: Tensor, batch: tuple[int, ...], heads: int) -> Tensor:
    """Broadcasts to [*batch, heads, ...], and merges the batch's axes."""
    if 1 < _heads(tensor) < heads:
        tensor = tensor.repeat_interleave(heads // _heads(tensor), dim=-3)
    rest = (heads, *tensor.shape[-2:])
    return tensor.expand(*batch, *rest).reshape(math.prod(batch), *rest)
