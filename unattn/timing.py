"""The time that calls take on their device."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from unattn import _torch

Name = TypeVar("Name")

_CYCLES_PER_MS = 2_000_000  # about an H100's clock; the spin need not be exact
_LARGER_THAN_L2 = 256 << 20


class Effort(NamedTuple):
    rounds: int = 3  # turns that each call takes
    calls: int = 8  # in a turn
    round_ms: float = 25.0  # a slow call's turn is cut to about this
    spin_ms: float = 1.0  # how long a GPU idles before each call, at least


def time_calls(
    calls: Mapping[Name, Callable[[], object]], device: torch.device, effort: Effort = Effort()
) -> dict[Name, float]:
    """Each call's median time in microseconds. Each must have run once already.

    The calls take turns in every round, because a GPU's clock drifts with its power. There each starts from a cold L2,
    and after a spin long enough for the host to queue all of it, so that host time stays out.
    """
    flush = torch.zeros(_LARGER_THAN_L2 // 4, dtype=torch.float32, device=device) if device.type == "cuda" else None
    plans = {}
    for name, call in calls.items():
        (first_ms,), host_ms = _run(call, 1, effort.spin_ms, flush)
        count = max(1, min(effort.calls, int(effort.round_ms / max(first_ms, 1e-3))))
        plans[name] = (count, max(effort.spin_ms, min(2 * host_ms, 10.0)))
    names = list(calls)
    medians: dict[Name, list[float]] = {name: [] for name in names}
    for _ in range(effort.rounds):
        for name in names:
            medians[name].append(statistics.median(_run(calls[name], *plans[name], flush)[0]))
        names = names[1:] + names[:1]  # so that none always follows the hottest
    return {name: 1000 * statistics.median(times) for name, times in medians.items()}


def _run(call: Callable[[], object], count: int, spin_ms: float, flush: Tensor | None) -> tuple[list[float], float]:
    """The device's time for each of `count` calls and the host's for the last, in milliseconds."""
    if flush is None:
        return [_host_ms(call) for _ in range(count)], 0.0
    with torch.cuda.device(flush.device):
        events = [(torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)) for _ in range(count)]
        for start, end in events:
            flush.sum()  # reading leaves no dirty lines for the call to write back
            _torch.spin_gpu(int(spin_ms * _CYCLES_PER_MS))
            start.record()
            host_ms = _host_ms(call)
            end.record()
        torch.cuda.synchronize()
    return [start.elapsed_time(end) for start, end in events], host_ms


def _host_ms(call: Callable[[], object]) -> float:
    before = time.perf_counter()
    call()
    return 1000 * (time.perf_counter() - before)
