"""The two passes of ring attention on one rank, as a step that the usual autograd rule can run."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from unattn.backends.common.memory import fresh_copy
from unattn.backends.common.sinks import sinks_gradient
from unattn.dispatch.plan import Plan
from unattn.distributed.call import BlockCall
from unattn.distributed.link import Link, Messages, Transfer
from unattn.distributed.ring_schedule import RingSchedule, Round
from unattn.distributed.rows import Rows
from unattn.distributed.totals import Total
from unattn.kernels.captures import zero_capture_gradients
from unattn.problem import Gradients, Inputs, Outputs, Problem


class RingPasses:
    """Queries stay put while keys and values come to them. Backward fetches those again rather than keep them."""

    def __init__(
        self, problem: Problem, link: Link, schedule: RingSchedule, plans: dict[tuple[BlockCall, bool], Plan],
        ulysses_size: int,
    ) -> None:  # fmt: skip
        """`plans` are by call, and by whether a transfer is in flight."""
        self.problem = problem
        self._link, self._schedule, self._plans, self._ulysses_size = link, schedule, plans, ulysses_size
        self._query_rows = sum(call.queries.count for call in schedule.calls)
        # In cross-attention, no block counts each query once.
        self._adds_sinks = problem.sinks and not any(call.is_diagonal for call in schedule.calls)

    def forward(self, inputs: Inputs) -> Outputs:
        """`max_logit` is over all ranks, for the heads of the whole Ulysses group."""
        problem = self.problem
        batch, tokens, heads, _ = shape = (*inputs.query.shape[:3], problem.dim_v)
        rows = self._query_rows + tokens * self._adds_sinks
        total = Total(shape, problem.out_dtype, problem.device, rows, is_softmax=True)
        if self._adds_sinks and inputs.sinks is not None:
            zeros = inputs.query.new_zeros(shape, dtype=problem.out_dtype)
            total.add(Rows([range(tokens)]), zeros, fresh_copy(inputs.sinks[:, None].expand(batch, heads, tokens)))
        max_logit = None
        if problem.max_logit:
            max_logit = inputs.query.new_full((problem.heads,), -math.inf, dtype=torch.float32)

        def run(call: BlockCall, plan: Plan, key: Tensor, value: Tensor) -> None:
            block, lse_shift = call.inputs(problem, inputs, key, value)
            part = plan.forward(block)
            total.add(call.queries, part.out, part.lse if lse_shift is None else part.lse.add_(lse_shift))
            if max_logit is not None and part.max_logit is not None:
                torch.maximum(max_logit, part.max_logit, out=max_logit)

        for _, calls, key, value in self._arrivals(inputs, backward=False):
            for call, plan in calls:
                run(call, plan, key, value)
            del key, value  # before the next buffers are allocated
        out, lse = total.result()
        assert lse is not None
        if max_logit is not None:
            max_logit = self._link.gather(max_logit).view(-1, self._ulysses_size * heads).amax(0)
        return Outputs(out, lse, max_logit)

    def backward(self, inputs: Inputs, outputs: Outputs, grad_out: Tensor, grad_lse: Tensor | None) -> Gradients:
        problem, mask, dtype = self.problem, inputs.mask, outputs.out.dtype

        def totals_like(*tensors: Tensor, rows: int = 0) -> list[Total]:
            return [Total(tensor.shape, dtype, problem.device, rows) for tensor in tensors]

        (grad_query,), own = totals_like(inputs.query, rows=self._query_rows), totals_like(inputs.key, inputs.value)
        grad_sinks = None if inputs.sinks is None else torch.zeros_like(inputs.sinks)
        if self._adds_sinks:
            grad_sinks = sinks_gradient(inputs, outputs, grad_out, grad_lse)
        grad_mask, grad_captures = None, zero_capture_gradients(problem, inputs)
        if mask is not None and problem.mask_grad:
            is_summed = 1 in mask.shape[2:]  # otherwise each entry lies in one block
            grad_mask = torch.zeros_like(
                mask, dtype=torch.promote_types(mask.dtype, torch.float32) if is_summed else None
            )

        def run(call: BlockCall, plan: Plan, key: Tensor, value: Tensor, totals: list[Total]) -> None:
            block, lse_shift = call.inputs(problem, inputs, key, value)
            rows = call.queries
            lse = rows.take(outputs.lse, 2) if lse_shift is None else rows.take(outputs.lse, 2) - lse_shift
            final = Outputs(as_if_fresh(rows.take(outputs.out, 1)), as_if_fresh(lse))
            block_grad_lse = None if grad_lse is None else rows.take(grad_lse, 2)
            grads = plan.backward(block, final, rows.take(grad_out, 1), block_grad_lse)
            grad_query.add(rows, grads.query)
            totals[0].add(call.keys, grads.key)
            totals[1].add(call.keys, grads.value)
            if grad_mask is not None and grads.mask is not None:
                call.add_mask_gradient(grad_mask, grads.mask)
            if grad_sinks is not None and grads.sinks is not None:
                grad_sinks.add_(grads.sinks)
            for total, part in zip(grad_captures or (), grads.captures or (), strict=False):
                if total is not None and part is not None:
                    total.add_(part)

        # A round's gradients go home while the next round computes.
        returning: list[tuple[Round, Transfer]] = []
        for current, calls, key, value in self._arrivals(inputs, backward=True):
            totals = own if current is None else totals_like(key, value)
            for call, plan in calls:
                run(call, plan, key, value, totals)
            _collect(returning, own)
            if current is not None:
                returning.append((current, self._link.exchange(*(_home(current, x.result()[0]) for x in totals))))
            del key, value, totals
        _collect(returning, own)
        if mask is not None and grad_mask is not None:
            grad_mask = grad_mask.to(mask.dtype)
        dq, dk, dv = (total.result()[0] for total in (grad_query, *own))
        return Gradients(dq, dk, dv, grad_mask, grad_sinks, grad_captures)

    def _arrivals(
        self, inputs: Inputs, backward: bool
    ) -> Iterator[tuple[Round | None, list[tuple[BlockCall, Plan]], Tensor, Tensor]]:
        """The rank's own keys and values, then each round's. The next round's are in flight while one is in use."""
        current: Round | None = None
        steps = (
            [(call, self._plans[call, is_overlapped]) for call in calls]
            for calls, is_overlapped in self._schedule.steps(backward)
        )
        key, value = inputs.key, inputs.value
        for upcoming in self._schedule.rounds:
            transfer = self._link.exchange(_outward(upcoming, inputs.key), _outward(upcoming, inputs.value))
            yield current, next(steps), key, value
            key, value = (rows.transpose(0, 1) for rows in transfer.wait())
            current = upcoming
            del transfer
        yield current, next(steps), key, value


def _outward(upcoming: Round, own: Tensor) -> Messages:
    """Tokens come first on the wire, so that each peer's rows arrive in one piece."""
    sends = [(rank, rows.take(own.transpose(0, 1), 0)) for rank, rows in upcoming.sends.items()]
    return Messages(sends, list(upcoming.receives.items()))


def _home(finished: Round, grads: Tensor) -> Messages:
    by_owner = grads.transpose(0, 1).split(list(finished.receives.values()))
    receives = [(rank, rows.count) for rank, rows in finished.sends.items()]
    return Messages(list(zip(finished.receives, by_owner, strict=True)), receives)


def as_if_fresh(tensor: Tensor) -> Tensor:
    """A kernel expects its own results back, contiguous and aligned."""
    return tensor if tensor.is_contiguous() and tensor.data_ptr() % 16 == 0 else fresh_copy(tensor)


def _collect(returning: list[tuple[Round, Transfer]], totals: list[Total]) -> None:
    """Adds the gradients of key and value that peers send back, and empties the list."""
    while returning:
        finished, transfer = returning.pop()
        by_peer = list(finished.sends.values())
        for total, received in zip(totals, transfer.wait(), strict=True):
            # Peers share rows, so one at a time keeps the order of the sum fixed.
            for rows, part in zip(by_peer, received.split([rows.count for rows in by_peer]), strict=True):
                if rows.count:
                    total.add(rows, part.transpose(0, 1))
