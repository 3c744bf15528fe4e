"""GPU time and peak memory of unattn and its peers, each checked against float32 and then timed in turns."""

import argparse
import dataclasses
import json
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

import unattn
from benchmarks.contenders import (
    PASSES,
    PEERS,
    CannotRun,
    Forward,
    make_call,
    make_forward,
    unattn_options,
    why_missing,
)
from benchmarks.reference import check, make_reference
from benchmarks.report import Measurement, Row, format_table
from benchmarks.timing import gpu_times, peak_memory
from benchmarks.warm import warm_caches
from benchmarks.workloads import DEFAULT_FILE, Case, load_workloads, make_case


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.gpu", description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("-w", "--workloads", nargs="+", default=["*"], help="names, groups or shell-style patterns")
    add("-c", "--contenders", nargs="+", default=["unattn", *PEERS], help="peers, unattn (auto) or unattn:BACKEND")
    add("-p", "--passes", nargs="+", default=PASSES, choices=PASSES, help="train is forward and backward")
    add("--file", type=Path, default=DEFAULT_FILE, help="where the workloads are listed")
    add("--dtype", default="bfloat16", choices=["bfloat16", "float16", "float32"], help="of the inputs")
    add("--rounds", type=int, default=3, help="turns that each contender takes")
    add("--calls", type=int, default=8, help="calls in a turn")
    add("--round-ms", type=float, default=25.0, help="a slow contender's turn is cut to about this")
    add("--spin-ms", type=float, default=1.0, help="how long the GPU idles before each call, at least")
    add("--no-check", action="store_true", help="time results without checking them")
    add("--warm", type=int, default=0, metavar="PROCESSES", help="first fill the compile caches in parallel")
    add("--json", type=Path, help="write the measurements here, after each one")
    arguments = parser.parse_args(argv)
    for name in arguments.contenders:
        if name not in PEERS and name.partition(":")[0] != "unattn":
            parser.error(f"a contender is unattn, unattn:BACKEND or one of {list(PEERS)}, got {name!r}")
    if not torch.cuda.is_available():
        parser.error("torch finds no GPU; try python -m benchmarks.cpu")
    return arguments


def main(argv: Sequence[str] | None = None) -> None:
    arguments, start = parse_arguments(argv), time.perf_counter()
    workloads, dtype = load_workloads(arguments.workloads, arguments.file), getattr(torch, arguments.dtype)
    machine = {"device": torch.cuda.get_device_name(), "torch": str(torch.__version__), "dtype": arguments.dtype}
    print(", ".join(machine.values()), flush=True)
    contenders = []
    for name in arguments.contenders:
        if missing := why_missing(name):
            print(f"{name} is left out: {missing}", flush=True)
        else:
            contenders.append(name)
    if arguments.warm:
        warm_caches(workloads, contenders, arguments.passes, dtype, arguments.warm)

    rows = []
    try:
        for workload in workloads:
            for row in measure(make_case(workload, "cuda", dtype), contenders, arguments):
                print(row, flush=True)
                rows.append(row)
                if arguments.json:
                    arguments.json.write_text(json.dumps(machine | {"rows": list(map(dataclasses.asdict, rows))}))
    finally:  # a kernel's fault ends the process's use of the GPU, but what came before it stands
        for which in arguments.passes:
            if of_pass := [row for row in rows if row.which == which]:
                print(f"\n{format_table(of_pass, contenders)}")
        print(f"\nSpeed (x) is the best peer's time over one's own. Took {time.perf_counter() - start:.0f} s.")


def measure(case: Case, contenders: Sequence[str], arguments: argparse.Namespace) -> Iterator[Row]:
    passes = [which for which in arguments.passes if which == "fwd" or case.workload.backward]
    reference = None if arguments.no_check else make_reference(case, gradients="train" in passes)
    forwards: dict[str, Forward] = {}
    for which in passes:
        row, calls = Row(case.workload.name, which, {name: Measurement() for name in contenders}), {}
        for name, measurement in row.measurements.items():
            try:
                forwards[name] = forwards.get(name) or make_forward(name, case)
                call = make_call(forwards[name], case, which == "train")
                if reference is None:
                    call()
                else:
                    measurement.error = check(call(), reference)
                measurement.peak_mib = peak_memory(call)
                torch.cuda.synchronize()
                measurement.backend = _chosen_backends(case, which == "train") if name == "unattn" else None
                calls[name] = call
            except CannotRun as error:
                measurement.skipped = str(error)
            except Exception as error:
                measurement.skipped = " ".join(f"{type(error).__name__}: {error}".split())
                print(f"{row.workload} {which}: {name} SKIPPED: {measurement.skipped[:300]}", flush=True)
        times = gpu_times(calls, arguments.rounds, arguments.calls, arguments.spin_ms, arguments.round_ms)
        for name, microseconds in times.items():
            row.measurements[name].microseconds = microseconds
        yield row


def _chosen_backends(case: Case, train: bool) -> str:
    with torch.set_grad_enabled(train):
        choice = unattn.explain(case.query, case.key, case.value, **unattn_options(case))
    return "+".join(dict.fromkeys(filter(None, (choice.backend, choice.backward_backend))))


if __name__ == "__main__":
    main()
