"""Checks the arguments that shape the scores: the band, the mask, slopes, sinks and descales."""

import enum
import math
import numbers
from typing import Any

import torch
from torch import Tensor

from unattn.frontend.sequences import Split
from unattn.frontend.tensors import FLOATS, check_tensor
from unattn.problem import FLOAT8, UNBOUNDED, lse_dtype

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


def read_factor(name: str, factor: Any, lowest: float = -math.inf) -> float:
    """The scale or the softcap."""
    factor = read_number(name, factor, lowest)
    if factor != 0 and not 1e-18 <= abs(factor) <= 1e18:  # kernels hold both, and their ratio, in float32
        raise ValueError(f"{name} must be 0, or between 1e-18 and 1e18 in size, got {factor}")
    return factor


def read_band(is_causal: bool, window_size: Any) -> tuple[int, int]:
    if window_size is None:
        return UNBOUNDED, 0 if is_causal else UNBOUNDED
    if not isinstance(window_size, (tuple, list)) or len(window_size) != 2:
        raise TypeError(f"window_size must be a pair (left, right), got {window_size!r}")
    left, right = _read_reach(window_size[0], window_size), _read_reach(window_size[1], window_size)
    return left, 0 if is_causal else right


def _read_reach(reach: Any, window_size: Any) -> int:
    if reach is None:
        return UNBOUNDED
    if isinstance(reach, bool) or not isinstance(reach, (int, numbers.Integral)):
        raise TypeError(f"window_size must hold integers or None, got {window_size!r}")
    if reach < UNBOUNDED:
        raise ValueError(f"window_size must hold numbers of keys, or -1 or None for no bound, got {window_size!r}")
    return min(int(reach), _FARTHEST)


def read_alignment(causal_type: Any, matters: bool, split: Split, query: Tensor, key: Tensor) -> str:
    """The `alignment` of Options. It `matters` with is_causal, a window or ALiBi."""
    named = causal_type.value if isinstance(causal_type, CausalType) else causal_type
    if named is not None and not (isinstance(named, str) and named in ("top_left", "bottom_right", "dont_care")):
        raise ValueError(
            f"causal_type must be a CausalType, 'top_left', 'bottom_right', 'dont_care' or None, got {causal_type!r}"
        )
    if split.equal_lengths:
        return "equal"
    if not matters:
        return "top_left"
    is_dense = all(tensor is None for tensor in split.tensors)
    if named is None or (named == "dont_care" and is_dense):
        lengths = f"there are {query.shape[1]} queries and {key.shape[1]} keys" if is_dense else "they may differ here"
        raise ValueError(
            f"causal_type={causal_type!r} needs equal lengths, but {lengths}. Choose CausalType.TopLeft (the first "
            "query is level with the first key) or CausalType.BottomRight (the last with the last, as in decoding)"
        )
    return named


def read_mask(mask: Any, split: Split, query: Tensor, key: Tensor) -> Tensor:
    check_tensor("attn_mask", mask, query.device)
    if mask.dtype != torch.bool and mask.dtype not in FLOATS:
        raise TypeError(f"attn_mask must be bool (True is visible) or a float (it is added), got {mask.dtype}")
    full = (split.sequences, query.shape[2], query.shape[1], key.shape[1])
    viewed = mask[(None,) * (4 - mask.ndim)] if mask.ndim < 4 else mask
    fixed_axes = 2 if split.by_position else 4
    if mask.ndim > 4 or not _broadcasts(viewed.shape[:fixed_axes], full[:fixed_axes]):
        expected = (*full[:2], "longest Q", "longest KV") if split.by_position else full
        raise ValueError(f"attn_mask must broadcast to [B, H, Sq, Skv] = {expected}, got shape {tuple(mask.shape)}")
    if viewed.stride(2) == 0 and viewed.shape[2] > 1 and not viewed.requires_grad:
        return viewed[:, :, :1]  # an expanded key mask, which a kernel would otherwise copy out in full
    return viewed


def read_slopes(slopes: Any, sequences: int, query: Tensor) -> Tensor:
    heads = query.shape[2]
    _check_floats("alibi_slopes", slopes, query.device)
    if slopes.ndim not in (1, 2) or slopes.shape[-1] != heads or not _broadcasts(slopes.shape, (sequences, heads)):
        raise ValueError(
            f"alibi_slopes must be [H] = ({heads},) or [B, H] = {(sequences, heads)}, got shape {tuple(slopes.shape)}"
        )
    if slopes.requires_grad and torch.is_grad_enabled():
        raise ValueError("alibi_slopes gets no gradient but requires one; detach it, or learn a float attn_mask")
    return slopes.to(lse_dtype(query.dtype)).expand(sequences, heads)


def read_sinks(sinks: Any, query: Tensor) -> Tensor:
    _check_floats("sinks", sinks, query.device)
    if sinks.ndim != 1 or sinks.shape[0] != query.shape[2]:
        raise ValueError(f"sinks must be [H] = ({query.shape[2]},), got shape {tuple(sinks.shape)}")
    return sinks.to(lse_dtype(query.dtype))


def read_descales(descale: Any, sequences: int, key: Tensor) -> tuple[Tensor | None, ...]:
    if not isinstance(descale, (tuple, list)) or len(descale) != 3:
        raise TypeError(f"descale must be a triple (q, k, v), got {descale!r}")
    if key.dtype not in FLOAT8 and any(entry is not None for entry in descale):
        raise ValueError(f"descale is for float8 keys and values, got {key.dtype}")
    shape = (sequences, key.shape[2])
    return tuple(_read_descale(f"descale[{index}]", entry, shape, key.device) for index, entry in enumerate(descale))


def _read_descale(name: str, descale: Any, shape: tuple[int, int], device: torch.device) -> Tensor | None:
    if descale is None:
        return None
    if not isinstance(descale, Tensor):
        return torch.full((), read_number(name, descale), dtype=torch.float32, device=device).expand(shape)
    _check_floats(name, descale, device)
    if not _broadcasts(descale.shape, shape):
        raise ValueError(f"{name} must broadcast to [sequences, Hkv] = {shape}, got shape {tuple(descale.shape)}")
    if descale.requires_grad and torch.is_grad_enabled():
        raise ValueError(f"{name} gets no gradient but requires one; detach it")
    return descale.float().expand(shape)


def _check_floats(name: str, tensor: Any, device: torch.device) -> None:
    check_tensor(name, tensor, device)
    if not tensor.is_floating_point():
        raise TypeError(f"{name} must have a float dtype, got {tensor.dtype}")


def _broadcasts(shape: tuple[int, ...], full: tuple[int, ...]) -> bool:
    # A loop, because torch 2.9 cannot trace all() over symbolic sizes.
    for axis in range(1, min(len(shape), len(full)) + 1):
        if shape[-axis] != full[-axis] and shape[-axis] != 1:
            return False
    return len(shape) <= len(full)
