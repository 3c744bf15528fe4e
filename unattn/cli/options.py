"""The options that several subcommands share."""

import argparse
from pathlib import Path

import torch

from unattn.bench.workloads import DTYPES, PASSES, STANDARD_FILE, Workload, load_workloads, read_workload
from unattn.device import Device, describe_device

_SHAPE = ("batch", "seq_q", "seq_kv", "lens_q", "heads", "heads_kv", "dim", "dim_v", "causal", "window")


class UsageError(Exception):
    pass


def read_device(arguments: argparse.Namespace) -> Device:
    try:
        return describe_device(arguments.device)
    except (ValueError, RuntimeError, AssertionError) as error:  # torch asserts that a GPU's index exists
        raise UsageError(f"--device {arguments.device}: {error}") from error


def take_device(arguments: argparse.Namespace) -> torch.device:
    """The device, once it has shown that it can hold data. A GPU becomes the current one."""
    name = arguments.device or read_device(arguments).type
    try:
        trial = torch.zeros(1, device=name)
        trial.cpu()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise UsageError(f"--device {name}: {str(error).splitlines()[0]}") from error
    if trial.is_cuda:
        torch.cuda.set_device(trial.device)
    return trial.device


def add_workload_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "-p",
        "--passes",
        nargs="+",
        default=PASSES,
        choices=PASSES,
        help="train is forward and backward (default: both)",
    )
    add("--dtype", choices=DTYPES, help="default: bfloat16 on a GPU, else float32")
    add = parser.add_argument_group("listed workloads", "With no shape, a GPU runs all the standard ones.").add_argument
    add("-w", "--workloads", nargs="+", metavar="NAME", help='names, groups such as "masks" and "options", or patterns')
    add("--file", type=Path, help="a JSON list of workloads, in place of the standard ones")
    add = parser.add_argument_group("one shape", "It needs --seq or --lens, --heads and --dim.").add_argument
    add("--batch", type=int, help="default: 1")
    add("--seq", type=int, dest="seq_q", metavar="N", help="queries in each row")
    add("--seq-kv", type=int, metavar="N", help="keys in each row (default: --seq)")
    add("--lens", type=int, nargs="+", dest="lens_q", metavar="N", help="the lengths of packed sequences")
    add("--heads", type=int)
    add("--heads-kv", type=int, help="default: --heads")
    add("--dim", type=int)
    add("--dim-v", type=int, help="default: --dim")
    add("--causal", action="store_true", default=None, help="aligned bottom-right")
    add("--window", type=int, nargs=2, metavar=("LEFT", "RIGHT"), help="-1 is unbounded")


def read_workloads(arguments: argparse.Namespace, device: torch.device) -> list[Workload]:
    shape = {name: value for name in _SHAPE if (value := getattr(arguments, name)) is not None}
    is_listed = arguments.workloads or arguments.file
    if shape and is_listed:
        raise UsageError("give either a shape or listed workloads, not both")
    if device.type not in ("cpu", "cuda"):
        raise UsageError(f"--device must be a CPU or a GPU of type cuda, got {device}")
    if not (shape or is_listed or device.type == "cuda"):
        raise UsageError(
            "the standard workloads take hours on a CPU; give a shape, as in --seq 1024 --heads 8 --dim 64"
        )
    file = arguments.file or STANDARD_FILE
    try:
        listed = [] if shape else load_workloads(arguments.workloads or ["*"], file)
        workloads = listed or [read_workload({"name": "shape"} | shape)]
    except (OSError, ValueError) as error:
        raise UsageError(f"{arguments.file}: {error}" if arguments.file else str(error)) from error
    if not any(workload.passes_among(arguments.passes) for workload in workloads):
        raise UsageError("--passes asks only for train, and none of these workloads has a backward pass")
    return workloads


def read_dtype(arguments: argparse.Namespace, device: torch.device) -> torch.dtype:
    return getattr(torch, arguments.dtype or ("bfloat16" if device.type == "cuda" else "float32"))
