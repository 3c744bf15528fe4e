"""Finds the documents that `position_ids` mark in a row."""

import warnings
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.utils.import_utils import is_tracing

_RULE = "unattn starts a document only where position_ids return to the row's lowest value"
_DOUBTS = (
    f"position_ids jump or repeat within a document. {_RULE}, as transformers' flash attention does, while its eager "
    "attention may start one at every step other than +1. To mark documents, restart their positions or pass "
    "cu_seq_lens_q and cu_seq_lens_k",
    "position_ids repeat their lowest value at the start of a row, so unattn takes each of those tokens for a whole "
    "document. If they are padding, hide them with attention_mask; if they belong together, pass a 4-D attention_mask",
    "position_ids start from 0 after cached tokens, and unattn lets the new tokens see the cached ones. To start a "
    "document there, use a new cache",
)


class Documents(NamedTuple):
    ids: Tensor  # [batch, tokens], rising by document; the first one continues whatever is cached
    offsets: Tensor | None = None  # the caller's own, which run through all the rows
    longest: int | None = None


def from_offsets(offsets: Tensor, longest: int | None, batch: int, length: int) -> Documents:
    tokens = torch.arange(batch * length, device=offsets.device).view(batch, length)
    return Documents(torch.searchsorted(offsets, tokens, right=True), offsets, longest)


def from_positions(positions: Tensor, padding: Tensor | None, cached: int | Tensor, caveat: str) -> Documents | None:
    """`padding` covers the `cached` tokens too. `caveat` is a warning to give if there are several documents.

    None if each row is known to be one document.
    """
    if positions.is_meta or positions.shape[0] == 0:
        return None
    tokens = torch.arange(positions.shape[1], device=positions.device) + cached
    if padding is None:
        is_kept, count = torch.ones_like(positions, dtype=torch.bool), (tokens + 1).expand_as(positions)
    else:
        # Under torch.jit.trace the width is a tensor on the CPU, which clamp refuses.
        tokens, padding = tokens - (tokens - padding.shape[1]).relu(), F.pad(padding, (0, 1))
        is_kept, count = padding[:, tokens], padding.cumsum(1)[:, tokens]
    if torch.compiler.is_dynamo_compiling():
        # A graph with a static cache has no other reason to wait for the GPU, so it goes without the warnings.
        find = _find_restarts if isinstance(cached, Tensor) else _find_restarts_in_graph
        return Documents(find(positions, is_kept, count, caveat).cumsum(1))
    restarts = _find_restarts(positions, is_kept, count, caveat)
    return Documents(restarts.cumsum(1)) if is_tracing(restarts) or restarts.any() else None


def _find_restarts(positions: Tensor, is_kept: Tensor, count: Tensor, caveat: str) -> Tensor:
    """`count` is the number of tokens so far that are not padding, cached ones included."""
    follows_cache = (count > is_kept)[:, :1]
    lowest = torch.where(is_kept, positions, positions.amax()).amin(1, keepdim=True)
    is_lowest = is_kept & (positions == torch.where(follows_cache, 0, lowest))
    is_first = is_kept.cumsum(1) == 1
    restarts = is_lowest & ~is_first
    if not is_tracing(positions):
        jumps = (positions.diff() != 1) & is_kept[:, 1:] & is_kept[:, :-1] & ~restarts[:, 1:]
        # One document of a single token is likely enough, but not a run of them.
        repeats = restarts & (count == 3) & (is_lowest.cumsum(1) == 3)
        signs = (jumps, repeats, is_lowest & is_first & follows_cache, restarts)
        for message, applies in zip((*_DOUBTS, caveat), torch.stack([x.any() for x in signs]).tolist(), strict=True):
            if applies and message:
                warnings.warn(message, stacklevel=2)
    return restarts


# A compiled graph cannot warn, but an op in it can.
_find_restarts_in_graph = torch.library.custom_op(
    "unattn_transformers::find_restarts", _find_restarts, mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,)
)
_find_restarts_in_graph.register_fake(lambda positions, is_kept, count, caveat: torch.empty_like(is_kept))
