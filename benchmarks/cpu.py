"""On a CPU: unattn's time beside SDPA's, and how the math backend's memory grows with the length."""

import argparse
import dataclasses
import time
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import unattn
from unattn.bench.contenders import make_call, make_forward
from unattn.bench.reference import check, make_reference
from unattn.bench.workloads import PASSES, Workload, load_workloads, make_case


def scaled_workloads() -> Iterator[Workload]:
    """GPU workloads, with fewer sequences and heads."""
    named = {workload.name: workload for workload in load_workloads()}
    yield dataclasses.replace(named["gpt2-1k"], batch=1)
    yield dataclasses.replace(named["llama-2k"], batch=1, heads=4, heads_kv=1)
    yield dataclasses.replace(named["vit-197"], batch=8)
    yield dataclasses.replace(named["decode-batch"], batch=2)
    yield dataclasses.replace(named["window-512"], batch=1, heads=2, heads_kv=2)
    lens = list(named["packed-encoder"].lens_q or ())[:40]
    yield dataclasses.replace(
        named["packed-encoder"], seq_q=sum(lens), seq_kv=sum(lens), lens_q=lens, lens_kv=lens, heads=4, heads_kv=4
    )


def compare_speed(dtype: torch.dtype, rounds: int) -> None:
    print(f"{'ms':22} {'unattn':>8} {'SDPA':>8} {'speed':>6}   ({dtype}, {torch.get_num_threads()} threads)")
    # With one thread, CPU time leaves out whatever else the machine is doing.
    clock = time.process_time if torch.get_num_threads() == 1 else time.perf_counter
    for workload in scaled_workloads():
        case = make_case(workload, "cpu", dtype)
        reference = make_reference(case, workload.backward)
        for which in workload.passes_among(PASSES):
            calls = [make_call(make_forward(name, case), case, which == "train") for name in ("unattn", "sdpa")]
            for call in calls:
                check(call(), reference)
            best = [float("inf")] * len(calls)
            for _ in range(rounds):
                for index, call in enumerate(calls):
                    start = clock()
                    call()
                    best[index] = min(best[index], 1000 * (clock() - start))
            print(f"{workload.name:16} {which:5} {best[0]:8.1f} {best[1]:8.1f} {best[1] / best[0]:6.2f}", flush=True)


class PeakMemory(TorchDispatchMode):
    """The most bytes held at once by the tensors that are made inside the block."""

    def __init__(self) -> None:
        super().__init__()
        self.peak = 0
        self._live: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace == "unattn":
            with self:  # a mode is off inside an op that it handles
                return func.redispatch(torch.DispatchKeySet(torch.DispatchKey.CPU), *args, **(kwargs or {}))
        result = func(*args, **(kwargs or {}))
        self._live |= _storages(result) - _storages((args, kwargs))
        self.peak = max(self.peak, sum(storage.nbytes() for storage in self._live))
        return result


def _storages(tree: Any) -> set[torch.UntypedStorage]:
    return {leaf.untyped_storage() for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)}


def math_memory(tokens: int) -> int:
    """Peak bytes of a causal forward and backward, with GQA and a float key mask that gets a gradient."""
    q, k, v = (torch.randn(1, tokens, heads, 32, requires_grad=True) for heads in (2, 1, 1))
    mask, grad_out = torch.randn(1, 1, 1, tokens, requires_grad=True), torch.randn(1, tokens, 2, 32)
    with PeakMemory() as memory:
        out = unattn.attention(q, k, v, is_causal=True, attn_mask=mask, backend="math")
        torch.autograd.grad(out, [q, k, v, mask], grad_out)
    return memory.peak


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.cpu", description=__doc__)
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16", "float16"])
    parser.add_argument("--rounds", type=int, default=7, help="turns that each takes; the fastest counts")
    parser.add_argument("--only", choices=["speed", "memory"])
    arguments = parser.parse_args()
    if arguments.only != "memory":
        compare_speed(getattr(torch, arguments.dtype), arguments.rounds)
    if arguments.only != "speed":
        short, long = (math_memory(tokens) / 2**20 for tokens in (4_000, 40_000))
        print(f"math's peak memory: {short:.1f} MiB at 4k tokens, {long:.1f} MiB at 40k: {long / short:.1f} times")


if __name__ == "__main__":
    main()
