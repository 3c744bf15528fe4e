"""The keywords that the overloads of `attention` and `neighborhood_attention` share. Only type checkers read this."""

from collections.abc import Callable, Sequence
from typing import Any, TypedDict

from torch import Tensor

from unattn.ops.lengths import Lengths


class NeighborhoodKeywords(TypedDict, total=False):
    scale: float | None
    backend: str | None
    backend_kwargs: dict[str, Any] | None


class Keywords(TypedDict, total=False):
    """The keyword-only arguments of `attention` that do not change the type of its result."""

    scale: float | None
    layout: str
    cumulative_seqlen_Q: Lengths | None
    cumulative_seqlen_KV: Lengths | None
    max_seqlen_Q: int | None
    max_seqlen_KV: int | None
    page_table: Tensor | None
    window_size: Sequence[int | None] | None
    attn_mask: Tensor | None
    alibi_slopes: Tensor | None
    softcap: float | None
    sinks: Tensor | None
    dropout_p: float
    descale: Sequence[Tensor | float | None] | None
    deterministic: bool | None
    backend_kwargs: dict[str, Any] | None
    score_mod: Callable[..., Any] | None
    mask_mod: Callable[..., Any] | None
    block_mask: Any
    block_size: int | Sequence[int] | None
    out: Tensor | None
    shared_prefix: int | None
    batch_invariant: bool | None
    key_indices: Tensor | None
