"""flash-attn's bindings convert whatever Python can, so its callers pass tensors where it documents numbers."""

from typing import Any

import torch
from torch import Tensor

from unattn.frontend.tensors import check_tensor

_PLAIN = (type(None), float, int)


def read_window(window: Any) -> tuple[Any, Any] | None:
    """None if it has no bound. Any negative number is no bound."""
    if window is None or (type(window) is tuple and window == (-1, -1)):
        return None
    pair = window if isinstance(window, (tuple, list)) else window.tolist() if hasattr(window, "tolist") else None
    if not isinstance(pair, (tuple, list)) or len(pair) != 2:
        raise TypeError(f"window_size must be a pair (left, right), got {window!r}")
    left, right = _read_reach(pair[0]), _read_reach(pair[1])
    return None if left is None and right is None else (left, right)


def _read_reach(reach: Any) -> Any:
    reach = as_number(reach)
    return None if isinstance(reach, int) and reach < 0 else reach


def read_longest(longest: Any) -> Any:
    if longest is None or type(longest) is int or not isinstance(longest, Tensor):
        return longest
    # Reading it would break the graph, and a compiled call does not need it.
    return None if torch.compiler.is_compiling() else longest.item()


def as_number(number: Any) -> Any:
    # Dynamo cannot ask a symbolic number for an attribute.
    return number if type(number) in _PLAIN or not hasattr(number, "item") else number.item()


def read_descales(q: Tensor | None, k: Tensor | None, v: Tensor | None) -> tuple[Tensor | None, ...] | None:
    return None if q is None and k is None and v is None else (q, k, v)


def unpack(name: str, packed: Tensor, parts: int, rank: int) -> tuple[Tensor, ...]:
    if not (isinstance(packed, Tensor) and packed.ndim == rank and packed.size(-3) == parts):
        check_tensor(name, packed)
        tokens = "batch, seqlen" if rank == 5 else "total"
        raise ValueError(f"{name} must be [{tokens}, {parts}, heads, dim], got shape {tuple(packed.shape)}")
    return packed.unbind(-3)
