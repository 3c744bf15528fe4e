"""Context parallelism on one device, which plays each rank in turn: compute time, bytes sent and peak memory.

A rank's time includes packing what it sends and merging its results. It leaves out the transfers themselves.
"""

import argparse
import functools
import itertools
import math
import random
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import unattn
from benchmarks.cpu import PeakMemory
from unattn.bench.measure import peak_memory
from unattn.distributed.agreement import Agreement
from unattn.distributed.attention import attend
from unattn.distributed.link import Link, Message
from unattn.distributed.ring import Mode

PASSES = ("fwd", "train")
_FORWARD_ROUNDS = 6  # for each round of training, because short runs are noisier
Run = Callable[[], object]


class LoneLink(Link):
    """Counts what is sent, and delivers noise at once."""

    def __init__(self, rank: int, size: int, noise: Tensor) -> None:
        self.rank, self.size, self._noise = rank, size, noise
        self._backends = {noise.device.type: "none"}
        self._delivered = 0
        self.bytes_sent = 0
        self.allocates = False  # whether to make a buffer for what arrives, which costs a copy

    def _start(self, incoming: list[Message], outgoing: list[Message], device: torch.device) -> list[Any]:
        self.bytes_sent += sum(len(rows) for rank, rows in outgoing if rank != self.rank)
        return []

    def _buffer(self, like: Tensor, rows: int) -> Tensor:
        # Each buffer has noise of its own, or keys and values would share their place in the cache.
        count = rows * math.prod(like.shape[1:])
        start = self._delivered if self._delivered + count <= len(self._noise) else 0
        self._delivered = start + count
        noise = self._noise[start : start + count].view(rows, *like.shape[1:])
        return noise.clone() if self.allocates else noise


class Bench:
    def __init__(self, tokens: int, heads: int, heads_kv: int, dim: int, device: torch.device) -> None:
        dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
        counts = (heads, heads_kv, heads_kv, heads)
        self.tensors = [torch.randn(1, tokens, count, dim, dtype=dtype, device=device) for count in counts]
        self.noise = torch.randn(2 * tokens * heads * dim, dtype=dtype, device=device)

    def one_device(self, which: str) -> Run:
        return self._run(functools.partial(unattn.attention, is_causal=True), 1, which)

    def one_rank(self, link: Link, mode: Mode, which: str) -> Run:
        return self._run(lambda *qkv: attend(link, mode, Agreement(0), qkv, {"is_causal": True}), link.size, which)

    def _run(self, attention: Callable[..., Tensor], ranks: int, which: str) -> Run:
        *qkv, grad_out = (x[:, : x.shape[1] // ranks].detach() for x in self.tensors)
        if which == "fwd":
            return lambda: attention(*qkv)
        leaves = [x.requires_grad_() for x in qkv]
        return lambda: torch.autograd.grad(attention(*leaves), leaves, grad_out)

    def costs(self, mode: Mode, ranks: int, which: str) -> tuple[float, float]:
        """The most MiB that a rank sends, and the most that one allocates."""
        sent, peaks = [], []
        for rank in distinct_ranks(mode, ranks):
            link = LoneLink(rank, ranks, self.noise)
            link.allocates = True
            peaks.append(self.peak_mib(self.one_rank(link, mode, which)))
            sent.append(link.bytes_sent / 2**20)
        return max(sent), max(peaks)

    def peak_mib(self, run: Run) -> float:
        if self.noise.is_cuda:
            return peak_memory(run)
        with PeakMemory() as memory:
            run()
        return memory.peak / 2**20

    def milliseconds(self, runs: dict[Any, Run], rounds: int) -> dict[Any, float]:
        """Medians, after a round that compiles and one that heats the device.

        A GPU never rests between runs, or it would favour the short ones. Its clock lags behind its power, so the
        order is shuffled.
        """
        shuffler = random.Random(0)
        order = [name for _ in range(2 + rounds) for name in shuffler.sample(list(runs), len(runs))]
        marks = [self._mark()]
        for name in order:
            runs[name]()
            marks.append(self._mark())
        if self.noise.is_cuda:
            torch.cuda.synchronize()
        times: dict[Any, list[float]] = {name: [] for name in runs}
        for name, (start, end) in zip(order, itertools.pairwise(marks), strict=True):
            times[name].append(start.elapsed_time(end) if self.noise.is_cuda else 1000 * (end - start))
        return {name: statistics.median(each[2:]) for name, each in times.items()}

    def _mark(self) -> Any:
        if not self.noise.is_cuda:
            return time.process_time()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event


def distinct_ranks(mode: Mode, ranks: int) -> range:
    """A Ulysses group's ranks do the same work, and the slowest of several timings would only measure noise."""
    return range(0, ranks, mode.ulysses_size)


def report_speed(bench: Bench, modes: dict[str, Mode], ranks: int, rounds: int) -> None:
    print(f"\n{'':18}{'slowest ms':>11}{'fastest ms':>11}{'of ideal':>9}{'MiB sent':>9}{'peak MiB':>9}")
    for which in PASSES:
        runs: dict[Any, Run] = {"whole": bench.one_device(which)}
        for comm, mode in modes.items():
            for rank in distinct_ranks(mode, ranks):
                runs[comm, rank] = bench.one_rank(LoneLink(rank, ranks, bench.noise), mode, which)
        times = bench.milliseconds(runs, rounds * (_FORWARD_ROUNDS if which == "fwd" else 1))
        print(f"{which:6}{'one device':12}{times['whole']:11.2f}{bench.peak_mib(runs['whole']):38.1f}")
        for comm, mode in modes.items():
            by_rank = [times[comm, rank] for rank in distinct_ranks(mode, ranks)]
            fastest, slowest = min(by_rank), max(by_rank)
            sent, peak = bench.costs(mode, ranks, which)
            share = times["whole"] / ranks / slowest
            print(f"{which:6}{comm:12}{slowest:11.2f}{fastest:11.2f}{share:9.1%}{sent:9.1f}{peak:9.1f}", flush=True)


def report_memory(bench: Bench, mode: Mode, counts: list[int]) -> None:
    print(f"\n{'p2p, peak MiB':18}" + "".join(f"{f'{ranks} ranks':>10}" for ranks in counts))
    for which in PASSES:
        print(f"{which:18}" + "".join(f"{bench.costs(mode, ranks, which)[1]:10.2f}" for ranks in counts), flush=True)


def main(argv: list[str] | None = None) -> None:
    has_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser("python -m benchmarks.context_parallel", description=__doc__)
    parser.add_argument("--tokens", type=int, default=65536 if has_gpu else 1024)
    parser.add_argument("--ranks", type=int, default=8)
    parser.add_argument("--a2a-size", type=int, default=4, help="for a2a+p2p")
    parser.add_argument("--heads", type=int, default=32)
    parser.add_argument("--heads-kv", type=int, default=8)
    parser.add_argument("--dim", type=int, default=128 if has_gpu else 16)
    parser.add_argument("--rounds", type=int, default=9 if has_gpu else 1, help="six times as many for forward")
    args = parser.parse_args(argv)
    if args.ranks < 2 or args.a2a_size < 1 or args.ranks % args.a2a_size or args.tokens % (8 * args.ranks):
        parser.error("--ranks must be at least 2 and a multiple of --a2a-size, and 8 times it must divide --tokens")

    device = torch.device("cuda" if has_gpu else "cpu")
    bench = Bench(args.tokens, args.heads, args.heads_kv, args.dim, device)
    backend = unattn.explain(*bench.tensors[:3], is_causal=True).backend
    print(
        f"{args.tokens} causal tokens on {args.ranks} ranks, {args.heads}/{args.heads_kv} heads of {args.dim}", end=", "
    )
    print(f"{bench.noise.dtype}, {backend} on {torch.cuda.get_device_name() if has_gpu else 'a CPU'}")
    ulysses_sizes = {"p2p": 1, "all_gather": 1, "a2a": args.ranks, "a2a+p2p": args.a2a_size}
    modes = {comm: Mode(ulysses_size, comm == "all_gather") for comm, ulysses_size in ulysses_sizes.items()}
    report_speed(bench, modes, args.ranks, args.rounds)
    report_memory(bench, modes["p2p"], [args.ranks // 2, args.ranks, 2 * args.ranks, 4 * args.ranks])


if __name__ == "__main__":
    main()
