"""Checks the arguments that are not tensors. Each reader takes the argument's name and value."""

import enum
import math
import numbers
from typing import Any

import torch
from torch import Tensor

UNBOUNDED = -1
LAYOUTS = ("bshd", "bhsd", "sbhd", "thd")  # a letter for each axis
_FARTHEST = 2**31 - 1


class CausalType(enum.Enum):
    """Where the diagonal lies when a sequence's queries and keys differ in number."""

    TopLeft = "top_left"  # the first query is level with the first key
    BottomRight = "bottom_right"  # the last query is level with the last key, as when decoding with a cache
    DontCare = "dont_care"  # a promise that they never differ


def read_flag(name: str, flag: Any) -> bool:
    is_bool = isinstance(flag, (bool, torch.SymBool))
    if not is_bool and (isinstance(flag, Tensor) or getattr(flag, "ndim", 0) > 0 or flag not in (0, 1)):
        raise TypeError(f"{name} must be True or False, got {flag!r}")
    return True if flag else False  # noqa: SIM210 (when traced, bool() would leave it symbolic)


def read_number(name: str, number: Any, lowest: float = -math.inf, highest: float = math.inf) -> float:
    if type(number) is not float:
        if isinstance(number, bool) or not isinstance(number, (numbers.Real, torch.SymFloat)):
            raise TypeError(f"{name} must be a number, got {number!r}")
        number = float(number)
    if not (lowest <= number <= highest and -math.inf < number < math.inf):
        raise ValueError(f"{name} must be finite and lie in [{lowest}, {highest}], got {number}")
    return number


def read_scale(name: str, scale: Any) -> float | None:
    return None if scale is None else _read_factor(name, scale, -math.inf)


def read_softcap(name: str, softcap: Any) -> float:
    return 0.0 if softcap is None else _read_factor(name, softcap, 0)


def _read_factor(name: str, factor: Any, lowest: float) -> float:
    factor = read_number(name, factor, lowest)
    if factor != 0 and not 1e-18 <= abs(factor) <= 1e18:  # kernels hold both, and their ratio, in float32
        raise ValueError(f"{name} must be 0, or between 1e-18 and 1e18 in size, got {factor}")
    return factor


def read_probability(name: str, probability: Any) -> float:
    return read_number(name, probability, 0, 1)


def read_optional_flag(name: str, flag: Any) -> bool | None:
    return None if flag is None else read_flag(name, flag)


def read_bound(name: str, bound: Any) -> int | None:
    if bound is None:
        return None
    if isinstance(bound, bool) or not isinstance(bound, (int, torch.SymInt, numbers.Integral)):
        raise TypeError(f"{name} must be an int or None, got {bound!r}")
    if bound < 0:
        raise ValueError(f"{name} must not be negative, got {bound}")
    return bound if isinstance(bound, (int, torch.SymInt)) else int(bound)  # type: ignore[return-value]


def read_window(name: str, window: Any) -> tuple[int, int]:
    if window is None:
        return UNBOUNDED, UNBOUNDED
    if not isinstance(window, (tuple, list)) or len(window) != 2:
        raise TypeError(f"{name} must be a pair (left, right), got {window!r}")
    return _read_reach(name, window[0], window), _read_reach(name, window[1], window)


def _read_reach(name: str, reach: Any, window: Any) -> int:
    if reach is None:
        return UNBOUNDED
    if isinstance(reach, bool) or not isinstance(reach, (int, numbers.Integral)):
        raise TypeError(f"{name} must hold integers or None, got {window!r}")
    if reach < UNBOUNDED:
        raise ValueError(f"{name} must hold numbers of keys, or -1 or None for no bound, got {window!r}")
    return min(int(reach), _FARTHEST)


def read_alignment(name: str, causal_type: Any) -> str:
    named = causal_type.value if isinstance(causal_type, CausalType) else causal_type
    if named is not None and not (isinstance(named, str) and named in ("top_left", "bottom_right", "dont_care")):
        raise ValueError(
            f"{name} must be a CausalType, 'top_left', 'bottom_right', 'dont_care' or None, got {causal_type!r}"
        )
    return "unnamed" if named is None else named


def read_layout(name: str, layout: Any) -> str:
    if not isinstance(layout, str) or layout not in LAYOUTS:
        raise ValueError(f"{name} must be one of {list(LAYOUTS)}, got {layout!r}")
    return layout


def read_backend(name: str, backend: Any) -> str:
    if backend is not None and not isinstance(backend, str):
        raise TypeError(f"{name} must be a name, 'auto' or None, got {backend!r}")
    return "auto" if backend is None else backend


def read_keywords(name: str, keywords: Any) -> str:
    """Python's text for a sorted tuple of pairs, since an op's schema has no dicts. Empty if there are none."""
    if keywords is None:
        return ""
    if not isinstance(keywords, dict) or not all(isinstance(k, str) and _is_literal(v) for k, v in keywords.items()):
        raise TypeError(f"{name} must be a dict of names to numbers, strings or tuples of them, got {keywords!r}")
    return _spell(tuple((key, keywords[key]) for key in sorted(keywords))) if keywords else ""


def _is_literal(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(_is_literal(item) for item in value)
    return value is None or (isinstance(value, (int, float, str)) and value == value)  # NaN is not a number


def _spell(value: Any) -> str:
    """repr() would give names for infinities, and for subclasses such as numpy's floats."""
    if isinstance(value, tuple):
        return "(" + "".join([_spell(item) + "," for item in value]) + ")"
    if isinstance(value, float):
        return repr(float(value)).replace("inf", "1e999")
    if value is None or type(value) in (bool, str):
        return repr(value)
    return str.__repr__(value) if isinstance(value, str) else repr(int(value))


def read_as_is(name: str, value: Any) -> Any:
    return value
