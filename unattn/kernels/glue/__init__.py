"""Small Triton kernels for the steps around attention. Each saves passes over memory, and torch can stand in for it."""

import functools
import os
import pkgutil
import warnings
from collections.abc import Callable

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake

from unattn.device import describe_device

_IS_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
_failed: set[str] = set()


def runs_on(device: torch.device) -> bool:
    return device.type == "cuda" or _IS_INTERPRETED


def early_launch(device: torch.device) -> dict[str, bool]:
    """Options for a kernel so short that its launch is the cost. From Hopper on, that overlaps the kernel before."""
    return {"IS_EARLY": True, "launch_pdl": True} if describe_device(device).capability >= 90 else {"IS_EARLY": False}


def try_kernel(name: str, first: Tensor, *arguments: object) -> bool:
    """Runs "module.function", if `first` is on a GPU. Returns whether it did."""
    if not runs_on(first.device) or name in _failed or is_fake(first):
        return False
    try:
        with torch.cuda.device_of(first):
            _function(name)(first, *arguments)
    except Exception as error:  # Triton needs a C compiler, which the attention kernel may have done without
        _failed.add(name)
        if not isinstance(error, ImportError):
            warnings.warn(f"unattn does without its {name} kernel, and is slower for it: {error!r}", stacklevel=2)
    return name not in _failed


@functools.cache
def _function(name: str) -> Callable[..., None]:
    return pkgutil.resolve_name(f"{__name__}.{name.replace('.', ':')}")
