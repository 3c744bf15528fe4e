"""FlashMLA, as built in vLLM: dense decoding from a paged latent cache, and its prefill over lists of keys."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from unattn.bench.paged_peers import flat_indices, load_from_vllm
from unattn.bench.workloads import Case, Workload

_PAGE_SIZE, _TOP_K_MULTIPLE = 64, 128


@functools.cache
def flashmla_ops() -> Any:
    return load_from_vllm("_flashmla_C")


def why_not(w: Workload) -> str | None:
    if not (w.latent and (w.heads_kv, w.dim, w.dim_v) == (1, 576, 512)):
        return "is for one latent head of 576/512"
    if w.top_k:
        fits = w.heads in (64, 128) and w.top_k % _TOP_K_MULTIPLE == 0
        return None if fits else f"takes lists of a multiple of {_TOP_K_MULTIPLE} keys, for 64 or 128 heads"
    fits = w.page_size == _PAGE_SIZE and len(set(w.lens_q or ())) == 1
    return None if fits else f"takes pages of {_PAGE_SIZE}, and as many queries in every sequence"


def top_k_forward(ops: Any, case: Case) -> Callable[[], Tensor]:
    w, (query, key) = case.workload, (x.detach().flatten(0, 1) for x in (case.query, case.key))
    arguments = query, key, flat_indices(case), w.dim**-0.5, w.dim_v, None, None, None
    return lambda: ops.sparse_prefill_fwd(*arguments)[0].unflatten(0, (w.batch, w.seq_q))


def paged_forward(ops: Any, case: Case) -> Callable[[], Tensor]:
    """The first call makes the schedule, which an engine shares among its layers, so that is not timed."""
    w, pages = case.workload, case.pages
    assert pages is not None
    query = case.query.detach()[0].unflatten(0, (len(pages.lens), -1))
    attend = functools.partial(
        ops.dense_decode_fwd, query, pages.key, w.dim_v, pages.lens, pages.table, w.dim**-0.5, w.causal
    )
    schedule = attend(None, None, None)[2:]
    return lambda: attend(*schedule, None)[0].flatten(0, 1)[None]
