"""FlashAttention-3 on a paged cache: its own build, vLLM's, and a cascade of two calls over a shared prefix.

An engine makes one schedule for all its layers, so that is made beforehand and is not timed.
"""

import functools
import importlib
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from unattn import _torch
from unattn.bench.pages import Pages
from unattn.bench.workloads import Case


def flash3_ops() -> Any:
    importlib.import_module("flash_attn_3._C")
    return torch.ops.flash_attn_3


@functools.cache
def vllm_ops() -> Any:
    return load_from_vllm("_vllm_fa3_C")


def load_from_vllm(name: str) -> Any:
    """The ops of one library, from vLLM's package or any folder on the path, since vLLM itself pins another torch."""
    for entry in sys.path:
        for folder in ("vllm/vllm_flash_attn/", "", "*/"):
            for library in Path(entry).glob(f"{folder}{name}*.so"):
                torch.ops.load_library(str(library))
                return getattr(torch.ops, name)
    raise ImportError(f"found no library {name}, which comes with vLLM")


def either_ops() -> Any:
    try:
        return vllm_ops()
    except (ImportError, OSError):
        return flash3_ops()


def whole_forward(ops: Any, case: Case) -> Callable[[], Tensor]:
    assert case.pages is not None and case.offsets_q is not None
    w = case.workload
    attend = _scheduled(ops, case, case.pages, case.offsets_q, w.longest[0], w.causal)
    return lambda: attend()[0][None]


def top_k_forward(ops: Any, case: Case) -> Callable[[], Tensor]:
    """Each query is a sequence of its own, and its list of keys is a table of pages of 1."""
    w, table = case.workload, flat_indices(case)[:, 0]
    key, value = (x.detach().flatten(0, 1)[:, None] for x in (case.key, case.value))
    pages = Pages(key, value, table, torch.full_like(table[:, 0], w.top_k), None)
    attend = _scheduled(ops, case, pages, torch.arange(len(table) + 1, device=table.device).int(), 1, False)
    return lambda: attend()[0].unflatten(0, (w.batch, w.seq_q))


def flat_indices(case: Case) -> Tensor:
    """[all queries, 1, top_k], into the keys of the whole batch."""
    assert case.pattern.arguments is not None
    indices, w = case.pattern.arguments["key_indices"], case.workload
    starts = torch.arange(w.batch, dtype=torch.int32, device=indices.device) * w.seq_kv
    return (indices + starts[:, None, None, None]).flatten(0, 1)


def cascade_forward(ops: Any, case: Case) -> Callable[[], Tensor]:
    """All the queries attend to the prefix as one sequence, and each to the rest of its own."""
    w, pages, offsets = case.workload, case.pages, case.offsets_q
    assert pages is not None and offsets is not None
    shared = w.shared_prefix // w.page_size
    length, descale = shared * w.page_size, None if pages.descale is None else pages.descale[:1]
    prefix = pages._replace(table=pages.table[:1, :shared], lens=pages.lens.new_full((1,), length), descale=descale)
    rest = pages._replace(table=pages.table[:, shared:].contiguous(), lens=pages.lens - length)
    attend_prefix = _scheduled(ops, case, prefix, offsets[[0, -1]], w.seq_q, False)
    attend_rest = _scheduled(ops, case, rest, offsets, w.longest[0], w.causal)
    merge = torch.compile(_merge, fullgraph=True, dynamic=False)
    return lambda: merge(*attend_prefix()[:2], *attend_rest()[:2])[None]


def _merge(first: Tensor, first_lse: Tensor, second: Tensor, second_lse: Tensor) -> Tensor:
    share = torch.sigmoid(second_lse - first_lse).T[..., None]
    return torch.lerp(first.float(), second.float(), share).to(first.dtype)


def _scheduled(
    ops: Any, case: Case, pages: Pages, offsets: Tensor, longest_q: int, is_causal: bool
) -> Callable[[], Any]:
    """A call that returns the output and the LSE first. The builds take float8 only for all three operands."""
    w, query = case.workload, case.query.detach().flatten(0, 1).to(pages.key.dtype)
    operands, page_size = {"q": query, "k": pages.key}, pages.key.shape[1]
    if w.latent:  # the value's part of the product is given apart
        operands = {"q": query[..., w.dim_v :], "k": pages.key[..., w.dim_v :], "q_v": query[..., : w.dim_v]}
    left, right = w.band if w.window else (-1, -1)
    # The schedule and the call must agree on these, or they would choose different splits.
    shared = {
        "cu_seqlens_q": offsets, "seqused_k": pages.lens, "max_seqlen_q": longest_q,
        "max_seqlen_k": pages.table.shape[1] * page_size, "is_causal": is_causal, "window_size_left": left,
        "window_size_right": right, "num_splits": 0, "sm_margin": 0,
    }  # fmt: skip
    schedule = _bind(
        ops.get_scheduler_metadata, shared, batch_size=len(pages.lens), num_heads=w.heads, num_heads_k=w.heads_kv,
        headdim=operands["q"].shape[2], headdim_v=w.dim_v, qkv_dtype=query.dtype, page_size=page_size,
        max_seqlen_k_new=0, has_softcap=w.softcap > 0,
    )()  # fmt: skip
    attend = _bind(
        ops.fwd, shared, **operands, v=pages.value, page_table=pages.table, q_descale=pages.descale,
        k_descale=pages.descale, v_descale=pages.descale, softmax_scale=w.dim**-0.5, softcap=float(w.softcap),
        is_rotary_interleaved=False, scheduler_metadata=schedule, attention_chunk=0, cp_world_size=1, cp_rank=0,
    )  # fmt: skip
    # A schedule holds a counter that each call must reset. So the call that is checked is not the first.
    attend()[0].fill_(torch.nan)
    return attend


def _bind(op: Any, shared: dict[str, Any], **own: Any) -> Callable[[], Any]:
    """The builds differ in their parameters, and vLLM's have no defaults. Those that are not given are None."""
    given = shared | own
    return functools.partial(op, **{name: given.get(name, default) for name, default in _torch.op_defaults(op).items()})
