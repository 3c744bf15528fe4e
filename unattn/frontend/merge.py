"""Combines attention over disjoint sets of keys."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from unattn import _torch
from unattn.frontend.tensors import check_tensor
from unattn.kernels.triton.utility import runs_on, try_merge, try_unmerge

_FUSED_DTYPES, _MOST_FUSED_ROWS, _WIDEST_FUSED_ROW = (torch.float16, torch.bfloat16, torch.float32), 2**30, 4096


def merge_attentions(outs: Sequence[Tensor], lses: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Return `(out, lse)` over the union of the parts' keys. Differentiable. Give sinks to one part only.

    Each part is what `attention(..., return_lse=True)` returned for the same queries, in any one layout.
    """
    _check_parts(outs, lses)
    if _can_fuse(*outs, *lses) and outs[0].dtype in _FUSED_DTYPES and all(x.dtype == torch.float32 for x in lses):
        return _FusedMerge.apply(*outs, *lses)
    return _merge(outs, lses)


def _merge(outs: Sequence[Tensor], lses: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    shares, lse = _shares(lses)
    out = outs[0] * shares[0]
    for part, share in zip(outs[1:], shares[1:], strict=True):
        out = out + part * share
    return out.to(outs[0].dtype), lse


def _shares(lses: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Each part's share of the softmax, stacked, and the LSE of the whole."""
    dtype = torch.promote_types(lses[0].dtype, torch.float32)
    stacked = torch.stack(list(lses)).to(dtype)
    # Rows that no part sees are kept away from inf - inf and log 0, whose gradients would be NaN.
    peak = stacked.detach().amax(0)
    unseen = peak == -math.inf
    weights = torch.exp(stacked - peak.masked_fill(unseen, 0))
    total = weights.sum(0).masked_fill(unseen, 1)
    return weights / total, peak + total.log()


def _can_fuse(*tensors: Tensor) -> bool:
    """The compiler fuses the formula by itself, and transforms and tensor subclasses need to see it."""
    if _torch.is_traced() or _torch.is_forward_ad_active() or not runs_on(tensors[0].device):
        return False
    first = tensors[0]
    fits = (
        first.ndim > 1
        and 0 < first.numel() < _MOST_FUSED_ROWS * first.shape[-1]
        and first.shape[-1] <= _WIDEST_FUSED_ROW
    )
    return fits and all(map(_torch.is_plain, tensors))


class _FusedMerge(torch.autograd.Function):
    """One pass over the outputs in each direction, and no float32 copy of them. It takes the outputs, then the LSEs."""

    @staticmethod
    def forward(ctx: Any, *parts: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(*parts)
        outs, lses = _halves(parts)
        rows = _Rows(outs[0])
        out, lse = rows.empty_like(outs[0]), rows.empty_like(lses[0])
        located = [(rows(x)[None, :, None], rows(y), None, 0) for x, y in zip(outs, lses, strict=True)]
        return (out, lse) if try_merge(rows(out)[None, :, None], lse, located) else _merge(outs, lses)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        outs, lses = _halves(ctx.saved_tensors)
        (grad_out, grad_lse), (shares, _), rows = upstream, _shares(lses), _Rows(outs[0])
        can_fuse = not torch.is_grad_enabled() and _can_fuse(grad_out)
        grads, dots = [], []
        for part, share in zip(outs, shares, strict=True):
            if can_fuse:
                grad, dot = rows.empty_like(part), rows.empty_like(share)
            if not (can_fuse and try_unmerge(rows(grad), dot, rows(grad_out), rows(part), rows(share))):
                grad = (grad_out * share).to(part.dtype)
                dot = (grad_out.to(share.dtype) * part).sum(-1, keepdim=True)
            grads.append(grad)
            dots.append(dot)
        stacked = torch.stack(dots)
        return *grads, *(shares * (stacked - (shares * stacked).sum(0) + grad_lse))


class _Rows:
    """Gives [rows, last axis] of a tensor, in the order in which a part's rows lie in memory. That spares it a copy."""

    def __init__(self, part: Tensor) -> None:
        self._order = [*sorted(range(part.ndim - 1), key=lambda axis: -part.stride()[axis]), part.ndim - 1]

    def __call__(self, tensor: Tensor) -> Tensor:
        return tensor.permute(self._order).flatten(0, -2).contiguous()

    def empty_like(self, tensor: Tensor) -> Tensor:
        return torch.empty_permuted(tensor.shape, self._order, dtype=tensor.dtype, device=tensor.device)


def _halves(parts: Sequence[Tensor]) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
    return parts[: len(parts) // 2], parts[len(parts) // 2 :]


def _check_parts(outs: Sequence[Tensor], lses: Sequence[Tensor]) -> None:
    if not isinstance(outs, (list, tuple)) or not isinstance(lses, (list, tuple)):
        raise TypeError(f"outs and lses must be lists or tuples, got {type(outs).__name__} and {type(lses).__name__}")
    if not outs or len(outs) != len(lses):
        raise ValueError(f"outs and lses must have the same positive length, got {len(outs)} and {len(lses)}")
    first = outs[0]
    check_tensor("outs[0]", first)
    for index, (out, lse) in enumerate(zip(outs, lses, strict=True)):
        for name, part, shape in (("outs", out, first.shape), ("lses", lse, (*first.shape[:-1], 1))):
            check_tensor(f"{name}[{index}]", part, first.device)
            if not part.is_floating_point():
                raise TypeError(f"{name}[{index}] must have a float dtype, got {part.dtype}")
            if part.shape != shape:
                raise ValueError(f"{name}[{index}] must have shape {tuple(shape)}, got {tuple(part.shape)}")
        if out.dtype != first.dtype:
            raise TypeError(f"outs[{index}] must have the dtype of outs[0], {first.dtype}, got {out.dtype}")
