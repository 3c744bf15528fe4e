"""One call of `attention`, in flash-attn's conventions."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from unattn import _torch
from unattn.arguments.scalars import read_bound
from unattn.compat.flash_common.arguments import as_number, read_window
from unattn.compat.patching import counting
from unattn.frontend.attention import attention
from unattn.frontend.tensors import check_tensor


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: Any,
    causal: Any,
    window_size: Any,
    softcap: Any,
    deterministic: Any,
    return_lse: Any,
    qv: Tensor | None = None,
    attention_chunk: Any = 0,
    *,
    dropout_p: Any = 0.0,
    alibi_slopes: Tensor | None = None,
    descale: tuple[Tensor | None, ...] | None = None,
    q_offsets: Tensor | None = None,
    k_offsets: Tensor | None = None,
    q_lens: Tensor | None = None,
    k_lens: Tensor | None = None,
    table: Tensor | None = None,
    longest_q: int | None = None,
    longest_k: int | None = None,
) -> Any:
    """`out`, or with it the LSE, whose last two axes are heads and tokens."""
    if not (isinstance(q, Tensor) and isinstance(k, Tensor) and isinstance(v, Tensor)):
        for name, tensor in (("q", q), ("k", k), ("v", v)):
            check_tensor(name, tensor)
    if qv is not None:
        q, k = _with_values(q, k, v, qv, descale)
    mask_mod = None
    if attention_chunk:
        mask_mod = _in_one_chunk(attention_chunk, _lengths(k, k_offsets, k_lens) - _lengths(q, q_offsets, q_lens))
    run: Callable[..., Any] = attention
    is_for_inference = table is not None or k.itemsize == 1
    if is_for_inference and torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad):
        run = _attend_without_backward
    elif _torch.is_any_autocast_enabled() and q.itemsize == 2 and q.dtype == k.dtype == v.dtype:
        run = _attend_without_autocast
    if "flash_attn" in counting.patched and not torch.compiler.is_compiling():
        run = _counted(run)
    results = run(
        q, k, v, bool(causal), "bottom_right", q_lens, k_lens, bool(return_lse),
        scale=as_number(softmax_scale), layout="bshd" if q_offsets is None else "thd",
        cumulative_seqlen_Q=q_offsets, cumulative_seqlen_KV=k_offsets, max_seqlen_Q=longest_q, max_seqlen_KV=longest_k,
        page_table=table, window_size=read_window(window_size), alibi_slopes=alibi_slopes,
        softcap=as_number(softcap) if softcap and softcap > 0 else None, dropout_p=as_number(dropout_p),
        descale=descale, deterministic=True if deterministic else None, mask_mod=mask_mod,
    )  # fmt: skip
    return (results[0], results[1].squeeze(-1).transpose(-1, -2)) if return_lse else results


def _counted(run: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: counting.counted("flash_attn", run, args, kwargs)


def _attend_without_autocast(q: Tensor, *args: Any, **kwargs: Any) -> Any:
    """flash-attn keeps the dtype of its inputs."""
    with torch.autocast(q.device.type, enabled=False):
        return attention(q, *args, **kwargs)


def _attend_without_backward(q: Tensor, k: Tensor, v: Tensor, *args: Any, **kwargs: Any) -> Any:
    """flash-attn runs such a call though its inputs require gradients, so the refusal waits for the backward pass."""
    results = _attend_without_autocast(q.detach(), k.detach(), v.detach(), *args, **kwargs)
    if isinstance(results, tuple):
        return tuple(_NoBackward.apply(result, q, k, v) for result in results)
    return _NoBackward.apply(results, q, k, v)


class _NoBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, result: Tensor, *inputs: Tensor) -> Tensor:
        return result.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        raise RuntimeError("attention over a paged cache or float8 inputs is for inference, and has no backward pass")


def _with_values(q: Tensor, k: Tensor, v: Tensor, qv: Tensor, descale: Any) -> tuple[Tensor, Tensor]:
    """q.k + qv.v is one dot product, of the two side by side."""
    check_tensor("qv", qv)
    if qv.shape != (*q.shape[:-1], v.shape[-1]):
        raise ValueError(f"qv must have q's shape with v's head dim, {v.shape[-1]}, got shape {tuple(qv.shape)}")
    if descale is not None or k.itemsize == 1:
        raise ValueError(f"qv cannot come with float8 inputs or their descales, got k of {k.dtype}")
    if _are_side_by_side(v, k):  # as in a latent cache, which is then not copied
        return torch.cat((qv, q), -1), v.as_strided((*v.shape[:-1], v.shape[-1] + k.shape[-1]), v.stride())
    return torch.cat((qv, q), -1), torch.cat((v, k), -1)


def _are_side_by_side(first: Tensor, second: Tensor) -> bool:
    return (
        not (_torch.is_traced() or first.requires_grad or second.requires_grad)
        and _torch.share_storage(first, second)
        and (first.dtype, first.shape[:-1], first.stride()) == (second.dtype, second.shape[:-1], second.stride())
        and second.storage_offset() == first.storage_offset() + first.shape[-1] * first.stride(-1)
    )


def _in_one_chunk(chunk: Any, shift: Tensor) -> Callable[..., Any]:
    """A query sees the chunk of keys that holds its place on the diagonal."""
    size = read_bound("attention_chunk", as_number(chunk))
    return lambda b, h, q, kv: (q + shift[b]) // size == kv // size


def _lengths(tensor: Tensor, offsets: Tensor | None, lens: Tensor | None) -> Tensor:
    if lens is not None:
        return lens.to(tensor.device)
    if offsets is not None:
        return offsets.diff().to(tensor.device)
    return torch.full(tensor.shape[:1], tensor.shape[1], device=tensor.device)
