"""The share of a GPU's copy bandwidth at which decoding reads its cache: whole, and in shuffled pages."""

import argparse
import functools

import torch

import unattn
from unattn.bench.workloads import load_workloads, make_case
from unattn.timing import time_calls


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.decode", description=__doc__)
    parser.add_argument("--backends", nargs="+", default=["auto", "triton"])
    parser.add_argument("--page-sizes", type=int, nargs="+", default=[16, 256])
    arguments = parser.parse_args()
    case = make_case(*load_workloads(["decode-batch"]))
    query, key, value = case.query, case.key, case.value
    (batch, tokens), device = key.shape[:2], key.device

    calls = {"copy": functools.partial(torch.empty_like(key).copy_, key)}  # moves as many bytes as key and value hold
    right = unattn.attention(query, key, value, backend="math")
    for backend in arguments.backends:
        attend = functools.partial(unattn.attention, query, backend=backend)
        calls[f"{backend}, whole"] = functools.partial(attend, key, value)
        for size in arguments.page_sizes:
            order = torch.randperm(batch * tokens // size, device=device)
            pages = [x.view(-1, size, *x.shape[2:])[order] for x in (key, value)]
            table, lens = order.argsort().int().view(batch, -1), order.new_full((batch,), tokens).int()
            calls[f"{backend}, pages of {size}"] = functools.partial(
                attend, *pages, page_table=table, seqlens_KV=lens, max_seqlen_KV=tokens
            )
    for name, call in calls.items():
        result = call()
        assert name == "copy" or (result - right).norm() < 0.01 * right.norm(), f"{name} is wrong"
    times = time_calls(calls, device)
    for name, taken in times.items():
        print(f"{name:24}{taken:6.0f} us {2 * key.nbytes / taken / 1e6:5.2f} TB/s {times['copy'] / taken:5.0%}")


if __name__ == "__main__":
    main()
