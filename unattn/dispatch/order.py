"""The order in which `auto` tries the built-in backends on each architecture, unless it is tuned."""

from collections.abc import Iterable

from unattn.backends import Backend
from unattn.device import AMPERE_AND_ADA, BLACKWELL_DC, BLACKWELL_RTX, HOPPER, MI300_AND_MI355, Device

_ORDERS = {
    HOPPER: ("hopper", "flash3", "flash4", "triton", "cudnn", "flash2", "sdpa", "natten"),
    BLACKWELL_DC: ("flash4", "cudnn", "natten", "triton", "flash2", "sdpa"),
    AMPERE_AND_ADA: ("flash2", "triton", "sdpa", "cudnn", "natten"),
    BLACKWELL_RTX: ("flash2", "triton", "sdpa", "cudnn", "flash4", "natten"),
    MI300_AND_MI355: ("aiter", "flash2", "triton", "sdpa"),
}
_ELSEWHERE = ("hopper", "triton", "flash4", "flash3", "flash2", "cudnn", "aiter", "sdpa", "natten", "math")


def in_order(backends: Iterable[Backend], device: Device, neighborhood: bool = False) -> list[Backend]:
    """Those that no order names come first. Kernels that share a name keep their places."""
    own = next((names for architectures, names in _ORDERS.items() if device.arch in architectures), ())
    natten_first = neighborhood and device.arch not in HOPPER  # there, triton measures faster
    names = (*["natten"] * natten_first, *own, *_ELSEWHERE)
    return sorted(backends, key=lambda backend: names.index(backend.name) if backend.name in names else -1)
