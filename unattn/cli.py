"""The `unattn` command."""

import argparse
import importlib.metadata
import platform
from collections.abc import Sequence

import torch
from rich.console import Console
from rich.table import Table
from rich.text import Text

from unattn.backends import Backend
from unattn.check import check_backends
from unattn.device import Device, describe_device
from unattn.dispatch import registry
from unattn.dispatch.order import in_order


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("unattn", description="One attention call for PyTorch.")
    commands = parser.add_subparsers(dest="command", required=True)
    summary = "show the device, each backend's version, and why any is unusable"
    info = commands.add_parser("info", help=summary, description=summary)
    summary = "compare every usable backend with float64, and exit with 1 if any is wrong or crashes"
    check = commands.add_parser("check", help=summary, description=summary)
    check.add_argument("--backend", action="append", help="check only this backend (repeatable)")
    for command in (info, check):
        command.add_argument("--device", help="such as cpu or cuda:1 (default: the current GPU, else the CPU)")
    arguments = parser.parse_args(argv)
    try:
        device = describe_device(arguments.device)
    except (ValueError, RuntimeError, AssertionError) as error:  # torch asserts that a GPU's index exists
        commands.choices[arguments.command].error(f"--device {arguments.device}: {error}")
    if arguments.command == "info":
        print_info(device)
        return

    usable = [backend for backend in registry.all_backends() if not registry.why_unusable(backend, device)]
    names = list(dict.fromkeys(backend.name for backend in usable))
    if unusable := [name for name in arguments.backend or () if name not in names]:
        check.error(f"--backend must be one of {names} on {device}, got {unusable}; `unattn info` says why")
    try:
        trial = torch.zeros(1, device=arguments.device or device.type)
        trial.cpu()  # a device that torch can name may still hold no data
    except (RuntimeError, AssertionError, ImportError) as error:
        check.error(f"--device {arguments.device or device.type}: {str(error).splitlines()[0]}")
    if not check_backends(
        [backend for backend in usable if backend.name in (arguments.backend or names)], trial.device
    ):
        raise SystemExit(1)


def print_info(device: Device) -> None:
    toolkit = f"ROCm {torch.version.hip}" if torch.version.hip else torch.version.cuda and f"CUDA {torch.version.cuda}"
    versions = [
        f"unattn {_own_version()}",
        f"torch {torch.__version__}",
        toolkit,
        f"Python {platform.python_version()}",
    ]
    console = Console(markup=False, highlight=False)
    console.print(", ".join(filter(None, versions)))
    console.print(f"device: {device}")
    if registry.default_backend != "auto":
        console.print(f"UNATTN_BACKEND makes auto mean {registry.default_backend}")

    table = Table("backend", "version", "status", box=None, pad_edge=False)
    table.columns[2].overflow = "fold"  # an install command must not be cut short
    names = dict.fromkeys(backend.name for backend in in_order(registry.all_backends(), device))
    for backend in (kernel for name in names for kernel in registry.relevant_kernels(name, device)):
        reason = registry.why_unusable(backend, device)
        usable = "usable when named, since it is approximate" if backend.approximate else "usable"
        is_alone = len(registry.relevant_kernels(backend.name, device)) == 1
        name = backend.name if is_alone else registry.label_of(backend)
        table.add_row(Text(name), Text(_version(backend)), Text(reason or usable, "yellow" if reason else "green"))
    console.print()
    console.print(table)


def _own_version() -> str:
    try:
        return importlib.metadata.version("unattn")
    except importlib.metadata.PackageNotFoundError:
        return "(not installed)"


def _version(backend: Backend) -> str:
    try:
        return backend.version() or "-"
    except (Exception, SystemExit):  # a broken install can raise anything, and its status says what
        return "-"
