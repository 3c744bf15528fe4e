"""GPU time and peak memory of a call."""

import functools
import statistics
import time
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

_CYCLES_PER_MS = 2_000_000  # about an H100's clock; the spin need not be exact


def gpu_times(
    calls: Mapping[str, Callable[[], object]],
    rounds: int = 3,
    calls_per_round: int = 8,
    spin_ms: float = 1.0,
    round_ms: float = 25.0,
) -> dict[str, float]:
    """Each call's median GPU time in microseconds, from a cold L2. Each must have run once already.

    The calls take turns in every round, because the clock drifts with the card's power. A round of a slow call is cut
    short to about `round_ms`. Before each call the GPU spins, for `spin_ms` or twice the call's host time, so that the
    host queues the whole call before it starts.
    """
    plans = {}
    for name, call in calls.items():
        (gpu_ms,), host_ms = _run(call, 1, spin_ms)
        plans[name] = (max(1, min(calls_per_round, int(round_ms / gpu_ms))), max(spin_ms, min(2 * host_ms, 10.0)))
    names = list(calls)
    medians: dict[str, list[float]] = {name: [] for name in names}
    for _ in range(rounds):
        for name in names:
            medians[name].append(statistics.median(_run(calls[name], *plans[name])[0]))
        names = names[1:] + names[:1]  # so that none always follows the hottest
    return {name: 1000 * statistics.median(times) for name, times in medians.items()}


def _run(call: Callable[[], object], count: int, spin_ms: float) -> tuple[list[float], float]:
    """The GPU time of each of `count` calls and the host time of the last, in milliseconds."""
    events = [(torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)) for _ in range(count)]
    host_ms = 0.0
    for start, end in events:
        _larger_than_l2().sum()  # reading leaves no dirty lines for the call to write back
        torch.cuda._sleep(int(spin_ms * _CYCLES_PER_MS))
        start.record()
        before = time.perf_counter()
        call()
        host_ms = 1000 * (time.perf_counter() - before)
        end.record()
    torch.cuda.synchronize()
    return [start.elapsed_time(end) for start, end in events], host_ms


@functools.cache
def _larger_than_l2() -> Tensor:
    return torch.zeros(64 << 20, dtype=torch.float32, device="cuda")


def peak_memory(call: Callable[[], object]) -> float:
    """The MiB that a call allocates at its peak, its results included."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return (torch.cuda.max_memory_allocated() - before) / 2**20
