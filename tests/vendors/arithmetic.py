"""What every double computes. Whatever a real kernel would leave unwritten holds NaN."""

import dataclasses
import math
from collections.abc import Callable

import torch


@dataclasses.dataclass
class Kernel:
    """Tensors are heads-last, the LSE too. A span indexes one sequence's tokens."""

    q_spans: list
    kv_spans: list
    scale: float
    left: int | None = None
    right: int | None = None
    bottom_right: bool = True
    softcap: float = 0.0
    slopes: torch.Tensor | None = None  # [sequences, heads]
    slopes_by_key_alone: bool = False
    sinks: torch.Tensor | None = None
    descales: tuple = (None, None, None)
    dropout_p: float = 0.0
    seed: int = 0
    visible: Callable | None = None  # of the sequence's number: bool [queries, keys]
    empty_lse: float = -math.inf
    empty_out: float = 0.0  # also for the gradients of a sequence with an empty side

    def forward(self, query, key, value):
        dtype = torch.bfloat16 if query.itemsize == 1 else query.dtype
        out = torch.full((*query.shape[:-1], value.shape[-1]), math.nan, dtype=dtype)
        lse = torch.full(query.shape[:-1], math.nan)
        for number, rows, _, q, k, v in self._sequences(query, key, value):
            scores, _ = self._scores(number, q, k)
            total = scores.logsumexp(2)
            is_empty = total == -math.inf
            if self.sinks is not None:
                total, is_empty = torch.logaddexp(total, self.sinks[:, None]), is_empty & False
            share = 1 if self.sinks is None else torch.exp(scores.logsumexp(2) - total)[..., None]
            weights = torch.where(scores == -math.inf, 0, scores.softmax(2)) * share * self._kept(number, scores)
            out[rows] = (
                torch.einsum("hqk,khd->qhd", weights, v).masked_fill(is_empty.T[..., None], self.empty_out).to(dtype)
            )
            lse[rows] = total.masked_fill(is_empty, self.empty_lse).T
        return out, lse

    def backward(self, query, key, value, out, lse, grad_out, grad_lse=None):
        assert out.dtype == grad_out.dtype == query.dtype and lse.dtype == torch.float32
        dq, dk, dv = (torch.full_like(x, math.nan, memory_format=torch.contiguous_format) for x in (query, key, value))
        for number, rows, columns, q, k, v in self._sequences(query, key, value):
            scores, slope = self._scores(number, q, k)
            total, do, kept = lse[rows].T[..., None], grad_out[rows].float(), self._kept(number, scores)
            weights = torch.exp(scores - (total.nan_to_num(math.nan, math.inf, 0) if self.empty_lse < 0 else total))
            delta = (do * out[rows]).sum(2) - (0 if grad_lse is None else grad_lse[rows])
            ds = weights * (torch.einsum("qhd,khd->hqk", do, v) * kept - delta.T[..., None]) * slope
            grads = [torch.einsum("hqk,qhd->khd", ds, q), torch.einsum("hqk,qhd->khd", weights * kept, do)]
            grads = [torch.einsum("hqk,khd->qhd", ds, k), *(x.unflatten(1, (key.shape[-2], -1)).sum(2) for x in grads)]
            for target, span, grad in zip((dq, dk, dv), (rows, columns, columns), grads, strict=True):
                target[span] = grad.to(target.dtype) if len(q) and len(k) else self.empty_out
        return dq, dk, dv

    def _sequences(self, query, key, value):
        group, wide = query.shape[-2] // key.shape[-2], [x.float() for x in (query, key, value)]
        for number, (rows, columns) in enumerate(zip(self.q_spans, self.kv_spans, strict=True)):
            parts = [wide[0][rows], *(x[columns].repeat_interleave(group, 1) for x in wide[1:])]
            factors = [1 if x is None else x[number].repeat_interleave(group)[:, None] for x in self.descales]
            yield number, rows, columns, *(part * factor for part, factor in zip(parts, factors, strict=True))

    def _scores(self, number, q, k):
        """The masked scores, and their slope with respect to the dot products."""
        scores, slope = torch.einsum("qhd,khd->hqk", q, k) * self.scale, self.scale
        if self.softcap:
            bent = torch.tanh(scores / self.softcap)
            scores, slope = self.softcap * bent, self.scale * (1 - bent**2)
        column = torch.arange(len(k))
        d = column - torch.arange(len(q))[:, None] - (len(k) - len(q)) * self.bottom_right
        if self.slopes is not None:
            scores = scores + self.slopes[number][:, None, None] * (column if self.slopes_by_key_alone else -d.abs())
        seen = (d >= (-math.inf if self.left is None else -self.left)) & (
            d <= (math.inf if self.right is None else self.right)
        )
        return scores.masked_fill(~(seen if self.visible is None else self.visible(number)), -math.inf), slope

    def _kept(self, number, scores):
        if not self.dropout_p:
            return 1
        draws = torch.rand(scores.shape, generator=torch.Generator().manual_seed(self.seed + number))
        return (draws >= self.dropout_p) / (1 - self.dropout_p)


def spans(tensor, offsets=None, lens=None, table=None):
    """Where FlashAttention's arguments put each sequence."""
    for given in (offsets, lens, table):
        assert given is None or (given.dtype == torch.int32 and given.is_contiguous())
    assert tensor.ndim == (3 if offsets is not None and table is None else 4)
    lengths = lens.tolist() if lens is not None else None if offsets is None else offsets.diff().tolist()
    lengths = [tensor.shape[1]] * len(tensor) if lengths is None else lengths
    if table is not None:
        size = tensor.shape[1]
        return [
            (row[torch.arange(n) // size].long(), torch.arange(n) % size) for row, n in zip(table, lengths, strict=True)
        ]
    if offsets is None:
        return [(row, slice(0, n)) for row, n in enumerate(lengths)]
    return [slice(start, start + n) for start, n in zip(offsets.tolist(), lengths, strict=False)]


def heads_first(lse):
    return lse.transpose(-1, -2).contiguous()


def heads_last(lse):
    assert lse.is_contiguous(), "kernels do not check the LSE's strides"
    return lse.transpose(-1, -2)


def check_operands(*tensors, multiple=8, largest=256):
    for tensor in tensors:
        assert tensor.stride(-1) == 1 and tensor.data_ptr() % 16 == 0
        assert all(
            stride * tensor.itemsize % 16 == 0
            for size, stride in zip(tensor.shape[:-1], tensor.stride(), strict=False)
            if size > 1
        )
        assert tensor.shape[-1] % multiple == 0 and tensor.shape[-1] <= largest and tensor.numel()


def fill(targets, results):
    for target, result in zip(targets, results, strict=True):
        target.copy_(result)
