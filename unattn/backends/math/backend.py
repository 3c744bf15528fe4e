"""The passes: an online softmax over the tiles, its gradient, and the tangents of both."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from unattn import _torch
from unattn.backends.base import Backend
from unattn.backends.common.precision import rounds_float32_matmul
from unattn.backends.math.dropout import Dropout, DropoutSource
from unattn.backends.math.groups import Group, Result, split_into_groups
from unattn.backends.math.higher import TangentTiles
from unattn.backends.math.invariant import InvariantTiles
from unattn.backends.math.listed import InvariantListedTiles, ListedTiles
from unattn.backends.math.neighborhood import NeighborhoodTiles
from unattn.backends.math.scores import ScoreTiles, probabilities
from unattn.device import Device
from unattn.kernels.captures import zero_capture_gradients
from unattn.problem import FEATURES, Gradients, Inputs, Outputs, Problem, Tangents


class Math(Backend):
    name = "math"
    dtypes = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
    features = (*FEATURES, "score_mod", "mask_mod", "capture_grad", "batch_invariant", "key_indices")
    _judges_by_kind = _skips_unseen_pages = _has_higher_passes = True

    def __init__(self, dropout: DropoutSource = Dropout) -> None:
        self._dropout = dropout

    def version(self) -> str:
        return f"torch {torch.__version__}"

    def refusals(self, problem: Problem, device: Device, backward: bool) -> list[str]:
        reasons = super().refusals(problem, device, backward)
        if problem.batch_invariant and not backward:
            if device.type == "mps":
                reasons.append("needs float64 for batch_invariant, which mps lacks")
            for function in (problem.mods.score, problem.mods.mask) if problem.mods else ():
                if function and function.unsupported:
                    reasons.append(f"cannot promise batch_invariant for {function.unsupported} in {function.argument}")
        return reasons

    def forward(self, problem: Problem, inputs: Inputs) -> Outputs:
        device, rows = problem.device, inputs.query.shape[:3]
        dtype = torch.float64 if problem.batch_invariant else _arithmetic_dtype(problem)
        out = Result((*rows, problem.dim_v), problem.out_dtype, device)
        lse = Result((*rows, 1), problem.lse_dtype, device, -math.inf)
        max_logit = torch.full((problem.heads,), -math.inf, dtype=dtype, device=device) if problem.max_logit else None
        with _torch.without_autocast():
            for group in split_into_groups(problem, inputs):
                if problem.batch_invariant:
                    kind = InvariantListedTiles if problem.key_indices else InvariantTiles
                    tiles: ScoreTiles = kind(problem, inputs, group, dtype, self._dropout)
                else:
                    tiles = self._tiles(problem, inputs, group, dtype)
                group_out, group_lse = _attend(tiles, inputs.sinks, max_logit)
                group.q.scatter(out, group_out)
                group.q.scatter(lse, group_lse)
        return Outputs(out.tensor, lse.tensor[..., 0].mT, None if max_logit is None else max_logit.float())

    def backward(
        self, problem: Problem, inputs: Inputs, outputs: Outputs, grad_out: Tensor, grad_lse: Tensor | None
    ) -> Gradients:
        dtype, sinks, sums = _arithmetic_dtype(problem), inputs.sinks, _GradientSums(problem, inputs)
        with _torch.without_autocast():
            for group in split_into_groups(problem, inputs):
                lse = group.q.gather(outputs.lse.mT[..., None], dtype, -math.inf)
                # Nothing flows back from a row that saw no key, whatever its gradients hold.
                is_empty = lse == -math.inf
                lse.masked_fill_(is_empty, math.inf)
                dout = group.q.gather(grad_out, dtype).masked_fill_(is_empty, 0)
                tiles, out = self._tiles(problem, inputs, group, dtype), group.q.gather(outputs.out, dtype)
                if problem.out_dtype.itemsize == 2:
                    out = _unrounded(out, _attend(tiles, sinks, None)[0], problem.out_dtype)
                delta = out.mul_(dout).sum(-1, keepdim=True)
                if grad_lse is not None:
                    delta -= group.q.gather(grad_lse.mT[..., None], dtype).masked_fill_(is_empty, 0)
                if sinks is not None and sums.sinks is not None:
                    sums.sinks -= (probabilities(sinks[:, None, None] - lse) * delta).sum((0, 2, 3))
                sums.scatter(group, *_differentiate(tiles, lse, dout, delta, sums.mask, sums.captures or ()))
        return sums.gradients()

    def _tangent(self, problem: Problem, inputs: Inputs, tangents: Tangents) -> tuple[Tensor, Tensor]:
        out, lse = _zero_tangents(problem)
        with _torch.without_autocast():
            for group, tiles in self._tangent_tiles(problem, inputs, tangents):
                group.q.scatter(out, tiles.out)
                group.q.scatter(lse, tiles.lse)
        return out.tensor, lse.tensor[..., 0].mT

    def _second_order(
        self, problem: Problem, inputs: Inputs, tangents: Tangents, grad_out: Tensor, grad_lse: Tensor | None
    ) -> tuple[Tensor, Tensor, Gradients]:
        (out, lse), sums, dtype = _zero_tangents(problem), _GradientSums(problem, inputs), _arithmetic_dtype(problem)
        with _torch.without_autocast():
            for group, tiles in self._tangent_tiles(problem, inputs, tangents):
                dout, dlse = group.q.gather(grad_out, dtype).masked_fill_(tiles.is_empty, 0), None
                if grad_lse is not None:
                    dlse = group.q.gather(grad_lse.mT[..., None], dtype).masked_fill_(tiles.is_empty, 0)
                sums.scatter(group, *tiles.second_order(dout, dlse, sums.mask, sums.sinks, sums.captures or ()))
                group.q.scatter(out, tiles.out)
                group.q.scatter(lse, tiles.lse)
        return out.tensor, lse.tensor[..., 0].mT, sums.gradients()

    def _tangent_tiles(
        self, problem: Problem, inputs: Inputs, tangents: Tangents
    ) -> Iterator[tuple[Group, TangentTiles]]:
        """Unlike the other passes, these two also see calls with no queries or no keys."""
        for group in split_into_groups(problem, inputs) if problem.q.longest else ():
            tiles = self._tiles(problem, inputs, group, _arithmetic_dtype(problem))
            out, lse = _attend(tiles, inputs.sinks, None)
            yield group, TangentTiles(problem, group, tiles, tangents, out, lse, inputs.sinks)

    def max_scores(self, problem: Problem, inputs: Inputs) -> Tensor:
        """Each query's largest visible score, or -inf, laid out as the LSE. There must be no neighborhood."""
        dtype = _arithmetic_dtype(problem)
        largest = Result((*inputs.query.shape[:3], 1), problem.lse_dtype, problem.device, -math.inf)
        with _torch.without_autocast():
            for group in () if problem.is_empty else split_into_groups(problem, inputs):
                tiles = self._tiles(problem, inputs, group, dtype)
                peak = torch.full_like(tiles.scaled_query[..., :1], -math.inf)
                for queries, visible in tiles.by_query_block():
                    for tile in visible:
                        peak[:, :, queries] = torch.maximum(peak[:, :, queries], tile.scores.amax(-1, keepdim=True))
                group.q.scatter(largest, peak)
        return largest.tensor[..., 0].mT.clone(memory_format=torch.contiguous_format)

    def _tiles(self, problem: Problem, inputs: Inputs, group: Group, dtype: torch.dtype) -> ScoreTiles:
        kind = ListedTiles if problem.key_indices else NeighborhoodTiles if problem.neighborhood else ScoreTiles
        return kind(problem, inputs, group, dtype, self._dropout)


class _GradientSums:
    """What the groups write their gradients into."""

    def __init__(self, problem: Problem, inputs: Inputs) -> None:
        self._scale, self._mask = problem.scale, inputs.mask if problem.mask_grad else None
        self._qkv = [Result(x.shape, x.dtype, x.device) for x in inputs[:3]]
        self.mask = (
            None if self._mask is None else self._mask.new_zeros(self._mask.shape, dtype=_arithmetic_dtype(problem))
        )
        self.sinks = None if inputs.sinks is None else torch.zeros_like(inputs.sinks)
        self.captures = zero_capture_gradients(problem, inputs)

    def scatter(self, group: Group, scaled_query: Tensor, key: Tensor, value: Tensor) -> None:
        group.q.scatter(self._qkv[0], scaled_query.mul_(self._scale))
        group.kv.scatter(self._qkv[1], key)
        group.kv.scatter(self._qkv[2], value)

    def gradients(self) -> Gradients:
        query, key, value = self._qkv
        mask = None if self.mask is None or self._mask is None else self.mask.to(self._mask.dtype)
        return Gradients(query.tensor, key.tensor, value.tensor, mask, self.sinks, self.captures)


def _zero_tangents(problem: Problem) -> tuple[Result, Result]:
    rows, device = (problem.q.batch, problem.q.tokens, problem.heads), problem.device
    return Result((*rows, problem.dim_v), problem.out_dtype, device), Result((*rows, 1), problem.lse_dtype, device)


def _arithmetic_dtype(problem: Problem) -> torch.dtype:
    # The flags belong to the whole process, so they are stepped around, not switched off.
    return torch.float64 if rounds_float32_matmul(problem.device) else problem.lse_dtype


def _attend(tiles: ScoreTiles, sinks: Tensor | None, max_logit: Tensor | None) -> tuple[Tensor, Tensor]:
    """A group's output and LSE. Raises `max_logit` in place."""
    query = tiles.scaled_query
    out = query.new_zeros((*query.shape[:3], tiles.dim_v))
    # A finite start keeps inf - inf out of the rows that have seen no key yet.
    peak = query.new_full((*query.shape[:3], 1), torch.finfo(query.dtype).min)
    total = torch.zeros_like(peak)
    if sinks is not None:
        peak = torch.maximum(peak, sinks[:, None, None])
        total = torch.exp(sinks[:, None, None] - peak)
    for queries, visible in tiles.by_query_block():
        block_out, block_peak, block_total = out[:, :, queries], peak[:, :, queries], total[:, :, queries]
        for keys, scores, _, dropout, _ in visible:
            tile_peak = scores.amax(-1, keepdim=True)
            if max_logit is not None:
                max_logit.copy_(torch.maximum(max_logit, tile_peak.amax((0, 2, 3))))
            new_peak = torch.maximum(block_peak, tile_peak)
            decay = torch.exp(block_peak - new_peak)
            block_peak.copy_(new_peak)
            weights = scores.sub_(new_peak).exp_()
            block_total.mul_(decay).add_(tiles.total(weights))
            if dropout is not None:
                weights.mul_(dropout)
            block_out.mul_(decay).add_(tiles.weighted_values(weights, keys))
        if isinstance(queries, Tensor):  # which gave copies, not views
            out[:, :, queries], peak[:, :, queries], total[:, :, queries] = block_out, block_peak, block_total
    return out.div_(total).masked_fill_(total == 0, 0), peak + total.log()


def _unrounded(given: Tensor, recomputed: Tensor, rounded_to: torch.dtype) -> Tensor:
    """A 16-bit output is too coarse for delta where the values share a mean, so it is computed again.

    The given one may cover more keys than this call holds, so its rows stand unless they are ours, rounded.
    """
    limits = torch.finfo(rounded_to)
    tolerance = limits.eps * given.abs().amax(-1, keepdim=True).clamp_(min=limits.tiny)
    return torch.where(((recomputed - given).abs() <= tolerance).all(-1, keepdim=True), recomputed, given)


def _differentiate(
    tiles: ScoreTiles,
    lse: Tensor,
    dout: Tensor,
    delta: Tensor,
    dmask: Tensor | None,
    dcaptures: Sequence[Tensor | None],
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of a group's scaled query, key and value. Adds to `dmask` and `dcaptures` in place."""
    dq, dk, dv = tiles.zero_gradients()
    for queries, visible in tiles.by_query_block():
        block_query, block_dout = (tiles.by_kv_head(x[:, :, queries]) for x in (tiles.scaled_query, dout))
        for keys, scores, tanh, dropout, mods in visible:
            weights = probabilities(scores.sub_(lse[:, :, queries]))
            kept = weights if dropout is None else weights * dropout
            tiles.add_to_rows(dv, keys, tiles.by_kv_head(kept).mT @ block_dout)
            dweights = tiles.by_head(block_dout @ tiles.pick(tiles.value, keys).mT)
            if dropout is not None:
                dweights.mul_(dropout)
            dscores = dweights.sub_(delta[:, :, queries]).mul_(weights)
            if mods is not None:
                dscores = mods.differentiate(dscores, weights != 0, dcaptures)
            if dmask is not None:
                tiles.add_to_mask_gradient(dmask, queries, keys, dscores)
            if tanh is not None:
                dscores.mul_(1 - tanh.square_())
            dscores = tiles.by_kv_head(dscores)
            dq[:, :, queries] += tiles.by_head(dscores @ tiles.pick(tiles.key, keys))
            tiles.add_to_rows(dk, keys, dscores.mT @ block_query)
    return dq, dk, dv
