"""What changing shapes cost: the time of new lengths beside repeated ones, and memory over a long threaded run."""

import argparse
import concurrent.futures
import gc
import random
import time
from typing import Any

import psutil
import torch

import unattn

_NEW_LENGTHS = 200
_STAGES = 10


class Calls:
    """Dense, packed and decoding calls over slices of one buffer, a quarter of them with gradients."""

    def __init__(self, longest: int) -> None:
        device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
        self.longest, self.buffer = longest, torch.randn(3, 4, longest, 2, 64, device=device, dtype=dtype)
        self.numbers = torch.arange(longest, dtype=torch.int32, device=device)

    def run(self, seed: int, length: int | None = None) -> None:
        rng = random.Random(seed)
        length = length or rng.randint(4, self.longest)
        kind, batch, cut = rng.randrange(3), rng.randint(1, 4), rng.randint(1, length - 1)
        query, key, value = self.buffer[:, : 1 if kind == 1 else batch, :length]
        query = (query[:, :1] if kind == 2 else query).detach().requires_grad_(rng.random() < 0.25)
        options: dict[str, Any] = {"is_causal": True}
        if kind:  # lengths on the device, with a bound, as a call that must not wait for the GPU gives them
            side, lens = ("Q", (cut, length - cut)) if kind == 1 else ("KV", (cut,) * batch)
            options = {f"seqlens_{side}": torch.stack([self.numbers[n] for n in lens]), f"max_seqlen_{side}": length}
        out = unattn.attention(query, key, value, **options)
        if out.requires_grad:
            out.sum().backward()

    def seconds(self, lengths: list[int]) -> float:
        start = time.perf_counter()
        for length in lengths:
            self.run(length, length)
        self.buffer[0, 0, 0, 0, 0].item()  # waits for a GPU
        return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.soak", description=__doc__)
    parser.add_argument("--calls", type=int, default=100_000)
    parser.add_argument("--threads", type=int, default=4)
    arguments = parser.parse_args()
    calls = Calls(4096 if torch.cuda.is_available() else 420)

    lengths = random.Random(0).sample(range(4, calls.longest), 2 * _NEW_LENGTHS)
    calls.seconds(lengths[:_NEW_LENGTHS])  # compiles
    new, repeated = (calls.seconds(lengths[_NEW_LENGTHS:]) for _ in range(2))
    print(f"{_NEW_LENGTHS} new lengths took {new:.3f} s, and {repeated:.3f} s when repeated")

    print(f"{'calls':>8} {'host MiB':>9} {'GPU MiB':>8}")
    step = arguments.calls // _STAGES
    with concurrent.futures.ThreadPoolExecutor(arguments.threads) as pool:
        for done in range(step, arguments.calls + 1, step):
            list(pool.map(calls.run, range(done - step, done)))
            gc.collect()
            on_gpu = torch.cuda.memory_reserved() if torch.cuda.is_available() else 0
            print(f"{done:8} {psutil.Process().memory_info().rss / 2**20:9.1f} {on_gpu / 2**20:8.1f}", flush=True)


if __name__ == "__main__":
    main()
