"""time the backends on your shapes and save the results for auto, and exit with 1 if they cannot be saved"""

import argparse
from pathlib import Path

from unattn.bench.contenders import make_call, make_forward
from unattn.bench.measure import chosen_backends
from unattn.bench.workloads import make_case
from unattn.cli import options
from unattn.dispatch.autotune import tuning
from unattn.dispatch.autotune.file import default_path, resolve
from unattn.dispatch.registry import use_backend


def add_arguments(parser: argparse.ArgumentParser) -> None:
    where = "the tuning file (default: UNATTN_TUNING_FILE, or else tuning.json in the cache directory)"
    parser.add_argument("-o", "--output", type=Path, metavar="FILE", help=where)
    options.add_workload_arguments(parser)


def run(arguments: argparse.Namespace) -> bool:
    device = options.take_device(arguments)
    workloads, dtype = options.read_workloads(arguments, device), options.read_dtype(arguments, device)
    if (path := resolve(arguments.output or default_path())).is_dir():
        raise options.UsageError(f"the tuning file must not be a directory, got {path}")
    with tuning.tune(path), use_backend("auto"):
        file = tuning.current_file()
        for number, workload in enumerate(workloads, 1):
            case = make_case(workload, device, dtype)
            if case.pattern.needs_functions:
                print(f"[{number}/{len(workloads)}] {workload.name}: calls with functions or block masks are not tuned")
                continue
            for which in workload.passes_among(arguments.passes):
                make_call(make_forward("unattn", case), case, which == "train")()
                if file.fault:
                    print(f"Nothing more was saved: {file.path} {file.fault}.")
                    return False
                winners = chosen_backends(case, which == "train")
                print(f"[{number}/{len(workloads)}] {workload.name} {which}: {winners}", flush=True)
    advice = "" if file.path == default_path() else " Set UNATTN_TUNING_FILE to that path to use it."
    print(f"The results are in {file.path}.{advice}")
    return True
