"""Draws calls across dtypes, head dims and options, and compares our kernels with SDPA, FlashAttention-3 and -4."""

import argparse
import json
import random
import sys
from collections.abc import Sequence
from typing import Any

import torch

from benchmarks.rules import shape
from unattn.backends import BUILT_IN
from unattn.backends.vendors.base import Vendor
from unattn.bench.contenders import why_missing
from unattn.bench.measure import measure
from unattn.bench.report import format_table
from unattn.bench.warm import warm_caches
from unattn.bench.workloads import PASSES, make_case, read_workload
from unattn.timing import Effort

_PEERS = ("sdpa", "fa3", "fa4")
_DIMS = (*((dim, dim) for dim in (32, 40, 64, 64, 72, 96, 128, 128, 128, 160, 256)), (192, 128))
_OPTIONS: tuple[dict[str, Any], ...] = (
    *[{}] * 5,
    {"dropout": 0.1},
    {"softcap": 30.0},
    {"sinks": True},
    {"bias": True},
    {"bias": True, "learns_bias": True},
)
_LONGEST_WITH_A_MASK = 2048  # that SDPA, which needs it dense, can run in a moment


def draw_call(rng: random.Random) -> dict[str, Any]:
    """An entry of a workloads file, which at least one of the peers takes."""
    dtype = rng.choices(("bfloat16", "float16", "float32"), (6, 3, 1))[0]
    mask = rng.choice(("none", "none", "causal", "causal", "window", "packed", "decoding"))
    options = {} if mask == "decoding" else rng.choice(_OPTIONS)
    if dtype == "float32" and options.keys() & {"softcap", "sinks"}:
        options = {}
    needs_sdpa = dtype == "float32" or bool(options.keys() & {"dropout", "bias"})
    if needs_sdpa and mask in ("window", "packed"):
        mask = "causal"
    length = round(2 ** rng.uniform(9 if mask in ("window", "decoding") else 5, 14))
    length = length % _LONGEST_WITH_A_MASK + 32 if needs_sdpa else length
    rows = round(2 ** (rng.uniform(17, 20) if mask == "decoding" else rng.uniform(15.5, 18.5)))
    entry = shape(mask, rng.choice(_DIMS), length, rows, rng)
    if mask == "none" and rng.random() < 0.3:
        entry["seq_kv"] = round(2 ** rng.uniform(6, 12))
    return entry | options | {"dtype": dtype}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.random_calls", description=__doc__)
    add = parser.add_argument
    add("--seed", type=int, default=0)
    add("--count", type=int, default=60)
    add("--least", type=float, default=0.95, help="exit with 1 if a speed over the best peer is below this")
    add("--warm", type=int, default=0, metavar="PROCESSES", help="first fill the compile caches in parallel")
    add("--list", action="store_true", help="only print the calls, as a file for `unattn bench --file`")
    arguments = parser.parse_args(argv)
    rng = random.Random(arguments.seed)
    entries = [{"name": f"random-{n}"} | draw_call(rng) for n in range(arguments.count)]
    if arguments.list:
        print(json.dumps(entries))
        return 0
    if not torch.cuda.is_available():
        parser.error("timing these calls needs a GPU; --list prints them")

    BUILT_IN[:] = [each for each in BUILT_IN if not isinstance(each, Vendor)]  # or `auto` could take a peer
    device, workloads = torch.device("cuda"), list(map(read_workload, entries))
    contenders = ["unattn", *(name for name in _PEERS if not why_missing(name, device))]
    if arguments.warm:
        warm_caches(workloads, contenders, PASSES, device, torch.bfloat16, arguments.warm)
    rows, faults = [], []
    for entry, workload in zip(entries, workloads, strict=True):
        for row in measure(make_case(workload, device), contenders, PASSES, Effort(rounds=2, calls=4, round_ms=10)):
            print(row, file=sys.stderr, flush=True)
            rows.append(row)
            speed = row.speed("unattn")
            if not row.measurements["unattn"].microseconds or (speed and speed < arguments.least):
                faults.append(f"{json.dumps(entry)}\n  {row}")
    for which in PASSES:
        if of_pass := [row for row in rows if row.which == which]:
            print(format_table(of_pass, contenders), end="\n\n")
    print(f"{len(faults)} of {len(rows)} rows fail or are below {arguments.least}", *faults, sep="\n")
    return int(bool(faults))


if __name__ == "__main__":
    sys.exit(main())
