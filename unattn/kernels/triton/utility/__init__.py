"""Small Triton kernels for the steps around attention. Each saves passes over memory, and torch can stand in for it."""

import functools
import pkgutil
import warnings
from collections.abc import Callable

import torch
from torch import Tensor

from unattn import _torch, env
from unattn.architectures import architecture_of
from unattn.device import describe_device
from unattn.errors import is_out_of_memory

_IS_INTERPRETED = env.interprets_triton()


@functools.cache
def runs_on(device: torch.device) -> bool:
    """Triton may abort the process on a GPU that it does not know, so trying is no way to find out."""
    if _IS_INTERPRETED or device.type != "cuda" or not torch.cuda.is_available():
        return _IS_INTERPRETED
    try:
        import triton

        return not architecture_of(describe_device(device).arch).why_unknown_to(triton.__version__)
    except Exception:  # a broken install can raise anything
        return False


def early_launch(device: torch.device) -> dict[str, bool]:
    """Options for a kernel so short that its launch is the cost. From Hopper on, that overlaps the kernel before."""
    return {"IS_EARLY": True, "launch_pdl": True} if describe_device(device).capability >= 90 else {"IS_EARLY": False}


class OptionalKernel:
    """A function of one of these modules, which is imported with Triton at its first use."""

    def __init__(self, name: str) -> None:
        self.name, self.has_failed = name, False

    def __call__(self, first: Tensor, *arguments: object) -> bool:
        """Runs it, if `first` is on a GPU. Returns whether it did."""
        if not runs_on(first.device) or self.has_failed or _torch.is_fake(first):
            return False
        try:
            with torch.cuda.device_of(first):
                self._function(first, *arguments)
        except Exception as error:  # Triton needs a C compiler, which the attention kernel may have done without
            if is_out_of_memory(error):
                raise
            self.has_failed = True
            if not isinstance(error, ImportError):
                warnings.warn(
                    f"unattn does without its {self.name} kernel, and is slower for it: {error!r}", stacklevel=2
                )
        return not self.has_failed

    @functools.cached_property
    def _function(self) -> Callable[..., None]:
        return pkgutil.resolve_name(f"{__name__}.{self.name}")


try_clear = OptionalKernel("clear:clear")
try_measure_float8, try_narrow_to_float8 = OptionalKernel("float8:measure"), OptionalKernel("float8:narrow")
try_merge, try_unmerge = OptionalKernel("merge:merge"), OptionalKernel("merge:unmerge")
try_tabulate = OptionalKernel("blocks:tabulate")
try_ragged, try_drop_keyless = OptionalKernel("offsets:ragged"), OptionalKernel("offsets:drop_keyless")
