"""Running totals of the calls' results, in at least float32.

A first part that covers every row is kept as it is, and is widened only if a second one comes.
"""

import math
import warnings

import torch
from torch import Tensor

from unattn.device import describe_device
from unattn.dispatch.registry import backends_named, why_unusable
from unattn.distributed.rows import Rows
from unattn.problem import Problem, lse_dtype

_triton_has_failed = False


class GradientTotal:
    def __init__(self, like: Tensor, dtype: torch.dtype) -> None:
        self._like, self._dtype = like, dtype
        self._total: Tensor | None = None

    def add(self, rows: Rows, part: Tensor) -> None:
        like, wide = self._like, lse_dtype(self._dtype)
        if self._total is None and rows.covers(like.shape[1]):
            self._total = part
            return
        self._total = like.new_zeros(like.shape, dtype=wide) if self._total is None else self._total.to(wide)
        rows.add(self._total, 1, part)

    def result(self) -> Tensor:
        return torch.zeros_like(self._like, dtype=self._dtype) if self._total is None else self._total.to(self._dtype)


class SoftmaxTotal:
    """`merge_attentions` in place, for `parts` parts that come one at a time and each hold some of the rows."""

    def __init__(self, problem: Problem, parts: int) -> None:
        self._problem, self._parts_left = problem, parts
        self._totals: tuple[Tensor, Tensor] | None = None

    def add(self, rows: Rows, out: Tensor, lse: Tensor) -> None:
        self._parts_left -= 1
        is_whole, wide = rows.covers(self._problem.q.tokens), self._problem.lse_dtype
        if self._totals is None and is_whole:
            self._totals = out, lse
            return
        total_out, total_lse = self._totals or self._nothing()
        old_lse = rows.take(total_lse, 2)
        # Where neither side saw a key, the difference is NaN.
        share = torch.sigmoid(lse - old_lse).masked_fill_(lse == -math.inf, 0).transpose(1, 2)
        rows.put(total_lse, 2, torch.logaddexp(old_lse, lse))
        if is_whole:
            target = out if self._parts_left == 0 else total_out
            if self._parts_left and total_out.dtype != wide:
                target = torch.empty_like(total_out, dtype=wide)
            _blend(total_out, out, share, target)
            total_out = target
        else:
            total_out = total_out.to(wide)
            old_out = rows.take(total_out, 1)
            _blend(old_out, out, share, old_out)
            if not rows.is_slice:
                rows.put(total_out, 1, old_out)
        self._totals = total_out, total_lse

    def result(self) -> tuple[Tensor, Tensor]:
        out, lse = self._totals or self._nothing()
        return out.to(self._problem.out_dtype), lse

    def _nothing(self) -> tuple[Tensor, Tensor]:
        problem, q = self._problem, self._problem.q
        out = torch.zeros(
            q.batch, q.tokens, problem.heads, problem.dim_v, dtype=problem.lse_dtype, device=problem.device
        )
        return out, out.new_full((q.batch, problem.heads, q.tokens), -math.inf)


def _blend(old: Tensor, new: Tensor, share: Tensor, target: Tensor) -> None:
    """target = old + share * (new - old), in the dtype of `share`. `target` may be either of the two."""
    if new.dtype == share.dtype:
        torch.lerp(old, new, share[..., None], out=target)
    elif not (new.is_cuda and new.numel() and _blend_in_one_kernel(old, new, share, target)):
        target.copy_(torch.lerp(old.to(share.dtype), new.to(share.dtype), share[..., None]))


def _blend_in_one_kernel(old: Tensor, new: Tensor, share: Tensor, target: Tensor) -> bool:
    """Returns whether it could."""
    global _triton_has_failed
    if _triton_has_failed or why_unusable(backends_named("triton")[0], describe_device(new.device)):
        return False
    try:
        from unattn.distributed.blend import blend

        with torch.cuda.device(new.device):
            blend(old, new, share.contiguous(), target)
    except Exception as error:  # Triton needs a C compiler, which the attention kernel may have done without
        _triton_has_failed = True
        warnings.warn(f"unattn merges partial outputs more slowly, because Triton failed: {error!r}", stacklevel=2)
    return not _triton_has_failed
