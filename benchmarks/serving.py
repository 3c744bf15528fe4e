"""What an engine asks beyond `unattn bench -w serving`: balance, the cost of appending, and that of batch invariance.

Each call is captured in a CUDA graph, and replayed from a cold L2.
"""

import argparse
import functools
import traceback
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import unattn
from unattn.bench.contenders import make_call, unattn_options
from unattn.bench.paged_peers import flash3_ops
from unattn.bench.workloads import Case, load_workloads, make_case, read_workload
from unattn.timing import Effort, time_calls

Call = Callable[[], Any]
_EFFORT = Effort(rounds=5, calls=6)
_PREFILL = ("llama-8k", "llama-2k", "gpt2-1k", "packed-sft", "chunked-prefill", "page-1-prefill", "mixed")
_DECODING = ("decode-batch", "skewed", "page-1", "short", "shared-prefix", "fp8-cache", "draft-4")
_TRAINING = ("llama-8k", "gpt2-1k", "packed-sft")
_LONG, _SHORT = [65536], [256] * 31


def main() -> None:
    parts = {"balance": balance, "append": append, "invariance": invariance}
    parser = argparse.ArgumentParser("python -m benchmarks.serving", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--backend", default="auto")
    arguments = parser.parse_args()
    has_failed = False
    for name in arguments.parts:
        print(f"\n{parts[name].__doc__}", flush=True)
        try:
            with unattn.use_backend(arguments.backend):
                parts[name]()
        except Exception:  # the other parts still count
            traceback.print_exc()
            has_failed = True
    raise SystemExit(has_failed)


@torch.no_grad()
def balance() -> None:
    """Decoding one sequence of 65536 keys with 31 of 256, in us"""
    case = _decodes(_LONG + _SHORT)
    together = _attention(case)
    long, short = (_some_sequences(case, rows) for rows in (slice(0, 1), slice(1, None)))
    _assert_close(together(), torch.cat([long(), short()], 1))
    times = _time({"together": together, "two calls apart": lambda: (long(), short()), "long": long, "short": short})
    print(*(f"{name} {time:.1f}" for name, time in times.items()), sep=", ", flush=True)


@torch.no_grad()
def append() -> None:
    """Appending 64 tokens with rotary embeddings, then attending, in us"""
    for keys in (256, 4096):
        calls, launches = _appending_calls(_decodes([keys] * 64))
        times = _time(calls)
        extra = times["append and attention"] - times["attention"]
        shown = ", ".join(f"{name} {time:.1f}" for name, time in times.items())
        print(f"over {keys} keys: {shown}; append adds {extra:.1f}, in {launches} launch(es)", flush=True)


def invariance() -> None:
    """The cost of batch_invariant=True"""
    print(f"{'':28}{'plain, us':>10}{'invariant':>10}{'cost':>7}  backends")
    for kind, names in (("prefill", _PREFILL), ("decoding", _DECODING)):
        for workload in load_workloads(names):
            _compare(f"{kind} {workload.name}", make_case(workload), False)
    _compare(f"one sequence of {_LONG[0]}", _decodes(_LONG), False)
    for workload in load_workloads(_TRAINING):
        _compare(f"training {workload.name}", make_case(workload), True)


def _compare(title: str, case: Case, train: bool) -> None:
    forwards = {each: _attention(case, batch_invariant=each) for each in (False, True)}
    calls = {each: make_call(forward, case, train) for each, forward in forwards.items()}
    _assert_close(calls[True]()[0], calls[False]()[0])
    with torch.set_grad_enabled(train):
        backends = [unattn.explain(*each.args, **each.keywords).backend for each in forwards.values()]
    plain, invariant = _time(calls).values()
    print(f"{title:28}{plain:10.1f}{invariant:10.1f}{invariant / plain - 1:+7.0%} ", *backends, flush=True)


def _appending_calls(case: Case) -> tuple[dict[str, Call], int]:
    """The last token of each sequence is written again and again."""
    w, pages = case.workload, case.pages
    query, cached = case.query.detach()[0, :, None], pages.lens - 1
    key, value = torch.randn(2, len(query), 1, w.heads_kv, w.dim).to(query)
    angles = torch.outer(torch.arange(float(w.longest[1])), 10000 ** -torch.linspace(0, 1, w.dim // 2))
    cos, sin = angles.cos().to(query), angles.sin().to(query)
    write = functools.partial(
        unattn.append_kv, pages.key, pages.value, key, value, cached, page_table=pages.table, query=query,
        rotary=(cos, sin),
    )  # fmt: skip

    def attend(query: Tensor) -> Tensor:
        lengths = {"page_table": pages.table, "seqlens_KV": pages.lens, "max_seqlen_KV": w.longest[1]}
        return unattn.attention(query, pages.key, pages.value, True, "bottom_right", **lengths)

    def fused() -> Tensor:
        return flash3_ops().fwd(
            q=query, k=pages.key, v=pages.value, k_new=key, v_new=value, seqused_k=cached, page_table=pages.table,
            rotary_cos=cos, rotary_sin=sin, softmax_scale=w.dim**-0.5, is_causal=True, is_rotary_interleaved=False,
        )[0]  # fmt: skip

    calls = {"attention": lambda: attend(query), "append": write, "append and attention": lambda: attend(write())}
    ours = attend(write())
    try:
        _assert_close(fused(), ours)
        calls["FA3 fused"] = fused
    except (ImportError, RuntimeError, AssertionError) as error:
        print(f"without FA3's fused call: {str(error).splitlines()[0]}")
    return calls, _count_launches(write)


def _decodes(lens: list[int]) -> Case:
    shape = {"name": "decodes", "heads": 32, "heads_kv": 8, "dim": 128, "causal": True, "page_size": 16}
    return make_case(read_workload(shape | {"lens_q": [1] * len(lens), "lens_kv": lens}))


def _attention(case: Case, **changes: Any) -> functools.partial:
    return functools.partial(unattn.attention, *case.operands, **unattn_options(case) | changes)


def _some_sequences(case: Case, rows: slice) -> Call:
    """Of a case with one query each, as a call that knows their own longest length."""
    lens, pages = case.workload.lens_kv[rows], case.pages
    options = unattn_options(case) | {
        "cumulative_seqlen_Q": case.offsets_q[: len(lens) + 1],
        "page_table": pages.table[rows].clone(),
        "seqlens_KV": pages.lens[rows].clone(),
        "max_seqlen_KV": max(lens),
    }
    return functools.partial(unattn.attention, case.query[:, rows].clone(), pages.key, pages.value, **options)


def _assert_close(result: Tensor, expected: Tensor) -> None:
    error = (result - expected).float().norm() / expected.float().norm()
    assert error < 0.02, f"the results differ by {error:.2g}"


def _time(calls: dict[Any, Call]) -> dict[Any, float]:
    replays = {name: _capture(call).replay for name, call in calls.items()}
    for replay in replays.values():
        replay()
    return time_calls(replays, torch.device("cuda", torch.cuda.current_device()), _EFFORT)


def _capture(call: Call) -> torch.cuda.CUDAGraph:
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        call(), call()
    with torch.cuda.graph(graph, stream=stream):
        call()
    return graph


def _count_launches(call: Call) -> int:
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        call()
        torch.cuda.synchronize()
    return sum(event.device_type == torch.autograd.DeviceType.CUDA for event in profile.events())


if __name__ == "__main__":
    main()
