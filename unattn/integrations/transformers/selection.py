"""Models whose layers select keys for each query, and pass them as `indices`.

They also make a dense mask of that selection for any implementation but flash-attn. There is no hook, so their file's
function for it is wrapped.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from unattn.integrations.transformers.lazy import LazyMask

_BUILDER = "build_attention_mask_from_topk"
_TILE_ROWS = 128  # a kernel's queries that share each load of a key
_FEW_KEYS = 1 << 16  # gathering so many takes less time than making a mask


class SelectionMask(LazyMask):
    """Says no more than its `indices`."""

    def __init__(self, indices: Tensor, kv_length: int, dtype: torch.dtype) -> None:
        shape = (indices.shape[0], 1, indices.shape[1], kv_length)
        super().__init__(shape, dtype, indices.device, lambda: as_mask(indices, kv_length), {})
        self.selection = indices

    def to(self, *args: Any, **kwargs: Any) -> Tensor:
        return self.additive().to(*args, **kwargs)


def as_mask(indices: Tensor, kv_length: int) -> Tensor:
    """[batch, queries, n] -> bool [batch, 1, queries, keys]. An index that is out of range is unused."""
    columns = torch.where((indices >= 0) & (indices < kv_length), indices, kv_length).long()
    visible = columns.new_zeros(*indices.shape[:2], kv_length + 1, dtype=torch.bool).scatter(2, columns, True)
    return visible[:, None, :, :-1]


def is_worth_gathering(query: Tensor, key: Tensor, indices: Tensor) -> bool:
    """Whether `key_indices` loads fewer keys than a mask would. Under a mask, a whole tile of queries shares each load.

    These models expand their latent cache to a key for each head, so a prefill that gathered would be far slower.
    """
    if torch.compiler.is_exporting():  # the answer would pin the lengths
        return False
    (batch, heads, q_length, _), (_, heads_kv, kv_length, _) = query.shape, key.shape
    tiles = (q_length * (heads // heads_kv) + _TILE_ROWS - 1) // _TILE_ROWS
    gathered = q_length * indices.shape[2]
    return gathered <= tiles * kv_length or batch * heads_kv * gathered <= _FEW_KEYS


def keep_selections(names: dict[str, Any], implementation: str) -> None:
    """`names` are the globals of a model's file."""
    if _BUILDER in names and not hasattr(names[_BUILDER], "_unattn"):
        names[_BUILDER] = _defer(names[_BUILDER], implementation)


def _defer(build: Callable[..., Any], implementation: str) -> Callable[..., Any]:
    @functools.wraps(build)
    def build_lazily(config: Any, topk_indices: Tensor, query_states: Tensor, kv_length: int) -> Any:
        if config._attn_implementation == implementation and topk_indices.ndim == 3:
            return SelectionMask(topk_indices, kv_length, query_states.dtype)
        return build(config, topk_indices, query_states, kv_length)

    vars(build_lazily)["_unattn"] = True
    return build_lazily
