"""Checks query, key and value, and views them as [batch, tokens, heads, dim]."""

from typing import Any

import torch
from torch import Tensor

from unattn.problem import FLOAT8

FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
_LAYOUTS = ("bshd", "bhsd", "sbhd", "thd")  # a letter for each axis


def read_qkv(query: Any, key: Any, value: Any, layout: Any, paged: bool) -> tuple[Tensor, Tensor, Tensor]:
    if not isinstance(layout, str) or layout not in _LAYOUTS:
        raise ValueError(f"layout must be one of {list(_LAYOUTS)}, got {layout!r}")
    check_tensor("query", query)
    device = query.device
    check_tensor("key", key, device)
    check_tensor("value", value, device)
    if torch._C._is_any_autocast_enabled():
        query, key, value = _autocast(query), _autocast(key), _autocast(value)
    if not (query.dtype == key.dtype == value.dtype and query.dtype in FLOATS):
        _check_float8_dtypes(query.dtype, key.dtype, value.dtype)

    kv_layout = _kv_layout(key, layout, paged)
    for name, tensor, axes in (("query", query, layout), ("key", key, kv_layout), ("value", value, kv_layout)):
        if tensor.ndim != len(axes):
            raise ValueError(f"{name} must be {_spell(axes)} ({axes!r}), got shape {tuple(tensor.shape)}")
    q, k, v = view_qkv(query, key, value, layout, paged)
    (_, _, heads, dim), (kv_batch, kv_tokens, heads_kv, dim_k), v_shape = q.shape, k.shape, v.shape
    if dim != dim_k or dim == 0:
        raise ValueError(f"query and key must have the same positive head dim, got {dim} and {dim_k}")
    if v_shape[0] != kv_batch or v_shape[1] != kv_tokens or v_shape[2] != heads_kv or v_shape[3] == 0:
        raise ValueError(
            "value must have key's shape but for its head dim, which must be positive, "
            f"got key {tuple(key.shape)} and value {tuple(value.shape)}"
        )
    if heads == 0 or heads_kv == 0 or heads % heads_kv != 0:
        raise ValueError(
            f"query's heads must be a positive multiple of key's, got {heads} and {heads_kv}, "
            f"reading layout={layout!r} as {_spell(layout)}"
        )
    if paged and kv_tokens == 0:
        raise ValueError(f"key must be [pages, page_size, Hkv, D] with a positive page size, got {tuple(key.shape)}")
    return q, k, v


def check_tensor(name: str, tensor: Any, device: torch.device | None = None) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, got {type(tensor).__name__}")
    if tensor.is_nested or tensor.layout != torch.strided:
        raise TypeError(f"{name} must be a plain strided tensor, got a nested or sparse one")
    if device is not None and tensor.device != device:
        raise ValueError(f"{name} must be on the query's device, {device}, got {tensor.device}")


def from_bshd(tensor: Tensor, layout: str) -> Tensor:
    if layout == "bshd":
        return tensor
    return tensor.squeeze(0) if layout == "thd" else tensor.transpose(1, 2 if layout == "bhsd" else 0)


def axes_of(layout: str) -> tuple[int, ...]:
    """Which axis of [batch, tokens, heads, dim] each of a 4-D layout's is."""
    return tuple(map("bshd".index, layout))


def view_qkv(query: Tensor, key: Tensor, value: Tensor, layout: str, paged: bool) -> tuple[Tensor, Tensor, Tensor]:
    if layout == "bshd":
        return query, key, value
    kv_layout = _kv_layout(key, layout, paged)
    return _as_bshd(query, layout), _as_bshd(key, kv_layout), _as_bshd(value, kv_layout)


def _spell(layout: str) -> str:
    return f"[{', '.join(layout.upper())}]"


def _kv_layout(key: Tensor, layout: str, paged: bool) -> str:
    """Pages, and a padded cache under packed queries, are bshd in every layout."""
    return "bshd" if paged or (layout == "thd" and key.ndim == 4) else layout


def _as_bshd(tensor: Tensor, layout: str) -> Tensor:
    return tensor.unsqueeze(0) if layout == "thd" else from_bshd(tensor, layout)


def _autocast(tensor: Tensor) -> Tensor:
    kind = tensor.device.type
    if tensor.dtype in FLOATS[:3] and not tensor.is_meta and torch.is_autocast_enabled(kind):
        return tensor.to(torch.get_autocast_dtype(kind))
    return tensor


def _check_float8_dtypes(query: torch.dtype, key: torch.dtype, value: torch.dtype) -> None:
    if not (query in FLOATS + FLOAT8 and key in FLOAT8 and value in FLOAT8):
        raise TypeError(
            "query, key and value must share one of float16, bfloat16, float32 and float64, unless key and value, "
            f"or all three, are float8_e4m3fn or float8_e5m2; got {query}, {key} and {value}"
        )
