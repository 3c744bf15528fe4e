"""unattn and its peers, each as a function from a case to a differentiable call."""

import functools
import importlib
import os
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from unattn import _torch
from unattn.bench import flashmla_peer, paged_peers
from unattn.bench.cudnn_peer import cudnn_forward
from unattn.bench.pages import Pages
from unattn.bench.patterns import relative_bias
from unattn.bench.peer_masks import all_indices, block_mask, dense_mask, visibility_of
from unattn.bench.workloads import Case
from unattn.frontend.attention import attention

Forward = Callable[[], Tensor]  # returns [batch, tokens, heads, dim_v]
Call = Callable[[], tuple[Tensor, ...]]  # returns the output, then the gradients of the case's `learned` if it trains

_FLEX_BLOCK = 128
_PACKAGES = {
    "flash-attn": "flash_attn.flash_attn_interface",
    "fa3": "flash_attn_3._C",
    "fa4": "flash_attn.cute.interface",
    "flex-fa4": "flash_attn.cute.interface",
    "natten": "natten.libnatten",
    "cudnn": "cudnn",
}
_LIBRARIES: dict[str, Callable[[], Any]] = {
    "vllm-fa3": paged_peers.vllm_ops,
    "fa3-cascade": paged_peers.either_ops,
    "flashmla": flashmla_peer.flashmla_ops,
}


class CannotRun(Exception):
    """The contender lacks a feature of the workload."""


def make_forward(contender: str, case: Case) -> Forward:
    """`contender` is a key of PEERS, "unattn" for `backend="auto"`, or "unattn:NAME" for that backend."""
    if contender in PEERS:
        if (case.pages or case.workload.top_k) and contender not in ("fa3", *_LIBRARIES):
            raise CannotRun(f"is not run on {'pages' if case.pages else 'lists of keys'}")
        if contender not in ("sdpa", "fa2", "flash-attn"):
            _refuse(case, "dropout")
        if case.workload.dtype == "float32" and contender not in ("sdpa", "flex", "natten"):
            raise CannotRun("has no float32")
        return PEERS[contender](case)
    backend, options = contender.partition(":")[2] or "auto", unattn_options(case)
    return functools.partial(attention, *case.operands, backend=backend, **options)


def make_call(forward: Forward, case: Case, train: bool) -> Call:
    def infer() -> tuple[Tensor, ...]:
        with torch.no_grad():
            return (forward(),)

    def differentiate() -> tuple[Tensor, ...]:
        out = forward()
        return out.detach(), *torch.autograd.grad(out, case.learned, case.grad_out)

    return differentiate if train else infer


def forget_compiled(contenders: Sequence[str]) -> None:
    """Call it between workloads. Each compiles the same function for flex, and would reach the limit on recompiling."""
    if {"flex", "flex-fa4", "fa3-cascade"} & set(contenders):
        torch.compiler.reset()


def why_missing(contender: str, device: torch.device) -> str | None:
    """Why a peer cannot run at all, or None."""
    if device.type != "cuda" and contender in PEERS.keys() - {"sdpa"}:
        return "needs a GPU"
    # Read at import. Without it, FlashAttention-4 compiles again in every process.
    os.environ.setdefault("FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED", "1")
    try:
        importlib.import_module(_PACKAGES.get(contender, "torch"))
        if contender in _LIBRARIES:
            _LIBRARIES[contender]()
    except Exception as error:
        return repr(error)
    return None


def unattn_options(case: Case) -> dict[str, Any]:
    workload, pattern = case.workload, case.pattern
    return {
        "is_causal": workload.causal,
        "causal_type": "bottom_right",
        "window_size": workload.window,
        "cumulative_seqlen_Q": case.offsets_q,
        "cumulative_seqlen_KV": case.offsets_kv,
        "seqlens_KV": case.key_lens,
        "max_seqlen_Q": workload.longest[0],
        "max_seqlen_KV": workload.longest[1],
        "attn_mask": case.bias,
        "softcap": workload.softcap,
        "sinks": case.sinks,
        "dropout_p": workload.dropout,
        "score_mod": None if pattern.table is None else relative_bias(pattern.table),
        **(pattern.arguments or {"mask_mod": pattern.visibility}),
        **({} if case.pages is None else _page_options(case.pages, workload.shared_prefix)),
    }


def _page_options(pages: Pages, shared_prefix: int) -> dict[str, Any]:
    return {
        "page_table": pages.table,
        "cumulative_seqlen_KV": None,
        "seqlens_KV": pages.lens,
        "shared_prefix": shared_prefix or None,
        "descale": None if pages.descale is None else (None, pages.descale, pages.descale),
    }


def _sdpa(case: Case) -> Forward:
    _refuse(case, "softcap", "sinks")
    w, table = case.workload, case.pattern.table
    is_causal = w.band == (-1, 0) and w.seq_q == w.seq_kv and not (w.lens_q or w.key_lens or w.bias or w.mask)
    visibility = None if is_causal else visibility_of(case)
    visible = None if visibility is None else dense_mask(case, visibility)
    if w.mask and visible is not None and visible.numel() >= 2**31:  # a fault would end the whole run
        raise CannotRun("needs a dense mask that 32-bit offsets may not reach")
    is_grouped = w.heads != w.heads_kv

    def make_mask() -> Tensor | None:
        bias = case.bias if table is None else relative_bias(table)(0, *all_indices(case)).to(case.query.dtype)
        if bias is None or visible is None:
            return visible if bias is None else bias
        return bias.masked_fill(~visible, -torch.inf)

    with torch.no_grad():
        ready = make_mask()
    ready = None if ready is None else ready.detach()

    def forward() -> Tensor:
        mask = make_mask() if case.parameter is not None and torch.is_grad_enabled() else ready  # what trains changes
        q, k, v = case.query.transpose(1, 2), case.key.transpose(1, 2), case.value.transpose(1, 2)
        out = F.scaled_dot_product_attention(q, k, v, mask, w.dropout, is_causal, enable_gqa=is_grouped)
        return out.transpose(1, 2)

    return forward


def _flash2(case: Case) -> Forward:
    """The FlashAttention-2 inside torch."""
    _refuse(case, "softcap", "sinks", "bias", "mask", "key_lens")
    w = case.workload
    if w.dim != w.dim_v:
        raise CannotRun("has no separate value head dim")
    window = {"window_size_left": w.band[0], "window_size_right": w.band[1]} if w.window else {}
    options = (case.offsets_q, case.offsets_kv, *w.longest, w.dropout, w.causal, False)
    return _flash_style(case, lambda *qkv: _torch.flash_forward(*qkv, *options, **window)[0])


def _flash2_package(case: Case) -> Forward:
    from flash_attn import flash_attn_func, flash_attn_varlen_func

    _refuse(case, "sinks", "bias", "mask", "key_lens")
    w, lengths = case.workload, _flash_lengths(case)
    if w.dim != w.dim_v:
        raise CannotRun("has no separate value head dim")
    attend = flash_attn_varlen_func if lengths else flash_attn_func
    options = {"dropout_p": w.dropout, "causal": w.causal, "window_size": w.band, "softcap": w.softcap}
    return _flash_style(case, functools.partial(attend, **options, **lengths))


def _natten(case: Case) -> Forward:
    import natten

    _refuse(case, "softcap", "sinks", "bias", "mask", "key_lens", "window")
    w = case.workload
    if w.causal and (w.seq_q, w.lens_q) != (w.seq_kv, w.lens_kv):
        raise CannotRun("aligns a causal mask top-left")
    names = ("cumulative_seqlen_Q", "cumulative_seqlen_KV", "max_seqlen_Q", "max_seqlen_KV")
    lengths = dict(zip(names, _flash_lengths(case).values(), strict=False))
    attend = functools.partial(natten.attention, case.query, case.key, case.value, w.causal, **lengths)
    # Its Hopper kernel's packed gradients depend on unwritten memory.
    return lambda: attend(backend="cutlass-fmha" if lengths and torch.is_grad_enabled() else None)


def _cudnn(case: Case) -> Forward:
    _refuse(case, "softcap", "sinks", "bias", "mask")
    return cudnn_forward(case)


class _Flash3(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any], num_splits: int) -> Tensor:
        out, lse, *_ = torch.ops.flash_attn_3.fwd(q=q, k=k, v=v, num_splits=num_splits, **options)
        ctx.save_for_backward(q, k, v, out, lse)
        ctx.options = options
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, lse = ctx.saved_tensors
        dq, dk, dv = (torch.empty_like(x) for x in (q, k, v))
        torch.ops.flash_attn_3.bwd(
            dout=grad_out, q=q, k=k, v=v, out=out, softmax_lse=lse, dq=dq, dk=dk, dv=dv, **ctx.options
        )
        return dq, dk, dv, None, None


def _flash3(case: Case) -> Forward:
    if case.pages or case.workload.top_k:
        return _on_pages(paged_peers.whole_forward, paged_peers.flash3_ops, case)
    _refuse(case, "sinks", "bias", "mask")
    w = case.workload
    options = _flash_lengths(case) | {"softmax_scale": w.dim**-0.5, "is_causal": w.causal, "softcap": w.softcap}
    if w.window:
        options |= {"window_size_left": w.band[0], "window_size_right": w.band[1]}
    num_splits = 1 if w.backward else 0  # the defaults of its training and its inference functions
    if case.key_lens is None or not w.backward:
        return _flash_style(case, lambda *qkv: _Flash3.apply(*qkv, options, num_splits))
    # Its backward gives a wrong dq for lengths without offsets.
    rows = torch.arange(w.batch + 1, dtype=torch.int32, device=case.query.device)
    options |= dict(
        cu_seqlens_q=rows * w.seq_q, cu_seqlens_k=rows * w.seq_kv, max_seqlen_q=w.seq_q, max_seqlen_k=w.seq_kv
    )
    operands = (case.query, case.key, case.value)
    return lambda: _Flash3.apply(*(x.flatten(0, 1) for x in operands), options, num_splits).unflatten(0, (w.batch, -1))


def _vllm_flash3(case: Case) -> Forward:
    return _on_pages(paged_peers.whole_forward, paged_peers.vllm_ops, case)


def _cascade(case: Case) -> Forward:
    _refuse(case, "window")
    w = case.workload
    if not w.shared_prefix or any(
        kv - q < w.shared_prefix for q, kv in zip(w.lens_q or (), w.lens_kv or (), strict=True)
    ):
        raise CannotRun("is for queries that follow a shared prefix")
    return _on_pages(paged_peers.cascade_forward, paged_peers.either_ops, case)


def _on_pages(make: Callable[[Any, Case], Forward], load: Callable[[], Any], case: Case) -> Forward:
    w = case.workload
    if case.pages is None and not w.top_k:
        raise CannotRun("is for workloads with pages or top_k")
    _refuse(case, "sinks", *(("causal", "window", "bias") if w.top_k else ()), *(["fp8_cache"] if w.latent else []))
    return _only_forward((paged_peers.top_k_forward if w.top_k else make)(load(), case))


def _flashmla(case: Case) -> Forward:
    w = case.workload
    if reason := flashmla_peer.why_not(w):
        raise CannotRun(reason)
    _refuse(case, "softcap", "sinks", "bias", "window", "fp8_cache", *(["causal"] if w.top_k else []))
    if w.top_k and case.query.dtype != torch.bfloat16:
        raise CannotRun("takes lists of keys only in bfloat16")
    make = flashmla_peer.top_k_forward if w.top_k else flashmla_peer.paged_forward
    return _only_forward(make(flashmla_peer.flashmla_ops(), case))


def _only_forward(forward: Forward) -> Forward:
    def refuse_training() -> Tensor:
        if torch.is_grad_enabled():
            raise CannotRun("has no backward pass here")
        return forward()

    return refuse_training


def _flash4(case: Case) -> Forward:
    from flash_attn.cute.interface import flash_attn_func, flash_attn_varlen_func

    _refuse(case, "bias", "mask")
    w, lengths = case.workload, _flash_lengths(case)
    options = lengths | {"causal": w.causal, "softcap": w.softcap, "learnable_sink": case.sinks}
    if w.window:
        options["window_size"] = tuple(None if reach == -1 else reach for reach in w.band)
    attend = flash_attn_varlen_func if lengths else flash_attn_func
    return _flash_style(case, lambda *qkv: attend(*qkv, **options)[0])


def _flex(case: Case) -> Forward:
    size = case.pattern.block_size
    if size is None or size % _FLEX_BLOCK != 64:
        return _compiled_flex(case, _FLEX_BLOCK, None)
    # Its forward kernel can follow smaller blocks. Its backward kernel's tiles are fixed.
    small = _compiled_flex(case, 64, {"BLOCK_M": 64, "BLOCK_N": 64})
    large = _compiled_flex(case, _FLEX_BLOCK, None)
    return lambda: large() if torch.is_grad_enabled() else small()


def _flex_on_flash4(case: Case) -> Forward:
    if not case.workload.mask:
        raise CannotRun("is for workloads with a mask")
    _refuse(case, "sinks", "learns_bias")
    return _compiled_flex(case, _FLEX_BLOCK, {"BACKEND": "FLASH"})


def _compiled_flex(case: Case, block_size: int, kernel_options: Any) -> Forward:
    from torch.nn.attention.flex_attention import AuxRequest, flex_attention

    w, bias, sinks, softcap = case.workload, case.bias, case.sinks, case.workload.softcap
    visibility, table = visibility_of(case), case.pattern.table
    blocks = None if visibility is None else block_mask(case, visibility, block_size)
    options: dict[str, Any] = {"enable_gqa": w.heads != w.heads_kv, "kernel_options": kernel_options}

    def attend(q: Tensor, k: Tensor, v: Tensor, table: Tensor | None) -> Tensor:
        def modify(score: Tensor, row: Tensor, head: Tensor, i: Tensor, j: Tensor) -> Tensor:
            score = softcap * torch.tanh(score / softcap) if softcap else score
            score = score if table is None else relative_bias(table)(score, row, head, i, j)
            return score if bias is None else score + bias[0, head, i, j]

        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        if sinks is None:
            return flex_attention(q, k, v, modify, blocks, **options).transpose(1, 2)
        out, aux = flex_attention(q, k, v, modify, blocks, **options, return_aux=AuxRequest(lse=True))
        assert aux.lse is not None
        return (out * torch.sigmoid(aux.lse - sinks[:, None])[..., None]).to(q.dtype).transpose(1, 2)

    compiled = torch.compile(attend, fullgraph=True, dynamic=False)
    frozen = None if table is None else table.detach()  # FlashAttention-4 refuses a capture that needs a gradient
    return lambda: compiled(case.query, case.key, case.value, table if torch.is_grad_enabled() else frozen)


PEERS: dict[str, Callable[[Case], Forward]] = {
    "sdpa": _sdpa,
    "fa2": _flash2,
    "flash-attn": _flash2_package,
    "natten": _natten,
    "cudnn": _cudnn,
    "flex": _flex,
    "fa3": _flash3,
    "fa4": _flash4,
    "flex-fa4": _flex_on_flash4,
    "vllm-fa3": _vllm_flash3,
    "fa3-cascade": _cascade,
    "flashmla": _flashmla,
}


def _refuse(case: Case, *features: str) -> None:
    if lacking := [feature for feature in features if getattr(case.workload, feature)]:
        raise CannotRun(f"has no {' or '.join(lacking)}")


def _flash_lengths(case: Case) -> dict[str, Any]:
    if case.offsets_q is None:
        return {} if case.key_lens is None else {"seqused_k": case.key_lens}
    names = ("cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k")
    return dict(zip(names, (case.offsets_q, case.offsets_kv, *case.workload.longest), strict=True))


def _flash_style(case: Case, attend: Callable[..., Tensor]) -> Forward:
    """The FlashAttentions take packed input without its batch axis."""
    if case.offsets_q is None:
        return functools.partial(attend, case.query, case.key, case.value)
    return lambda: attend(case.query.squeeze(0), case.key.squeeze(0), case.value.squeeze(0)).unsqueeze(0)
