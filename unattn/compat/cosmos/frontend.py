"""Cosmos's functions. Heads come last but one, and the LSE has the axes of `out` without the last."""

import enum
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from unattn.frontend import attention as ours
from unattn.frontend import merge
from unattn.frontend.neighborhood import neighborhood_attention
from unattn.frontend.tensors import check_tensor
from unattn.problem import FLOAT8

PerAxis = int | Sequence[int]
_ALIGNMENTS = {"TopLeft": "top_left", "BottomRight": "bottom_right", "DontCare": "dont_care"}


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    is_causal: bool = False,
    causal_type: Any = None,
    scale: float | None = None,
    seqlens_Q: Tensor | None = None,
    seqlens_KV: Tensor | None = None,
    cumulative_seqlen_Q: Tensor | None = None,
    cumulative_seqlen_KV: Tensor | None = None,
    max_seqlen_Q: int | None = None,
    max_seqlen_KV: int | None = None,
    backend: str | None = None,
    return_lse: bool = False,
    backend_kwargs: dict[str, Any] | None = None,
) -> Any:
    """For `[batch, seqlen, heads, dim]`, with a batch of 1 if packed. `causal_type` may be Cosmos's own."""
    if isinstance(causal_type, enum.Enum):
        causal_type = _ALIGNMENTS.get(causal_type.name, causal_type)
    if seqlens_Q is not None or seqlens_KV is not None:  # Cosmos works the rest out from these
        cumulative_seqlen_Q = cumulative_seqlen_KV = max_seqlen_Q = max_seqlen_KV = None
    results = ours.attention(
        query, key, value, is_causal, causal_type, seqlens_Q, seqlens_KV, return_lse, backend, scale=scale,
        cumulative_seqlen_Q=cumulative_seqlen_Q, cumulative_seqlen_KV=cumulative_seqlen_KV,
        max_seqlen_Q=_read_longest(max_seqlen_Q), max_seqlen_KV=_read_longest(max_seqlen_KV),
        backend_kwargs=_read_keywords(backend, backend_kwargs),
    )  # fmt: skip
    return (results[0], results[1].squeeze(-1)) if return_lse else results


def multi_dimensional_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    window_size: PerAxis = -1,
    stride: PerAxis = 1,
    dilation: PerAxis = 1,
    is_causal: bool | Sequence[bool] = False,
    scale: float | None = None,
    backend: str | None = None,
    return_lse: bool = False,
    backend_kwargs: dict[str, Any] | None = None,
) -> Any:
    """As `neighborhood_attention`, for `[batch, *grid, heads, dim]`. A grid axis of length 1 takes any window."""
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        check_tensor(name, tensor)
    query, key, value = [x.to(torch.bfloat16) if x.dtype in FLOAT8 else x for x in (query, key, value)]
    window_size, stride, dilation = [_fit_to_grid(each, query.shape[1:-2]) for each in (window_size, stride, dilation)]
    results = neighborhood_attention(
        query, key, value, window_size, stride, dilation, is_causal,
        scale=scale, return_lse=return_lse, backend=backend, backend_kwargs=_read_keywords(backend, backend_kwargs),
    )  # fmt: skip
    return (results[0], results[1].squeeze(-1)) if return_lse else results


def spatio_temporal_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    window_size: PerAxis = -1,
    stride: PerAxis = 1,
    dilation: PerAxis = 1,
    scale: float | None = None,
    backend: str | None = None,
    return_lse: bool = False,
    backend_kwargs: dict[str, Any] | None = None,
) -> Any:
    """As `multi_dimensional_attention`, for `[batch, T, H, W, heads, dim]`, and causal along `T`."""
    check_tensor("query", query)
    if query.ndim != 6:
        raise ValueError(f"query must be [batch, T, H, W, heads, dim], got shape {tuple(query.shape)}")
    return multi_dimensional_attention(
        query, key, value, window_size, stride, dilation, (True, False, False), scale, backend, return_lse,
        backend_kwargs,
    )  # fmt: skip


def merge_attentions(
    outputs: Sequence[Tensor], lse_tensors: Sequence[Tensor], torch_compile: bool = False
) -> tuple[Tensor, Tensor]:
    """Return `(out, lse)` over the union of the parts' keys. `torch_compile` tunes NATTEN, and has no effect here."""
    if not isinstance(lse_tensors, (list, tuple)):
        raise TypeError(f"lse_tensors must be a list or a tuple, got {type(lse_tensors).__name__}")
    for index, lse in enumerate(lse_tensors):
        check_tensor(f"lse_tensors[{index}]", lse)
    out, lse = merge.merge_attentions(outputs, [lse.unsqueeze(-1) for lse in lse_tensors])
    return out, lse.squeeze(-1)


def _read_longest(longest: Any) -> Any:
    return None if isinstance(longest, int) and longest == 0 else longest  # Cosmos's mark of a dense call


def _read_keywords(backend: str | None, keywords: Any) -> Any:
    if backend is None and keywords:
        if not torch.compiler.is_compiling():
            warnings.warn(f"backend_kwargs {keywords} are ignored, as in Cosmos: no backend is named", stacklevel=3)
        return None
    return keywords


def _fit_to_grid(given: Any, grid: Sequence[int]) -> Any:
    """A bad value is left for `neighborhood_attention` to refuse."""
    values = [given] * len(grid) if isinstance(given, int) else given
    if not isinstance(values, (tuple, list)) or len(values) != len(grid):
        return given
    return [1 if length == 1 else value for value, length in zip(values, grid, strict=True)]
