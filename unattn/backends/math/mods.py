"""A call's score and mask functions, on a tile of scores."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from unattn import _torch
from unattn.mods.evaluate import evaluate
from unattn.mods.mods import Function, Mods
from unattn.mods.replay import replay

_INDICES = ("b", "h", "q", "kv")


class TileMods:
    def __init__(self, mods: Mods, captures: Sequence[Tensor], *indices: Tensor, is_invariant: bool = False) -> None:
        """`indices` hold the tile's sequences, heads, queries and keys: each a vector, or else with the tile's axes."""
        self._mods, self._captures, self._is_invariant = mods, captures, is_invariant
        self._inputs: dict[str, Tensor] = {}
        self._indices = {
            name: index if index.ndim == 4 else index.view([-1 if axis == own else 1 for axis in range(4)])
            for own, (name, index) in enumerate(zip(_INDICES, indices, strict=True))
        }

    def hidden(self) -> Tensor | None:
        if self._mods.mask is None:
            return None
        visible = self._run(self._mods.mask, self._indices, self._captures)
        if visible.dtype != torch.bool:
            raise TypeError(f"mask_mod must return a bool, True where the key is visible, got {visible.dtype}")
        return ~visible

    def modify(self, scores: Tensor) -> Tensor:
        """In new memory."""
        if self._mods.score is None:
            return scores
        self._inputs = self._indices | {"score": scores.to(self._mods.score_dtype)}
        return torch.empty_like(scores).copy_(self._run(self._mods.score, self._inputs, self._captures))

    def differentiate(self, grad: Tensor, counts: Tensor, capture_grads: Sequence[Tensor | None]) -> Tensor:
        """From the gradient of the new scores to that of the old. Adds to `capture_grads`, which are contiguous.

        Only the pairs where `counts` is True matter. The derivative of any other may be NaN.
        """
        if self._mods.score is None:
            return grad
        if self._mods.score.graph is None:
            return self._differentiate_replay(grad, counts, capture_grads)
        slope, by_load = self._mods.derivatives
        for load, derivative in by_load:
            partial, *indices = evaluate([derivative, *load.operands], self._inputs, self._captures)
            _scatter_add(capture_grads[load.value], indices, torch.where(counts, grad * partial, 0))
        return torch.where(counts, grad * evaluate([slope], self._inputs, self._captures)[0], 0)

    def tangent(self, scores: Tensor, captures: Sequence[Tensor | None], counts: Tensor) -> Tensor:
        """From the tangents of the old scores and the captures to that of the new scores, where `counts` is True."""
        if self._mods.score is None:
            return scores
        modify, primals = self._as_function(counts, scores.dtype)
        # The transpose of the backward pass, since forward mode cannot be nested in the caller's.
        with _torch.own_transforms():
            _, push_forward = torch.func.vjp(torch.func.vjp(modify, *primals)[1], torch.zeros_like(scores))[:2]
            return push_forward(self._tangents(primals, scores, captures, counts))[0]

    def second_order(
        self, grad: Tensor, t_grad: Tensor, t_scores: Tensor, t_captures: Sequence[Tensor | None], counts: Tensor,
        t_capture_grads: Sequence[Tensor | None],
    ) -> tuple[Tensor, Tensor]:  # fmt: skip
        """The result of `differentiate`, and its tangent. Adds to the tangents of the captures' gradients."""
        if self._mods.score is None:
            return grad, t_grad
        modify, primals = self._as_function(counts, grad.dtype)

        def gradients(*primals: Tensor) -> tuple[Tensor, ...]:
            return torch.func.vjp(modify, *primals)[1](torch.where(counts, grad, 0))

        with _torch.own_transforms():
            (first, *_), by_hessian = torch.func.vjp(gradients, *primals)[:2]
            products = by_hessian(self._tangents(primals, t_scores, t_captures, counts))
        curved = self._collect(products, counts, t_capture_grads)
        return torch.where(counts, first, 0).to(grad.dtype), self.differentiate(
            t_grad, counts, t_capture_grads
        ) + curved

    def _differentiate_replay(self, grad: Tensor, counts: Tensor, capture_grads: Sequence[Tensor | None]) -> Tensor:
        modify, primals = self._as_function(counts, grad.dtype)
        # torch.func also works in an op, where autograd is switched off.
        with _torch.own_transforms():
            grads = torch.func.vjp(modify, *primals)[1](torch.where(counts, grad, 0))
        return self._collect(grads, counts, capture_grads).to(grad.dtype)

    def _as_function(self, counts: Tensor, dtype: torch.dtype) -> tuple[Callable[..., Tensor], list[Tensor]]:
        """The score function of the old scores and the differentiated captures, and their values."""
        # Pairs that do not count are computed as one that does, whose derivative is finite.
        stand_in = counts.flatten().to(torch.uint8).argmax()[None]
        inputs = {name: torch.where(counts, x, x.expand_as(counts).take(stand_in)) for name, x in self._inputs.items()}
        wanted, function = sorted(self._mods.differentiated), self._mods.score
        assert function is not None

        def modify(scores: Tensor, *differentiated: Tensor) -> Tensor:
            captures = dict(enumerate(self._captures)) | dict(zip(wanted, differentiated, strict=True))
            return self._run(function, inputs | {"score": scores}, list(captures.values())).to(dtype).expand_as(counts)

        return modify, [inputs["score"], *(self._captures[number] for number in wanted)]

    def _tangents(
        self, primals: Sequence[Tensor], scores: Tensor, captures: Sequence[Tensor | None], counts: Tensor
    ) -> tuple[Tensor, ...]:
        given = [torch.where(counts, scores, 0), *(captures[number] for number in sorted(self._mods.differentiated))]
        return tuple(torch.zeros_like(x) if t is None else t.to(x.dtype) for x, t in zip(primals, given, strict=True))

    def _collect(self, grads: Sequence[Tensor], counts: Tensor, capture_grads: Sequence[Tensor | None]) -> Tensor:
        """Adds the captures' part of `grads` to their sums, and returns the scores'."""
        for number, part in zip(sorted(self._mods.differentiated), grads[1:], strict=True):
            capture_grads[number].add_(torch.where(counts.any(), part, 0))  # type: ignore[union-attr]
        return torch.where(counts, grads[0], 0)

    def _run(self, function: Function, inputs: dict[str, Tensor], captures: Sequence[Tensor]) -> Tensor:
        if function.graph is not None:
            return evaluate([function.graph], inputs, captures, self._is_invariant)[0]

        def on_scalars(*scalars: Tensor) -> Tensor:
            result = replay(self._mods.steps, function.result, dict(zip(inputs, scalars, strict=True)), captures)
            if result.numel() != 1:
                raise ValueError(f"{function.argument} must return a scalar, got shape {tuple(result.shape)}")
            return result.reshape(())

        # One vmap for each axis, so that what depends on only the query or the key is computed only once.
        mapped: Any = on_scalars
        sizes = torch.broadcast_shapes(*(x.shape for x in inputs.values()))
        varies = [[x.shape[axis] == sizes[axis] for x in inputs.values()] for axis in range(4)]
        for axis in reversed(range(4)):
            mapped = torch.vmap(mapped, tuple(0 if each else None for each in varies[axis]))
        fixed = [tuple(axis for axis in range(4) if not varies[axis][place]) for place in range(len(inputs))]
        with _torch.own_transforms():
            return mapped(*(x.squeeze(axes) for x, axes in zip(inputs.values(), fixed, strict=True)))


def _scatter_add(total: Any, indices: Sequence[Tensor], values: Tensor) -> None:
    offsets = values.new_zeros((1, 1, 1, 1), dtype=torch.int64)
    for index, stride in zip(indices, total.stride(), strict=True):
        offsets = offsets + index.long() * stride
    add_in_order(total.view(-1), offsets.flatten(), values.sum_to_size(offsets.shape).flatten().to(total.dtype))


def add_in_order(total: Tensor, index: Tensor, rows: Tensor) -> None:
    """`total[index] += rows`, where an index may repeat. Each branch adds in a fixed order on its device."""
    if total.is_cpu:
        total.index_add_(0, index, rows)
    else:
        total.index_put_((index,), rows, accumulate=True)
