"""The order in which `auto` tries the built-in backends, unless it is tuned."""

from collections.abc import Iterable

from unattn.architectures import HOPPER, architecture_of
from unattn.backends import Backend
from unattn.device import Device
from unattn.dispatch.checks.samples import has_few_queries
from unattn.kernels.triton.variant import short_tile_of
from unattn.problem import Problem

_THE_REST = ("hopper", "triton", "flash4", "flash3", "flash2", "cudnn", "aiter", "sdpa", "natten", "math")


def in_order(backends: Iterable[Backend], device: Device, problem: Problem | None = None) -> list[Backend]:
    """Those that no order names come first. Kernels that share a name keep their places."""
    names = [*(architecture_of(device.arch).order if device.arch else ()), *_THE_REST]
    if problem and device.arch in HOPPER:  # there, triton has been timed
        if short_tile_of(problem):
            names.insert(0, "triton")
    elif problem:
        if problem.neighborhood:
            names.insert(0, "natten")
        elif has_few_queries(problem) and (problem.kv.form != "dense" or problem.mask):
            # Given lengths or a mask, torch's kernels neither split the keys nor share them among a group's heads.
            names.insert(names.index("sdpa"), "triton")
    return sorted(backends, key=lambda backend: names.index(backend.name) if backend.name in names else -1)
