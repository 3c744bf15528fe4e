"""check and time unattn beside other kernels, and exit with 1 if unattn fails"""

import argparse
import dataclasses
import importlib.util
import json
import sys
from pathlib import Path

import torch

from unattn.bench.contenders import PEERS, why_missing
from unattn.bench.measure import measure
from unattn.bench.report import Row, format_table
from unattn.bench.warm import warm_caches
from unattn.bench.workloads import Workload, make_case
from unattn.cli import options
from unattn.cli.options import UsageError
from unattn.cli.report import Report, add_report_argument
from unattn.compat.patching import counting
from unattn.device import describe_device
from unattn.dispatch.registry import all_backends, supported_backends
from unattn.timing import Effort


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, usual = parser.add_argument, Effort()
    names = f"unattn, unattn:BACKEND, {', '.join(PEERS)} (default: unattn and every peer that is installed)"
    add("-c", "--contenders", nargs="+", metavar="NAME", help=names)
    add("--json", type=Path, metavar="FILE", help="also write the measurements here, after each one")
    add("--chart", type=Path, metavar="FILE", help="draw the speed over the best peer, as .svg, .png or .pdf")
    add("--rounds", type=int, default=usual.rounds, help="turns that each contender takes (default: %(default)s)")
    add("--calls", type=int, default=usual.calls, help="calls in a turn, or fewer if slow (default: %(default)s)")
    add("--spin-ms", type=float, default=usual.spin_ms, help="a GPU's pause before each call (default: %(default)s)")
    add("--warm", type=int, default=0, metavar="PROCESSES", help="first fill the compile caches in parallel")
    add_report_argument(parser)
    options.add_workload_arguments(parser)


def run(arguments: argparse.Namespace) -> bool:
    device = options.take_device(arguments)
    workloads, dtype = options.read_workloads(arguments, device), options.read_dtype(arguments, device)
    contenders = _read_contenders(arguments.contenders, device)
    ours = [name for name in contenders if name not in PEERS]
    if counting.patched and ours != contenders:
        raise UsageError(
            "under patch() or `unattn run` the peers would be unattn's own stand-ins; run bench outside it"
        )
    _check_options(arguments, can_compare=0 < len(ours) < len(contenders))
    report = arguments.report and Report(arguments.report, describe_device(device))
    effort = Effort(arguments.rounds, arguments.calls, spin_ms=arguments.spin_ms)
    machine = {
        "device": str(describe_device(device)),
        "torch": str(torch.__version__),
        "dtype": str(dtype).removeprefix("torch."),
    }
    settings = machine | {"effort": {name: getattr(arguments, name) for name in ("rounds", "calls", "spin_ms")}}
    title = "{device}, torch {torch}, {dtype}".format(**machine)
    print(title, flush=True)
    if arguments.warm:
        warm_caches(workloads, contenders, arguments.passes, device, dtype, arguments.warm)

    rows: list[Row] = []
    summaries: list[str] = []
    try:
        for number, workload in enumerate(workloads, 1):
            for row in measure(make_case(workload, device, dtype), contenders, arguments.passes, effort):
                print(f"[{number}/{len(workloads)}] {row}", file=sys.stderr, flush=True)
                rows.append(row)
                if report:
                    summaries.append(_summary(workload, workload.dtype or machine["dtype"], row))
                    report.write("bench", summaries)
                if arguments.json:
                    arguments.json.write_text(json.dumps(settings | {"rows": list(map(dataclasses.asdict, rows))}))
    finally:  # a kernel's fault ends the process's use of the GPU, but what came before it stands
        for which in arguments.passes:
            if of_pass := [row for row in rows if row.which == which]:
                print(f"\n{format_table(of_pass, contenders)}")
    print("\nSpeed (x) is the best peer's time over one's own.")
    if arguments.chart:
        from unattn.bench.chart import draw_chart

        draw_chart(rows, ours[0], title, arguments.chart)
    own = [row.measurements[name] for row in rows for name in ours]
    return not any(each.failed for each in own) and (not own or any(each.microseconds for each in own))


def _summary(workload: Workload, dtype: str, row: Row) -> str:
    """By its shape, since a user's workload may be named anything. An exception keeps only its type."""
    options = ("causal", "window", "lens_q", "key_lens", "softcap", "sinks", "bias", "page_size", "fp8_cache")
    described = [
        "{batch} x {seq_q} over {seq_kv}, {heads}/{heads_kv} heads of {dim}/{dim_v}".format(**vars(workload)),
        *(
            name
            for name in (*options, "shared_prefix", "latent", "top_k", "learns_bias", "dropout")
            if getattr(workload, name)
        ),
        *([workload.mask["kind"]] if workload.mask else []),
    ]
    results = [
        dataclasses.replace(each, failed=each.failed and each.failed.partition(":")[0]).describe(name)
        for name, each in row.measurements.items()
        if not each.skipped
    ]
    return f"{', '.join(described)}, {dtype}, {row.which}: {', '.join(results)}"


def _read_contenders(names: list[str] | None, device: torch.device) -> list[str]:
    if names is None:
        return ["unattn", *(name for name in PEERS if not why_missing(name, device))]
    known = ["unattn", *PEERS, *dict.fromkeys(f"unattn:{backend.name}" for backend in all_backends())]
    for name in names:
        if name not in known:
            raise UsageError(f"--contenders must be among {known}, got {name!r}")
        backend = name.partition(":")[2]
        if backend and backend not in supported_backends(device):
            raise UsageError(f"--contenders {name}: it is not usable here; `unattn info` says why")
        if missing := why_missing(name, device):
            raise UsageError(f"--contenders {name}: {missing}")
    return list(dict.fromkeys(names))


def _check_options(arguments: argparse.Namespace, can_compare: bool) -> None:
    """Before the minutes of measuring, rather than after."""
    for name, least in (("rounds", 1), ("calls", 1), ("spin_ms", 0), ("warm", 0)):
        if not least <= (value := getattr(arguments, name)) < float("inf"):
            raise UsageError(f"--{name.replace('_', '-')} must be at least {least}, got {value}")
    if arguments.chart and arguments.chart.suffix.lower() not in (".svg", ".png", ".pdf"):
        raise UsageError(f"--chart must end in .svg, .png or .pdf, got {arguments.chart}")
    if arguments.chart and not can_compare:
        raise UsageError("--chart needs both unattn and a peer among the contenders")
    if arguments.chart and not importlib.util.find_spec("matplotlib"):
        raise UsageError("--chart needs matplotlib; install it with `pip install matplotlib`")
    if arguments.report and arguments.json and arguments.report.resolve() == arguments.json.resolve():
        raise UsageError(f"--json and --report must name different files, got {arguments.report} for both")
    for flag, path in (("--json", arguments.json), ("--chart", arguments.chart)):
        if path and arguments.file and path.resolve() == arguments.file.resolve():
            raise UsageError(f"{flag} would overwrite the workloads in {path}")
        try:
            if path:
                path.open("a").close()
        except OSError as error:
            raise UsageError(f"{flag} must name a file that can be written: {error}") from error
