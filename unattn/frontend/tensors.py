"""Checks the types and ranks of the tensor arguments, and views them as the ops take them."""

import numbers
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from unattn import _torch
from unattn.arguments.scalars import read_number
from unattn.layouts import as_bshd, spell
from unattn.ops.validate import FLOATS
from unattn.problem import Inputs


def read_inputs(given: Sequence[Any], layout: str) -> Inputs:
    """`given` is in the order of Inputs. In the result, lengths may still be lists and descales numbers."""
    query, key, value, mask, sinks, alibi, q_offsets, q_lens, kv_offsets, kv_lens, table = given[:11]
    *descales, seed, indices, captures = given[11:]
    query, key, value = read_qkv(query, key, value, layout, table is not None)
    for name, tensor in (("attn_mask", mask), ("sinks", sinks), ("alibi_slopes", alibi), ("page_table", table)):
        if tensor is not None:
            check_tensor(name, tensor)
    lengths: tuple[Any, ...] = (q_offsets, q_lens, kv_offsets, kv_lens)
    if not (q_offsets is None and q_lens is None and kv_offsets is None and kv_lens is None):
        lengths = _read_sides(query, key, table is not None, *lengths)
    if not (descales[0] is None and descales[1] is None and descales[2] is None):
        descales = [_read_descale(f"descale[{index}]", entry) for index, entry in enumerate(descales)]
    if indices is not None:
        indices = _view_key_indices(indices, layout)
    return Inputs._make((query, key, value, mask, sinks, alibi, *lengths, table, *descales, seed, indices, captures))


def split_descale(descale: Any) -> Sequence[Any]:
    if not isinstance(descale, (tuple, list)) or len(descale) != 3:
        raise TypeError(f"descale must be a triple (q, k, v), got {descale!r}")
    return descale


def read_qkv(query: Any, key: Any, value: Any, layout: str, paged: bool) -> tuple[Tensor, Tensor, Tensor]:
    check_tensor("query", query)
    check_tensor("key", key)
    check_tensor("value", value)
    if _torch.is_any_autocast_enabled():
        query, key, value = autocast(query), autocast(key), autocast(value)
    return view_qkv(query, key, value, layout, paged)


def view_qkv(query: Tensor, key: Tensor, value: Tensor, layout: str, paged: bool) -> tuple[Tensor, Tensor, Tensor]:
    # Pages, and a padded cache under packed queries, are bshd in every layout.
    kv_layout = "bshd" if paged or (layout == "thd" and key.ndim == 4) else layout
    if query.ndim != len(layout) or not key.ndim == value.ndim == len(kv_layout):
        for name, tensor, axes in (("query", query, layout), ("key", key, kv_layout), ("value", value, kv_layout)):
            if tensor.ndim != len(axes):
                raise ValueError(f"{name} must be {spell(axes)} ({axes!r}), got shape {tuple(tensor.shape)}")
    if layout == "bshd":
        return query, key, value
    return as_bshd(query, layout), as_bshd(key, kv_layout), as_bshd(value, kv_layout)


def check_tensor(name: str, tensor: Any, device: torch.device | None = None) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, got {type(tensor).__name__}")
    if tensor.is_nested or tensor.layout != torch.strided:
        raise TypeError(f"{name} must be a plain strided tensor, got a nested or sparse one")
    if device is not None and tensor.device != device:
        raise ValueError(f"{name} must be on the query's device, {device}, got {tensor.device}")


def autocast(tensor: Tensor) -> Tensor:
    kind = tensor.device.type
    if tensor.dtype in FLOATS[:3] and not tensor.is_meta and torch.is_autocast_enabled(kind):
        return tensor.to(torch.get_autocast_dtype(kind))
    return tensor


def read_lengths(name: str, lengths: Any) -> Tensor | list[int] | None:
    if lengths is None:
        return None
    if isinstance(lengths, Tensor):
        check_tensor(name, lengths)
        return lengths
    if not isinstance(lengths, (list, tuple)):
        raise TypeError(f"{name} must be a list, a tuple or an integer tensor, got {type(lengths).__name__}")
    for length in lengths:
        if type(length) is not int and (isinstance(length, bool) or not isinstance(length, numbers.Integral)):
            raise TypeError(f"{name} must hold integers, got {length!r}")
    return [int(length) for length in lengths]


def _read_sides(
    query: Tensor, key: Tensor, paged: bool, q_offsets: Any, q_lens: Any, kv_offsets: Any, kv_lens: Any
) -> tuple[Any, ...]:
    """What the caller gave both sides as one object stays one object."""
    if kv_offsets is None and kv_lens is None and not paged:
        if query.shape[0] != key.shape[0] or query.shape[1] != key.shape[1]:
            raise ValueError(
                "seqlens_Q or cumulative_seqlen_Q alone means self-attention, so key must have query's batch and tokens"
                f", {tuple(query.shape[:2])}, got {tuple(key.shape[:2])}; give seqlens_KV or cumulative_seqlen_KV too"
            )
        kv_offsets, kv_lens = q_offsets, q_lens
    offsets, lens = read_lengths("cumulative_seqlen_Q", q_offsets), read_lengths("seqlens_Q", q_lens)
    return (
        offsets,
        lens,
        offsets if kv_offsets is q_offsets else read_lengths("cumulative_seqlen_KV", kv_offsets),
        lens if kv_lens is q_lens else read_lengths("seqlens_KV", kv_lens),
    )


def _read_descale(name: str, descale: Any) -> Tensor | float | None:
    if isinstance(descale, Tensor):
        check_tensor(name, descale)
        return descale
    return None if descale is None else read_number(name, descale)


def _view_key_indices(indices: Any, layout: str) -> Tensor:
    check_tensor("key_indices", indices)
    if indices.ndim != len(layout):
        raise ValueError(f"key_indices must have the query's axes, {spell(layout)}, got shape {tuple(indices.shape)}")
    return as_bshd(indices, layout)
