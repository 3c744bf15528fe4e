"""Host time of a call without gradients, beside SDPA with its four transposes."""

import argparse
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F

import unattn

_BURST = 200  # too few calls to fill the GPU's queue, which would make the host wait


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.host", description=__doc__)
    parser.add_argument("--rounds", type=int, default=20, help=f"bursts of {_BURST} calls; the fastest counts")
    rounds = parser.parse_args().rounds
    device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    # A CPU's arithmetic counts as host time, so there is next to none.
    shape = (1, 256, 8, 64) if device == "cuda" else (1, 2, 1, 8)
    q, k, v = (torch.randn(shape, dtype=dtype, device=device) for _ in range(3))

    def sdpa() -> torch.Tensor:
        heads_first = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        return F.scaled_dot_product_attention(*heads_first, is_causal=True).transpose(1, 2)

    def ours(backend: str) -> Callable[[], object]:
        return lambda: unattn.attention(q, k, v, is_causal=True, backend=backend)

    calls: dict[str, Callable[[], object]] = {"SDPA": sdpa}
    for backend in ("auto", *unattn.supported_backends(device)):
        chosen = unattn.explain(q, k, v, is_causal=True, backend=backend).backend
        if chosen and backend != "math":
            calls[f"unattn auto ({chosen})" if backend == "auto" else f"unattn {backend}"] = ours(backend)
    best = dict.fromkeys(calls, float("inf"))
    for _ in range(rounds):
        for name, call in calls.items():
            best[name] = min(best[name], _microseconds_per_call(call, device))
    print(f"Host time of a causal call on {device}, {list(shape)}")
    for name, microseconds in best.items():
        print(f"{name:24} {microseconds:6.1f} us {microseconds - best['SDPA']:+6.1f}")


def _microseconds_per_call(call: Callable[[], object], device: str) -> float:
    call()
    if device == "cuda":
        torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(_BURST):
        call()
    return 1e6 * (time.perf_counter() - start) / _BURST


if __name__ == "__main__":
    main()
