"""A device as a plain value, so that selection for any GPU can be tested on a CPU."""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from unattn import _torch
from unattn.architectures import BLACKWELL_DC, HOPPER

DeviceLike = torch.device | str | int | None


class Device(NamedTuple):
    type: str  # torch's device type; "cuda" covers ROCm too
    vendor: str = ""  # "nvidia", "amd", or empty
    arch: str = ""  # "sm90", "gfx942", or empty
    name: str = ""
    multiprocessors: int = 0

    @property
    def capability(self) -> int:
        """NVIDIA's compute capability as one number (90 on an H100), and 0 on anything else."""
        return int(self.arch.removeprefix("sm")) if self.vendor == "nvidia" else 0

    def __str__(self) -> str:
        return f"{self.name} ({self.arch})" if self.name else self.type


def describe_device(device: DeviceLike = None) -> Device:
    """Describe `device`, by default the current GPU, or the CPU where there is none."""
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    if isinstance(device, int):
        device = f"cuda:{device}"
    device = torch.device(device)
    if device.type != "cuda":
        return Device(device.type)
    if not torch.cuda.is_available():
        raise ValueError(f"device is {device}, but torch finds no GPU")
    return _describe_gpu(torch.cuda.current_device() if device.index is None else device.index)


@functools.cache
def _describe_gpu(index: int) -> Device:
    gpu = torch.cuda.get_device_properties(index)
    if torch.version.hip:
        vendor, arch = "amd", gpu.gcnArchName.partition(":")[0]
    else:
        vendor, arch = "nvidia", f"sm{gpu.major}{gpu.minor}"
    return Device("cuda", vendor, arch, gpu.name, gpu.multi_processor_count)


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def allocate(device: torch.device, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """`torch.empty_strided` for our kernels, in a third of the host's time on the current GPU."""
    index = device.index
    if index is not None and index == _torch.current_gpu():
        return _torch.empty_on_current_gpu(shape, strides, dtype)
    return torch.empty_strided(shape, strides, dtype=dtype, device=device)


def allocate_contiguous(device: torch.device, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return allocate(device, *contiguous_memory(shape), dtype)


@functools.lru_cache(maxsize=256)
def contiguous_memory(shape: tuple[int, ...]) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The shape and strides, as `allocate` takes them."""
    return tuple(shape), tuple([math.prod(shape[axis + 1 :]) for axis in range(len(shape))])


def _arch(device: DeviceLike) -> str:
    return describe_device(device).arch if torch.cuda.is_available() else ""


def is_hopper(device: DeviceLike = None) -> bool:
    """Whether `device` (default: the current GPU) is an H100, H200 or another Hopper GPU."""
    return _arch(device) in HOPPER


def is_blackwell_dc(device: DeviceLike = None) -> bool:
    """Whether `device` (default: the current GPU) is a data-centre Blackwell, such as a B200 or B300."""
    return _arch(device) in BLACKWELL_DC


def is_mi355x(device: DeviceLike = None) -> bool:
    """Whether `device` (default: the current GPU) has the MI355X's architecture, gfx950."""
    return _arch(device) == "gfx950"
