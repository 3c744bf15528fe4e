"""What unattn knows of each GPU architecture."""

import functools
import re
from typing import NamedTuple

from packaging.version import Version


class Ranges:
    """Architectures from a first to a last, both included. A last of None takes in all that are to come."""

    def __init__(self, *bounds: tuple[str, str | None]) -> None:
        self.bounds = bounds

    def __contains__(self, arch: object) -> bool:
        maker, number = _place(str(arch))
        return any(
            maker == _place(first)[0] and _place(first)[1] <= number and (last is None or number <= _place(last)[1])
            for first, last in self.bounds
        )


@functools.cache
def _place(arch: str) -> tuple[str, int]:
    """AMD's last digits are hexadecimal, and NVIDIA's keep their order if read that way."""
    match = re.fullmatch(r"(sm|gfx)([0-9a-f]+)", arch)
    return (match[1], int(match[2], 16)) if match else ("", 0)


# The GPUs that kernels are written for. These test ranges too, so a new member of a family needs no entry.
FROM_MAXWELL = Ranges(("sm50", None))
FROM_AMPERE = Ranges(("sm80", None))
HOPPER = Ranges(("sm90", "sm90"))
BLACKWELL_DC = Ranges(("sm100", "sm103"))
HOPPER_AND_SM10X = Ranges(("sm90", "sm109"))
SM10X = Ranges(("sm100", "sm109"))
SM10X_AND_SM11X = Ranges(("sm100", "sm119"))
BLACKWELL_RTX = Ranges(("sm120", "sm129"))
MI300_AND_MI355 = Ranges(("gfx942", "gfx950"))
ROCM = Ranges(("gfx90a", "gfx90a"), ("gfx942", "gfx9ff"), ("gfx1100", None))


class Architecture(NamedTuple):
    first: str
    last: str
    examples: str
    oldest_triton: str | None  # an older one may abort the process; 3.5 comes with the oldest torch that we take
    tiles: str | None  # the family of our Triton kernels' tiles, if they run there
    shared_kib: int  # that one program may use
    order: tuple[str, ...]  # in which `auto` tries the backends
    dropped_in_triton: str | None = None

    def why_unknown_to(self, triton_version: str) -> str | None:
        if self.oldest_triton is None:
            return "is not known to compile for this GPU"
        if Version(triton_version).release < Version(self.oldest_triton).release:
            return f"needs Triton {self.oldest_triton} or later on this GPU, not {triton_version}"
        if self.dropped_in_triton and Version(triton_version).release >= Version(self.dropped_in_triton).release:
            return f"needs a Triton before {self.dropped_in_triton} on this GPU, not {triton_version}"
        return None


# Our Triton tiles have been timed only on Hopper. Elsewhere they follow the kernels that others have tuned.
_TORCH_FIRST = ("sdpa", "cudnn", "flash4", "flash2", "natten")
_AMPERE = ("flash2", "sdpa", "cudnn", "natten", "triton")
_HOPPER = ("hopper", "flash3", "flash4", "triton", "cudnn", "flash2", "sdpa", "natten")
_BLACKWELL = ("flash4", "cudnn", "natten", "flash2", "sdpa", "triton")
_RTX = ("flash2", "sdpa", "cudnn", "flash4", "natten", "triton")
_INSTINCT = ("aiter", "flash2", "sdpa", "triton")
_OTHER_AMD = ("flash2", "sdpa", "triton")

TABLE = (
    Architecture("sm70", "sm75", "V100, T4", "3.5", None, 64, ("sdpa",)),
    Architecture("sm80", "sm80", "A100", "3.5", "ampere", 163, _AMPERE),
    Architecture("sm86", "sm87", "RTX 3090, Orin", "3.5", "rtx", 99, _AMPERE),
    Architecture("sm89", "sm89", "RTX 4090, L40", "3.5", "rtx", 99, _AMPERE),
    Architecture("sm90", "sm90", "H100, H200", "3.5", "hopper", 227, _HOPPER),
    Architecture("sm100", "sm100", "B200", "3.5", "blackwell", 227, _BLACKWELL),
    Architecture("sm103", "sm103", "B300", "3.6", "blackwell", 227, _BLACKWELL),
    Architecture("sm107", "sm107", "Rubin", "3.9", "blackwell", 227, _BLACKWELL),  # 3.8's ptxas lacks it
    Architecture("sm110", "sm110", "Thor", "3.7", "rtx", 99, _BLACKWELL),
    Architecture("sm120", "sm120", "RTX 5090", "3.5", "rtx", 99, _RTX),
    Architecture("sm121", "sm121", "DGX Spark", "3.6", "rtx", 99, _RTX),
    Architecture("gfx908", "gfx90a", "MI100, MI250X", "3.5", "amd", 64, _OTHER_AMD),
    Architecture("gfx942", "gfx942", "MI300X", "3.5", "amd", 64, _INSTINCT),
    Architecture("gfx950", "gfx950", "MI355X", "3.5", "amd", 160, _INSTINCT),
    Architecture("gfx1030", "gfx1036", "RX 6900 XT", "3.5", "radeon", 64, ("triton",), dropped_in_triton="3.9"),
    Architecture("gfx1100", "gfx1103", "RX 7900 XTX", "3.5", "radeon", 64, _OTHER_AMD),
    Architecture("gfx1150", "gfx1153", "Ryzen AI Max", "3.5", "radeon", 64, _OTHER_AMD),
    Architecture("gfx1200", "gfx1201", "RX 9070 XT", "3.5", "radeon", 64, _OTHER_AMD),
)
UNKNOWN = Architecture("", "", "any other", None, None, 64, _TORCH_FIRST)


@functools.cache
def architecture_of(arch: str) -> Architecture:
    return next((each for each in TABLE if arch in Ranges((each.first, each.last))), UNKNOWN)
