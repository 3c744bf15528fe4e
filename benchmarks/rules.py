"""Times each pass of every backend over a grid of shapes, and writes the Hopper rules that `auto` follows."""

import argparse
import collections
import inspect
import itertools
import json
import random
import statistics
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

import unattn
from unattn.bench.contenders import unattn_options
from unattn.bench.warm import warm_caches
from unattn.bench.workloads import Workload, make_case, read_workload
from unattn.device import describe_device
from unattn.dispatch import rules
from unattn.dispatch.registry import backends_named
from unattn.dispatch.routes import route_for
from unattn.dispatch.selection import Request, declared_reasons
from unattn.frontend.call import read_named_call
from unattn.ops.normalise import normalise
from unattn.timing import Effort, time_calls

FIRST = "hopper"  # a rule names the backends that beat it
# The geometric mean of a backend's speed over a kind's shapes must reach this, with no real loss on any. cuDNN plans
# for each new size, and the last two compile, so those must gain more.
_LEAST_GAIN = {"flash3": 1.05, "sdpa": 1.05, "cudnn": 1.1, "flash4": 1.07, "triton": 1.1}
_LEAST_SPEED, _GAIN_OF_ONE_SHAPE = 0.95, 1.1
# About what the host spends on a call. The rest of a layer is taken to hide twice the call's time on the GPU.
_HOST_MICROSECONDS = {"flash3": 50, "sdpa": 35, "cudnn": 45, "flash4": 150, "triton": 80}
_MOST_SCORES = 3 * 2**30  # in one call, to keep the sweep short
_DIMS = ((64, 64), (80, 80), (128, 128), (192, 128), (192, 192), (256, 256))
_LENGTHS = ((64, 128), (200, 512), (800, 2048), (3000, 8192), (12000, 20000))


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.rules", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    sweep = commands.add_parser("sweep", help="print the times, a line of JSON for each shape and pass")
    sweep.add_argument("--backends", nargs="+", default=[FIRST, *_LEAST_GAIN])
    sweep.add_argument("--skip", type=int, default=0, metavar="SHAPES", help="resume after this many")
    sweep.add_argument("--warm", type=int, default=0, metavar="PROCESSES", help="only fill the compile caches")
    commands.add_parser("fit", help="write the rules from a sweep's times").add_argument("times", type=Path)
    draw = commands.add_parser("draw", help="print random workloads, to test the rules with `unattn bench --file`")
    draw.add_argument("--count", type=int, default=30)
    draw.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args(argv)

    if arguments.command == "draw":
        rng = random.Random(arguments.seed)
        print(json.dumps([{"name": f"random-{n}"} | random_shape(rng) for n in range(arguments.count)]))
    elif arguments.command == "fit":
        rules.HOPPER_RULES.write_text(fit(list(map(json.loads, arguments.times.read_text().splitlines()))))
    elif arguments.warm:
        variants = {(w.dim, w.dim_v, w.causal, bool(w.window), bool(w.lens_q), w.backward): w for w in grid()}
        compiling = [f"unattn:{name}" for name in arguments.backends if name in ("flash4", "triton", "hopper")]
        warm_caches(
            [*variants.values()], compiling, ["train", "fwd"], torch.device("cuda"), torch.bfloat16, arguments.warm
        )
    else:
        for workload in itertools.islice(grid(), arguments.skip, None):
            for record in time_passes(workload, arguments.backends):
                print(json.dumps(record), flush=True)


def shape(mask: str, dims: tuple[int, int], length: int, rows: int, rng: random.Random) -> dict[str, Any]:
    """With about `rows` queries times heads, or for decoding keys times heads."""
    group = 1 if mask == "none" or dims[0] != dims[1] else 4
    lanes = (
        max(1, rows // length) if mask == "decoding" else max(1, min(rows, _MOST_SCORES // length) // length // group)
    )
    heads_kv = min(lanes, rng.choice((2, 4, 8) if group > 1 else (8, 12, 16)))
    entry = {"batch": lanes // heads_kv, "seq_q": length, "heads": heads_kv * group, "heads_kv": heads_kv}
    entry |= {"dim": dims[0], "dim_v": dims[1], "causal": mask in ("causal", "window", "packed")}
    if mask == "decoding":
        return entry | {"seq_q": 1, "seq_kv": length, "backward": False}
    if mask == "packed":
        lens = [round(length * rng.uniform(0.3, 1.6)) for _ in range(max(2, entry.pop("batch")))]
        del entry["seq_q"]
        return entry | {"lens_q": lens}
    return entry | ({"window": [max(64, length // 8), 0]} if mask == "window" else {})


def grid() -> Iterator[Workload]:
    """Two shapes of each kind, from the ends of its range of lengths."""
    rng = random.Random(0)
    small, large = rules.FULL_ROWS // 2, 6 * rules.FULL_ROWS
    cells = [
        *itertools.product(("none", "causal"), _LENGTHS[:4], [small]),
        *itertools.product(("none", "causal"), _LENGTHS, [large]),
        *itertools.product(["window"], _LENGTHS[2:], [large]),
        *itertools.product(["packed"], _LENGTHS[:4], [large]),
        *itertools.product(["decoding"], [(1000, 4000)], (rules.FULL_CACHE // 4, 8 * rules.FULL_CACHE)),
    ]
    for dims, (mask, lengths, rows) in itertools.product(_DIMS, cells):
        for length in lengths:
            yield read_workload(
                {"name": f"{mask}-{dims[0]}-{dims[1]}-{length}-{rows}"} | shape(mask, dims, length, rows, rng)
            )


def random_shape(rng: random.Random) -> dict[str, Any]:
    mask = rng.choice(("none", "none", "causal", "causal", "window", "packed", "decoding"))
    length = round(2 ** rng.uniform(9 if mask in ("window", "decoding") else 6.5, 14))
    rows = round(2 ** (rng.uniform(17, 20) if mask == "decoding" else rng.uniform(15.5, 18.5)))
    entry = shape(mask, rng.choice((*_DIMS, _DIMS[0], _DIMS[2], _DIMS[2])), length, rows, rng)
    if mask == "none" and rng.random() < 0.3:
        entry["seq_kv"] = round(2 ** rng.uniform(6, 12))
    return entry


def time_passes(workload: Workload, names: Sequence[str]) -> Iterator[dict[str, Any]]:
    """A backend counts only if it agrees with the first."""
    case = make_case(workload)
    call = inspect.signature(unattn.attention).bind(case.query, case.key, case.value, **unattn_options(case))
    call.apply_defaults()
    with torch.set_grad_enabled(workload.backward):
        problem, inputs = normalise(*read_named_call(call.arguments)[:2])
    device, outputs = describe_device(problem.device), None

    def bind(name: str, backward: bool) -> Callable[[], Any] | None:
        kernel = backends_named(name)[0]
        if declared_reasons(kernel, problem, device, Request(), backward):
            return None
        chain = route_for(kernel, problem, backward).chain()
        return lambda: chain.backward(inputs, outputs, case.grad_out, None)[:3] if backward else chain.forward(inputs)

    with torch.no_grad():
        for backward in (False, True)[: 1 + workload.backward]:
            calls = {name: run for name in names if (run := bind(name, backward))}
            right = calls[FIRST]()
            outputs = outputs or right
            calls = {name: run for name, run in calls.items() if _agrees(name, run, right[: 3 if backward else 1])}
            times = time_calls(calls, problem.device, Effort(rounds=2, calls=3, round_ms=2, spin_ms=0.3))
            yield {"name": workload.name, "kind": rules.kind_of(problem, backward), "microseconds": times}


def _agrees(name: str, run: Callable[[], Any], right: Sequence[torch.Tensor]) -> bool:
    try:
        assert all((got - x).norm() < 0.02 * x.norm() for got, x in zip(run(), right, strict=False)), "it is wrong"
    except Exception as error:
        print(f"left out {name}: {error!r:.200}", file=sys.stderr)
        return False
    return True


def fit(records: Sequence[dict[str, Any]]) -> str:
    by_kind = collections.defaultdict(list)
    for record in records:
        by_kind[tuple(record["kind"] or ())].append(record["microseconds"])
    table = [(*rules.Kind._fields, "backends", "speed")]
    for kind, shapes in by_kind.items():
        gains = {name: gain for name in _LEAST_GAIN if kind and (gain := _gain(name, rules.Kind(*kind), shapes))}
        if names := sorted(gains, key=lambda name: gains[name] / _LEAST_GAIN[name], reverse=True):
            table.append((*kind, " ".join(names), f"{gains[names[0]]:.2f}"))
    widths = [max(map(len, column)) + 2 for column in zip(*table, strict=True)]
    rows = [table[0], *sorted(table[1:], key=lambda row: row[0])]
    return "".join(
        "".join(f"{x + ',':{n}}" for x, n in zip(row, widths, strict=True)).rstrip(", ") + "\n" for row in rows
    )


def _gain(name: str, kind: rules.Kind, shapes: Sequence[dict[str, float]]) -> float | None:
    """Over the first backend, if that earns it a rule."""
    speeds = [each[FIRST] / each.get(name, float("inf")) for each in shapes]
    is_hidden = all(2 * each[FIRST] >= _HOST_MICROSECONDS[name] for each in shapes)
    would_replan = name == "cudnn" and kind.mask == "decoding"  # whose lengths all differ
    if min(speeds) < _LEAST_SPEED or not is_hidden or would_replan:
        return None
    gain = statistics.geometric_mean(speeds)
    return gain if gain >= max(_LEAST_GAIN[name], _GAIN_OF_ONE_SHAPE * (len(shapes) == 1)) else None


if __name__ == "__main__":
    main()
