"""What kernels with FlashAttention's calling convention share."""

import abc
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from unattn.backends.base import Backend
from unattn.backends.common import gaps
from unattn.backends.common.memory import accumulator_refusals, aligned, size_refusals
from unattn.device import Device
from unattn.problem import UNBOUNDED, Gradients, Inputs, Outputs, Problem
from unattn.rounding import round_up

GRID_LIMIT = 65535
_SMALL_SHARED_MEMORY = (86, 89, 120, 121)
_MAX_DROPOUT = 0.9


class FlashStyle(Backend):
    """Its kernel takes a side with offsets as [tokens, heads, dim], and the LSE of such queries is [heads, tokens]."""

    device_types = ("cuda",)
    head_dim_multiple = 8
    max_head_dim = 256
    max_batch_and_heads = GRID_LIMIT
    empty_lse: float | None  # what it gives a query that sees no key; None if neither that nor its output is known

    @abc.abstractmethod
    def locate(self, problem: Problem, inputs: Inputs, backward: bool) -> Inputs:
        """`inputs`, with the offsets and lengths that the kernel is to be given."""

    @abc.abstractmethod
    def run_forward(self, problem: Problem, given: Inputs) -> tuple[Tensor, Tensor, Tensor | None]:
        """The kernel's output, LSE and RNG state."""

    @abc.abstractmethod
    def run_backward(
        self, problem: Problem, given: Inputs, outputs: Outputs, grad_out: Tensor, grad_lse: Tensor | None
    ) -> Sequence[Tensor]: ...

    def refusals(self, problem: Problem, device: Device, backward: bool) -> list[str]:
        reasons = super().refusals(problem, device, backward) + size_refusals(problem)
        if backward:
            q, padding = problem.q, 128 * _segments(problem)
            rows = q.batch * round_up(q.tokens, 128) if gaps.is_dense(problem) else q.batch * q.tokens + padding
            reasons += accumulator_refusals(problem, rows)
        return reasons

    def forward(self, problem: Problem, inputs: Inputs) -> Sequence[Any]:
        given = _as_given(self.locate(problem, inputs, backward=False))
        out, lse, rng_state = self.run_forward(problem, given)
        wanted = lse if problem.needs_lse else None
        if given.q_offsets is not None:
            rows = (problem.q.batch, problem.q.tokens)
            out, wanted = out.unflatten(0, rows), None if wanted is None else wanted.unflatten(1, rows).transpose(0, 1)
        (out,) = gaps.clear_outside(self._defined_queries(problem, inputs), out, lse=wanted)
        if wanted is not None and self.empty_lse == math.inf and gaps.may_have_keyless_queries(problem):
            wanted.nan_to_num_(math.nan, -math.inf, -math.inf)
        return out, wanted, None, rng_state.view(torch.int64) if problem.dropout_p and rng_state is not None else None

    def backward(
        self, problem: Problem, inputs: Inputs, outputs: Outputs, grad_out: Tensor, grad_lse: Tensor | None
    ) -> Gradients:
        given = _as_given(self.locate(problem, inputs, backward=True))
        is_flat, lse = given.q_offsets is not None, outputs.lse
        # Padding may be given as queries over no keys.
        if self.empty_lse != -math.inf and (gaps.may_have_keyless_queries(problem) or _has_gaps(problem)):
            lse = gaps.silenced(lse, self.empty_lse or gaps.SILENT_LSE)
        if is_flat:
            lse, grad_lse = _flat_lse(lse), None if grad_lse is None else _flat_lse(grad_lse)
        outputs = outputs._replace(out=_operand(outputs.out, is_flat), lse=lse)
        dq, dk, dv, *rest = self.run_backward(
            problem, given, outputs, _operand(grad_out.contiguous(), is_flat), grad_lse
        )
        dq, dk, dv = dq.view(inputs.query.shape), dk.view(inputs.key.shape), dv.view(inputs.value.shape)
        (dq,) = gaps.clear_outside(self._defined_queries(problem, inputs), dq)
        if given.kv_lens is not None:  # then its offsets still mark the rows, and need not be made again
            inputs = inputs._replace(kv_offsets=given.kv_offsets)
        dk, dv = gaps.clear_outside(self._defined_keys(problem, inputs), dk, dv)
        return Gradients(dq, dk, dv, None, *rest)

    def _defined_queries(self, problem: Problem, inputs: Inputs) -> gaps.Extents | None:
        if self.empty_lse is None:
            return gaps.seeing_queries(problem, inputs)
        return None if problem.q.form == "dense" else gaps.query_extents(problem, inputs)

    def _defined_keys(self, problem: Problem, inputs: Inputs) -> gaps.Extents | None:
        if self.empty_lse is None:
            return gaps.queried_keys(problem, inputs)
        return None if problem.kv.form == "dense" else gaps.key_extents(problem, inputs)


def by_offsets_alone(problem: Problem, inputs: Inputs) -> Inputs:
    """For a kernel that knows no gaps.

    Each sequence that may have one becomes three: itself, its spare queries over no keys, and no queries over its spare
    keys. The padding then meets nothing, whatever it holds.
    """
    queries = gaps.query_extents(problem, inputs)
    if problem.kv.form == "paged":
        assert inputs.kv_lens is not None and inputs.q_lens is None
        kv_offsets = F.pad(inputs.kv_lens.cumsum(0, dtype=torch.int32), (1, 0))
        return inputs._replace(q_offsets=queries.offsets, kv_offsets=kv_offsets, kv_lens=None)
    keys = gaps.key_extents(problem, inputs)
    if not _has_gaps(problem):
        return inputs._replace(q_offsets=queries.offsets, kv_offsets=keys.offsets)
    q_ends, kv_ends = _ends(queries), _ends(keys)
    return inputs._replace(
        q_offsets=_interleave(queries.offsets, q_ends, queries.offsets[1:]),
        kv_offsets=_interleave(keys.offsets, kv_ends, kv_ends),
        q_lens=None,
        kv_lens=None,
        alibi=None if inputs.alibi is None else inputs.alibi[:, None].expand(-1, 3, -1).flatten(0, 1),
    )


def by_offsets_and_lengths(problem: Problem, inputs: Inputs, backward: bool) -> Inputs:
    """For a kernel that takes the lengths in use beside the offsets, or beside a batch axis."""
    # Given lengths without offsets, FlashAttention-3's backward sums every row's dq in one place.
    if problem.kv.is_packed or (backward and not gaps.is_dense(problem)):
        q_offsets = gaps.query_extents(problem, inputs).offsets
        has_same_rows = inputs.q_offsets is inputs.kv_offsets and problem.q.tokens == problem.kv.tokens
        kv_offsets = q_offsets if has_same_rows else gaps.key_extents(problem, inputs).offsets
        return inputs._replace(q_offsets=q_offsets, kv_offsets=kv_offsets)
    return inputs


def flash2_refusals(problem: Problem, device: Device, backward: bool) -> list[str]:
    """The limits of FlashAttention-2, and of the kernels that copy its interface."""
    reasons = []
    queries, keys, dim = problem.q.longest, problem.kv.longest, problem.dim
    # It takes a right bound of the key count for none, and none for the key count.
    if problem.right >= keys or (problem.right == UNBOUNDED != problem.left and queries - 1 > keys):
        reasons.append(f"gets this window wrong with more queries than keys ({queries} over {keys})")
    if problem.dropout_p > _MAX_DROPOUT:
        reasons.append(f"draws dropout from 8 bits, too few for dropout_p above {_MAX_DROPOUT}")
    if problem.sequences <= GRID_LIMIT < _segments(problem):
        reasons.append(f"takes up to {GRID_LIMIT // 3} padded or gapped sequences, not {problem.sequences}")
    if backward and device.capability in _SMALL_SHARED_MEMORY and dim > 192 and (dim <= 224 or problem.dropout_p):
        reasons.append(f"has too little shared memory on {device.arch} for this backward pass at head dim {dim}")
    return reasons


def flash2_band(problem: Problem) -> tuple[bool, int, int]:
    """Whether it is causal, and the window."""
    if problem.is_causal and problem.alibi:
        # Its causal kernel leaves the query's position out of ALiBi, which shifts the LSE. A window does not.
        return False, problem.kv.longest - 1, 0
    return problem.is_causal, problem.left, problem.right


def flash2_longest(problem: Problem) -> tuple[int, int]:
    # Told of at most one query, it assumes that each sequence has exactly one.
    return max(problem.q.longest, 2), problem.kv.longest


def flash2_offsets(problem: Problem, given: Inputs) -> dict[str, Any]:
    if given.q_offsets is None:
        return {}
    names = ("cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k")
    return dict(zip(names, (given.q_offsets, given.kv_offsets, *flash2_longest(problem)), strict=True))


def flash3_lengths(problem: Problem, given: Inputs) -> dict[str, Any]:
    """FlashAttention-4 has the same keywords."""
    return {
        "cu_seqlens_q": given.q_offsets,
        "cu_seqlens_k": given.kv_offsets,
        "seqused_q": given.q_lens,
        "seqused_k": given.kv_lens,
        "max_seqlen_q": None if given.q_offsets is None else problem.q.longest,
        "max_seqlen_k": None if given.kv_offsets is None else problem.kv.longest,
    }


def new_gradients(given: Inputs) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in given[:3]]  # type: ignore[union-attr]


def _has_gaps(problem: Problem) -> bool:
    return problem.q.form in ("padded", "gapped") or problem.kv.form in ("padded", "gapped")


def _segments(problem: Problem) -> int:
    return problem.sequences * (3 if _has_gaps(problem) else 1)


def _ends(extents: gaps.Extents) -> Tensor:
    offsets, lens = extents
    return offsets[1:] if lens is None else (offsets[:-1] + lens).clamp_(offsets[:-1], offsets[1:])


def _interleave(offsets: Tensor, second: Tensor, third: Tensor) -> Tensor:
    return torch.cat([offsets[:1], torch.stack([second, third, offsets[1:]], 1).flatten()])


def _as_given(inputs: Inputs) -> Inputs:
    keys_are_flat = inputs.kv_offsets is not None and inputs.page_table is None
    return inputs._replace(
        query=_operand(inputs.query, inputs.q_offsets is not None),
        key=_operand(inputs.key, keys_are_flat),
        value=_operand(inputs.value, keys_are_flat),
        alibi=None if inputs.alibi is None else inputs.alibi.contiguous(),
    )


def _operand(tensor: Tensor, is_flat: bool) -> Tensor:
    return aligned(tensor.flatten(0, 1)[None])[0] if is_flat else aligned(tensor)


def _flat_lse(lse: Tensor) -> Tensor:
    return lse.transpose(0, 1).flatten(1).contiguous()
