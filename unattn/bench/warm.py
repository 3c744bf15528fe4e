"""Fills the disk caches of the contenders that compile, from parallel processes."""

import concurrent.futures
import multiprocessing
import os
import sys
import time
from collections.abc import Sequence

import torch

from unattn.bench.contenders import PEERS, forget_compiled, make_call, make_forward, why_missing
from unattn.bench.workloads import Workload, make_case

_PRECOMPILED = ("sdpa", "fa2", "flash-attn", "natten", "cudnn", "fa3", "vllm-fa3", "flashmla")


def warm_caches(
    workloads: Sequence[Workload],
    contenders: Sequence[str],
    passes: Sequence[str],
    device: torch.device,
    dtype: torch.dtype,
    processes: int,
) -> None:
    start = time.perf_counter()
    with concurrent.futures.ProcessPoolExecutor(processes, multiprocessing.get_context("spawn")) as pool:
        jobs = {
            pool.submit(_run_once, workload, contender, passes, device, dtype): f"{contender} on {workload.name}"
            for contender in contenders
            if contender not in _PRECOMPILED
            for workload in workloads
            if not _would_skip(contender, workload)
        }
        for job in concurrent.futures.as_completed(jobs):
            if failure := job.exception() or job.result():
                print(f"not warmed: {jobs[job]}: {failure}", file=sys.stderr)
    print(f"warmed the caches in {time.perf_counter() - start:.0f} s", file=sys.stderr)


def _would_skip(contender: str, workload: Workload) -> bool:
    if contender == "fa3-cascade":
        return not workload.shared_prefix
    if workload.page_size or workload.top_k:
        return contender in PEERS
    return contender == ("fa4" if workload.mask else "flex-fa4")


def _run_once(
    workload: Workload, contender: str, passes: Sequence[str], device: torch.device, dtype: torch.dtype
) -> str | None:
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # the cores are taken already
    if missing := why_missing(contender, device):
        return missing
    forget_compiled([contender])
    try:
        case = make_case(workload, device, dtype)
        forward = make_forward(contender, case)
        for which in workload.passes_among(passes):
            make_call(forward, case, which == "train")()
    except Exception as error:
        return repr(error)[:200]  # as text, since not every exception can be pickled
    finally:
        torch.cuda.empty_cache()
    return None
