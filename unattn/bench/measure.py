"""Time and peak memory of each contender, which is first checked against float32."""

import gc
import re
from collections.abc import Callable, Iterator, Sequence

import torch

from unattn.bench.contenders import PEERS, CannotRun, Forward, forget_compiled, make_call, make_forward, unattn_options
from unattn.bench.reference import check, make_reference
from unattn.bench.report import Measurement, Row
from unattn.bench.workloads import Case
from unattn.errors import UnsupportedError
from unattn.frontend.explain import explain
from unattn.timing import Effort, time_calls

_LEFT_OUT_OF_BUILD = re.compile(r"This flash attention build does not support.*")


def measure(case: Case, contenders: Sequence[str], passes: Sequence[str], effort: Effort) -> Iterator[Row]:
    device, passes = case.query.device, case.workload.passes_among(passes)
    reference = make_reference(case, gradients="train" in passes)
    forwards: dict[str, Forward] = {}
    forget_compiled(contenders)
    for which in passes:
        row, calls = Row(case.workload.name, which, {name: Measurement() for name in contenders}), {}
        for name, measurement in row.measurements.items():
            try:
                forwards[name] = forwards.get(name) or make_forward(name, case)
                call = make_call(forwards[name], case, which == "train")
                measurement.error = check(call(), reference, is_float8=case.workload.fp8_cache and name in PEERS)
                measurement.peak_mib = peak_memory(call) if device.type == "cuda" else None
                measurement.backend = chosen_backends(case, which == "train") if name == "unattn" else None
                calls[name] = call
            except (CannotRun, UnsupportedError) as error:
                measurement.skipped = " ".join(str(error).split())
            except Exception as error:
                if lacking := _LEFT_OUT_OF_BUILD.search(str(error)):
                    measurement.skipped = lacking[0]
                else:
                    measurement.failed = " ".join(f"{type(error).__name__}: {error}".split())
        for name, microseconds in time_calls(calls, device, effort).items():
            row.measurements[name].microseconds = microseconds
        yield row


def peak_memory(call: Callable[[], object]) -> float:
    """The MiB that a call allocates on the current GPU at its peak, its results included."""
    gc.collect()  # or an earlier call's results, freed during this one, would hide as much
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    torch.cuda.synchronize()  # so that a kernel's fault shows here
    return (torch.cuda.max_memory_allocated() - before) / 2**20


def chosen_backends(case: Case, train: bool) -> str:
    with torch.set_grad_enabled(train):
        choice = explain(*case.operands, **unattn_options(case))
    return "+".join(dict.fromkeys(filter(None, (choice.backend, choice.backward_backend))))
