"""compare every usable backend with float64, and exit with 1 if any is wrong or crashes"""

import argparse
import collections
import re
from collections.abc import Sequence

import torch
from rich.console import Console
from rich.table import Table

from unattn.backends import Backend
from unattn.cli.options import UsageError, take_device
from unattn.cli.report import Report, add_report_argument
from unattn.device import describe_device
from unattn.dispatch.checks.accuracy import QUANTITIES, Measurement, measure, takes
from unattn.dispatch.checks.samples import Operands, name_of, operands_of, samples_of_every_feature, samples_with
from unattn.dispatch.progress import progress_bar
from unattn.dispatch.registry import all_backends, label_of, why_unusable
from unattn.problem import Problem

_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
_MAIN_DIM = 64
_OTHER_DIMS = ((40, 40), (128, 128), (192, 128), (256, 256))
_REPORTED_FAULTS = 3  # for each row

_Results = dict[tuple[Backend, Operands], list[Measurement]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--backend", action="append", help="check only this backend (repeatable)")
    add_report_argument(parser)


def run(arguments: argparse.Namespace) -> bool:
    device = take_device(arguments)
    described = describe_device(device)
    usable = [backend for backend in all_backends() if not why_unusable(backend, described)]
    names = list(dict.fromkeys(backend.name for backend in usable))
    if unusable := [name for name in arguments.backend or () if name not in names]:
        raise UsageError(f"--backend must be one of {names} on {described}, got {unusable}; `unattn info` says why")
    report = arguments.report and Report(arguments.report, described)
    return _check([backend for backend in usable if backend.name in (arguments.backend or names)], device, report)


def _check(backends: Sequence[Backend], device: torch.device, report: Report | None) -> bool:
    """Prints the errors, and returns whether something ran and all of it was right."""
    console = Console(markup=False, highlight=False)
    console.print(f"device: {describe_device(device)}")
    results = _measure_all(backends, device)
    if report:
        report.write("check", sorted(_summary(*subject, measurements) for subject, measurements in results.items()))
    console.print(_table(backends, results))
    faults = [
        f"{label_of(backend)}, {operands}: {each.fault}"
        for (backend, operands), measurements in results.items()
        for each in measurements
        if each.fault
    ]
    console.print("Each figure is the worst over the calls: the relative error in norm, or the LSE's RMS error.")
    for fault in faults:
        console.print(fault, style="red", soft_wrap=True)
    passes = sum(map(len, results.values()))
    console.print(f"{len(faults)} of {passes} passes failed." if passes else "Nothing was checked.")
    return passes > 0 and not faults


def _samples(device: torch.device) -> list[Problem]:
    """Every feature at one head dim, and only plain calls elsewhere, since each may cost a compilation."""
    main = [Operands(dtype, dtype, dtype, _MAIN_DIM, _MAIN_DIM) for dtype in _DTYPES]
    others = [Operands(dtype, dtype, dtype, *dims) for dtype in _DTYPES for dims in _OTHER_DIMS]
    float8 = torch.float8_e4m3fn
    samples = [sample for operands in main for sample in samples_of_every_feature(device, operands)]
    for operands in (*main, *others, Operands(float8, float8, float8, 128, 128)):
        samples += samples_with(device, operands) + samples_with(device, operands, "causal", "gqa")
    return list(dict.fromkeys(samples))


def _measure_all(backends: Sequence[Backend], device: torch.device) -> _Results:
    described = describe_device(device)
    runs = [
        (backend, operands_of(sample), sample, backward)
        for sample in _samples(device)
        for backend in backends
        for backward in (False, True)
        if takes(backend, sample, described, backward)
    ]
    results: _Results = collections.defaultdict(list)
    with progress_bar() as progress:
        task = progress.add_task("", total=len(runs))
        for backend, operands, sample, backward in runs:
            # Drawn before the kernel runs, so that one that kills the process leaves its name on the screen.
            progress.update(task, description=f"{label_of(backend)}, {operands}, {name_of(sample)}", refresh=True)
            try:
                results[backend, operands].append(measure(backend, sample, backward))
            except RuntimeError as error:  # the only one that it lets through
                results[backend, operands].append(Measurement({}, f"{name_of(sample)} ran out of memory: {error}"))
            progress.advance(task)
    return results


def _table(backends: Sequence[Backend], results: _Results) -> Table:
    table = Table("backend", "dtype x head dim", *QUANTITIES, "result", box=None, pad_edge=False)
    for backend in backends:
        rows = sorted((operands for each, operands in results if each is backend), key=lambda x: (str(x.dtype), x.dim))
        for operands in rows:
            worst, verdict = _judge(results[backend, operands])
            table.add_row(label_of(backend), str(operands), *worst, verdict, style=None if verdict == "ok" else "red")
        if not rows:
            table.add_row(label_of(backend), "takes no call", *"-" * len(QUANTITIES), "skipped", style="yellow")
    return table


def _judge(measurements: list[Measurement]) -> tuple[list[str], str]:
    """The worst error of each quantity, and the verdict."""
    errors = ([each.errors[name] for each in measurements if name in each.errors] for name in QUANTITIES)
    faulty = [each for each in measurements if each.fault]
    verdict = "ok" if not faulty else "wrong" if all(each.errors for each in faulty) else "crashed"
    return [f"{max(each):.0e}" if each else "-" for each in errors], verdict


def _summary(backend: Backend, operands: Operands, measurements: list[Measurement]) -> str:
    worst, verdict = _judge(measurements)
    errors = [f"{name} {error}" for name, error in zip(QUANTITIES, worst, strict=True) if error != "-"]
    # An exception keeps only its type.
    faults = [re.sub(r"(?s)(raised \w*|ran out of memory).*", r"\1", x.fault) for x in measurements if x.fault]
    counted = [f"{len(faults)} of {len(measurements)} passes failed"] if faults else []
    return "; ".join(
        [f"{label_of(backend)}, {operands}: {', '.join([verdict, *errors])}", *counted, *faults[:_REPORTED_FAULTS]]
    )
