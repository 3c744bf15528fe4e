"""`scaled_dot_product_attention` on nested tensors, as one packed call."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from unattn import _torch
from unattn.frontend.attention import attention


class _Packed(NamedTuple):
    tokens: Tensor  # [total, heads, dim]
    offsets: Any
    lens: Any
    longest: int | None


def attend_nested(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if attn_mask is not None:
        raise ValueError("attn_mask must be None with nested tensors")
    if not all([x.is_nested and x.dim() == 4 and x.layout == query.layout for x in (query, key, value)]):
        raise ValueError("query, key and value must all be nested in one layout, as [batch, heads, tokens, dim]")
    q, k, v = _pack(query), _pack(key), _pack(value)
    if not enable_gqa and q.tokens.shape[1] != k.tokens.shape[1]:
        raise ValueError("query and key must have as many heads unless enable_gqa=True")
    if not (key.shape[2] == value.shape[2] if query.layout == torch.jagged else k.lens == v.lens):
        raise ValueError("key and value must share their lengths")
    out = attention(
        q.tokens, k.tokens, v.tokens, is_causal, "top_left", q.lens, k.lens, scale=scale, layout="thd",
        cumulative_seqlen_Q=q.offsets, cumulative_seqlen_KV=k.offsets, max_seqlen_Q=q.longest, max_seqlen_KV=k.longest,
        dropout_p=dropout_p,
    )  # fmt: skip
    if query.layout != torch.jagged:
        return torch.nested.as_nested_tensor(list(out.split(q.lens))).transpose(1, 2)
    shortest, longest = _torch.known_bounds(query)
    return torch.nested.nested_tensor_from_jagged(out, q.offsets, q.lens, 1, shortest, longest).transpose(1, 2)


def _pack(nested: Any) -> _Packed:
    if nested.layout != torch.jagged:
        sequences = [each.transpose(0, 1) for each in nested.unbind()]
        if len({each.shape[1:] for each in sequences}) != 1:
            raise ValueError("a nested tensor's sequences must differ only in their tokens")
        return _Packed(torch.cat(sequences), None, [len(each) for each in sequences], None)
    if _torch.ragged_axis(nested) != 2:
        raise ValueError("a nested tensor must be ragged in its tokens")
    return _Packed(nested.transpose(1, 2).values(), nested.offsets(), nested.lengths(), _torch.known_bounds(nested)[1])
