"""show the device, each backend's version, and why any is unusable"""

import argparse
import os
import platform

import torch
from rich.console import Console
from rich.table import Table
from rich.text import Text

from unattn import env
from unattn.backends import Backend
from unattn.cli.options import read_device, take_device
from unattn.device import Device
from unattn.dispatch import failures, registry
from unattn.dispatch.autotune.file import default_path
from unattn.dispatch.checks.accuracy import takes
from unattn.dispatch.checks.samples import Operands, samples_with
from unattn.dispatch.order import in_order
from unattn.dispatch.routes import route_for
from unattn.version import __version__


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has none of its own."""


def run(arguments: argparse.Namespace) -> bool:
    device = read_device(arguments)
    versions = [
        f"unattn {__version__}",
        f"torch {torch.__version__}",
        toolkit(),
        f"Python {platform.python_version()}",
    ]
    console = Console(markup=False, highlight=False)
    console.print(", ".join(filter(None, versions)))
    console.print(f"device: {device}")
    if os.path.exists(default_path()):
        console.print(f"tuning file: {default_path()}", soft_wrap=True)
    elif env.tuning_file():
        console.print(f"UNATTN_TUNING_FILE is {default_path()}, which does not exist", soft_wrap=True)
    if registry.default_backend() != "auto":
        console.print(f"UNATTN_BACKEND makes auto mean {registry.default_backend()}")

    table = Table("backend", "version", "status", box=None, pad_edge=False)
    table.columns[2].overflow = "fold"  # an install command must not be cut short
    names = dict.fromkeys(backend.name for backend in in_order(registry.all_backends(), device))
    for backend in (kernel for name in names for kernel in registry.relevant_kernels(name, device)):
        reason = registry.why_unusable(backend, device) or _why_unprepared(backend, device, arguments)
        is_alone = len(registry.relevant_kernels(backend.name, device)) == 1
        name = backend.name if is_alone else registry.label_of(backend)
        table.add_row(
            Text(name),
            Text(registry.version_of(backend) or "-"),
            Text(reason or _how_usable(backend), "yellow" if reason else "green"),
        )
    console.print()
    console.print(table)
    return True


def _how_usable(backend: Backend) -> str:
    if fault := backend._why_only_when_named():
        return f"usable when named, since auto {fault}"
    return "usable when named, since it is approximate" if backend.approximate else "usable"


def _why_unprepared(backend: Backend, device: Device, arguments: argparse.Namespace) -> str | None:
    """Our kernels are compiled on first use, so only compiling one shows whether they can be."""
    if not backend._is_ours_for(device):
        return None
    sample = samples_with(take_device(arguments), Operands(torch.bfloat16, torch.bfloat16, torch.bfloat16, 64, 64))[0]
    if takes(backend, sample, device, backward=False):
        failures.prepare_route(route_for(backend, sample, False), device, False)
    return failures.last_failure(backend, device)


def toolkit() -> str | None:
    return f"ROCm {torch.version.hip}" if torch.version.hip else torch.version.cuda and f"CUDA {torch.version.cuda}"
