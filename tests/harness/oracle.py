"""The contract as a plain formula, for one sequence. It shares no code with the package.

In float64 it is the right answer. In a narrower dtype it shows how much error that precision excuses.
"""

import math
from typing import NamedTuple

import torch


class Attended(NamedTuple):
    out: torch.Tensor  # [Sq, H, Dv]
    lse: torch.Tensor  # [Sq, H, 1]
    max_logit: torch.Tensor  # [H]
    visible: torch.Tensor  # bool [H, Sq, Skv]


def attend(
    query, key, value, *, scale=None, bottom_right=False, causal=False, window=None, softcap=None, slopes=None,
    mask=None, sinks=None, keep=None, dropout_p=0.0, score_mod=None, mask_mod=None, key_indices=None,
):  # fmt: skip
    """Tensors are [tokens, heads, dim]. `mask` and `keep`, which is dropout's draw, broadcast to [H, Sq, Skv].

    The two functions take indices of heads, queries and keys that broadcast likewise. `key_indices` is
    [Sq, Hkv or 1, any].
    """
    (len_q, heads, dim), len_kv, dtype = query.shape, key.shape[0], query.dtype
    key, value = (x.repeat_interleave(heads // x.shape[1], 1) for x in (key, value))
    d = torch.arange(len_kv, device=query.device) - torch.arange(len_q, device=query.device)[:, None]
    if bottom_right:
        d = d - (len_kv - len_q)

    scores = torch.einsum("qhd,khd->hqk", query, key) * (dim**-0.5 if scale is None else scale)
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    if slopes is not None:
        scores = scores - (slopes.double()[:, None, None] * d.abs()).to(dtype)

    visible = torch.ones_like(scores, dtype=torch.bool)
    left, right = window or (None, None)
    if causal:
        visible = visible & (d <= 0)
    if left not in (None, -1):
        visible = visible & (d >= -left)
    if right not in (None, -1):
        visible = visible & (d <= right)
    if mask is not None and mask.dtype == torch.bool:
        visible = visible & mask
    elif mask is not None:
        visible = visible & (mask != -math.inf)
        scores = scores + mask.to(dtype)
    h, q, kv = (torch.arange(size, device=query.device) for size in scores.shape)
    indices = h[:, None, None], q[:, None], kv
    if key_indices is not None:
        lists = key_indices.long().transpose(0, 1)
        places = torch.where((lists >= 0) & (lists < len_kv), lists, len_kv)
        is_listed = visible.new_zeros((len(lists), len_q, len_kv + 1)).scatter(2, places, True)[..., :len_kv]
        visible = visible & is_listed.repeat_interleave(heads // len(lists), 0)
    if mask_mod is not None:
        visible = visible & mask_mod(*indices)
    if score_mod is not None:  # only on visible pairs, since it may give NaN for the rest
        pairs = visible.nonzero(as_tuple=True)
        modified = score_mod(scores[pairs].to(torch.promote_types(dtype, torch.float32)), *pairs)
        scores = scores.index_put(pairs, modified.to(dtype))
        visible = visible & (scores != -math.inf)
    scores = scores.masked_fill(~visible, -math.inf)

    nothing = scores.new_full((heads, len_q, 1), -math.inf)
    max_logit = torch.cat([scores.detach().flatten(1), scores.new_full((heads, 1), -math.inf)], 1).amax(1)
    sink = nothing if sinks is None else sinks.to(dtype)[:, None, None].expand_as(nothing)
    # A row with no term at all gets a stand-in, which keeps 0 / 0 out of both passes.
    is_blank = ~visible.any(2, keepdim=True) & (sink == -math.inf)
    terms = torch.cat([scores, sink.masked_fill(is_blank, 0)], 2)
    lse = terms.logsumexp(2, keepdim=True).masked_fill(is_blank, -math.inf)
    weights = terms.softmax(2)[..., :len_kv]
    if keep is not None:
        weights = weights * keep * (1 / (1 - dropout_p) if dropout_p < 1 else 0)
    return Attended(torch.einsum("hqk,khd->qhd", weights, value), lse.transpose(0, 1), max_logit, visible)


def attend_batch(query, key, value, **options):
    """`(out, lse)` in float64 for dense [B, S, H, D] input, with the same options for every row of the batch."""
    rows = [attend(q.double(), k.double(), v.double(), **options) for q, k, v in zip(query, key, value, strict=True)]
    return torch.stack([row.out for row in rows]), torch.stack([row.lse for row in rows])
