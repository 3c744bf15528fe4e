"""Cosmos's helpers for packed sequences, and its attention over packed grids."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from unattn.compat.cosmos.frontend import PerAxis, multi_dimensional_attention
from unattn.frontend.tensors import check_tensor
from unattn.ops.validate import check_integers

_NATTEN_TUNING = (
    "backend", "q_tile_shape", "kv_tile_shape", "backward_q_tile_shape", "backward_kv_tile_shape",
    "run_persistent_kernel", "kernel_schedule",
)  # fmt: skip


def generate_varlen_parameters(
    query: Tensor, key: Tensor, value: Tensor, seqlens_Q: Tensor | None = None, seqlens_KV: Tensor | None = None
) -> tuple[Any, Any, int, int]:
    """`attention`'s two `cumulative_seqlen_*`, then its two `max_seqlen_*`. It waits for the GPU."""
    if seqlens_Q is None and seqlens_KV is None:
        return None, None, 0, 0
    if seqlens_Q is None or seqlens_KV is None:
        raise ValueError("seqlens_Q and seqlens_KV must be given together")
    _check_packed(query, key, value)
    for name, lens in (("seqlens_Q", seqlens_Q), ("seqlens_KV", seqlens_KV)):
        check_tensor(name, lens)
        check_integers(name, lens, 1, query.device)
    if not 0 < len(seqlens_Q) == len(seqlens_KV):
        raise ValueError(
            f"seqlens_Q and seqlens_KV must have the same positive length, got {len(seqlens_Q)} and {len(seqlens_KV)}"
        )
    q_offsets, kv_offsets = (F.pad(lens.cumsum(0, dtype=torch.int32), (1, 0)) for lens in (seqlens_Q, seqlens_KV))
    return q_offsets, kv_offsets, int(seqlens_Q.max()), int(seqlens_KV.max())


def generate_multi_dim_varlen_parameters(
    token_layout_list: Sequence[Sequence[int]],
    head_dim: int,
    device: torch.device,
    dtype: torch.dtype,
    requires_grad: bool,
    window_size_list: Sequence[PerAxis] | None = None,
    stride_list: Sequence[PerAxis] | None = None,
    dilation_list: Sequence[PerAxis] | None = None,
    is_causal: bool | Sequence[bool] = False,
    **kwargs: Any,
) -> dict[str, Any]:
    """The `metadata` of `multi_dimensional_attention_varlen`, from each sample's grid, window, stride and dilation.

    `head_dim`, `device`, `dtype`, `requires_grad` and the keywords choose NATTEN's kernel. Here each call chooses.
    """
    if unknown := sorted(set(kwargs) - set(_NATTEN_TUNING)):
        raise TypeError(f"the further keywords must be among {list(_NATTEN_TUNING)}, got {unknown}")
    grids = [tuple(grid) for grid in token_layout_list]
    if not grids or not all(1 <= len(grid) <= 3 and min(grid) > 0 for grid in grids):
        raise ValueError(f"token_layout_list must hold grids of 1 to 3 positive lengths, got {token_layout_list}")
    columns: list[Sequence[Any]] = [grids]
    for name, given, default in (
        ("window_size_list", window_size_list, -1), ("stride_list", stride_list, 1), ("dilation_list", dilation_list, 1)
    ):  # fmt: skip
        if given is not None and len(given) != len(grids):
            raise ValueError(f"{name} must have an entry for each of the {len(grids)} grids, got {len(given)}")
        columns.append([default] * len(grids) if given is None else given)
    # Like samples in a row make one batch.
    batches = [(len(list(like)), *sample) for sample, like in itertools.groupby(zip(*columns, strict=True))]
    return {"batches": batches, "is_causal": is_causal}


def multi_dimensional_attention_varlen(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    metadata: dict[str, Any],
    scale: float | None = None,
    backend: str | None = None,
    return_lse: bool = False,
    backend_kwargs: dict[str, Any] | None = None,
) -> Any:
    """As `multi_dimensional_attention`, for `[1, total, heads, dim]`: flattened grids, one after another."""
    if not (isinstance(metadata, dict) and "batches" in metadata):
        raise TypeError("metadata must come from unattn.compat.cosmos.generate_multi_dim_varlen_parameters")
    _check_packed(query, key, value)
    sizes = [batch[0] * math.prod(batch[1]) for batch in metadata["batches"]]
    if not query.shape[1] == key.shape[1] == value.shape[1] == sum(sizes):
        tokens = f"{query.shape[1]}, {key.shape[1]} and {value.shape[1]}"
        raise ValueError(f"query, key and value must have the {sum(sizes)} tokens of metadata's grids, got {tokens}")
    outs, lses, parts = [], [], [x[0].split(sizes) for x in (query, key, value)]
    for index, (count, grid, window_size, stride, dilation) in enumerate(metadata["batches"]):
        q, k, v = [each[index].unflatten(0, (count, *grid)) for each in parts]
        results = multi_dimensional_attention(
            q, k, v, window_size, stride, dilation, metadata["is_causal"], scale, backend, return_lse, backend_kwargs
        )
        outs.append((results[0] if return_lse else results).flatten(0, -3))
        lses += [results[1].flatten(0, -2)] if return_lse else []
    return (torch.cat(outs)[None], torch.cat(lses)[None]) if return_lse else torch.cat(outs)[None]


def _check_packed(query: Tensor, key: Tensor, value: Tensor) -> None:
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        check_tensor(name, tensor)
        if tensor.ndim != 4 or tensor.shape[0] != 1:
            raise ValueError(f"{name} must be packed, as [1, total, heads, dim], got shape {tuple(tensor.shape)}")
