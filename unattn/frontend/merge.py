"""Combines attention over disjoint sets of keys."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from unattn.frontend.tensors import check_tensor


def merge_attentions(outs: Sequence[Tensor], lses: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Return `(out, lse)` over the union of the parts' keys. Differentiable. Give sinks to one part only.

    Each part is what `attention(..., return_lse=True)` returned for the same queries, in any one layout.
    """
    _check_parts(outs, lses)
    dtype = torch.promote_types(lses[0].dtype, torch.float32)
    stacked = torch.stack(list(lses)).to(dtype)
    # Rows that no part sees are kept away from inf - inf and log 0, whose gradients would be NaN.
    peak = stacked.detach().amax(0)
    unseen = peak == -math.inf
    weights = torch.exp(stacked - peak.masked_fill(unseen, 0))
    total = weights.sum(0).masked_fill(unseen, 1)
    shares = weights / total
    out = outs[0] * shares[0]
    for part, share in zip(outs[1:], shares[1:], strict=True):
        out = out + part * share
    return out.to(outs[0].dtype), peak + total.log()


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
