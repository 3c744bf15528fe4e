"""Checks a contender's results against float32, on one KV head of the first sequence and one of the last."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from einops import einsum
from torch import Tensor

from unattn.bench.patterns import relative_bias
from unattn.bench.workloads import Case
from unattn.dispatch.checks.accuracy import relative_errors

_NAMES = ("out", "dq", "dk", "dv", "dbias")
_SCORES_AT_ONCE, _SCORES_IN_A_BATCH = 1 << 27, 1 << 24
_TOLERANCE = 0.02  # of a whole sample; bfloat16 gives about 0.003
_FLOAT8_TOLERANCE = 0.08  # for a peer that rounds its queries and weights too
_ROW_TOLERANCE = 0.2  # of any one row, which the whole would hide


class WrongResult(Exception):
    pass


class Sample(NamedTuple):
    indices: tuple[Any, ...]  # into the output and each gradient
    expected: tuple[Tensor, ...]
    dropout: float = 0.0  # which `expected` leaves out


def make_reference(case: Case, gradients: bool) -> list[Sample]:
    sequences, samples = case.workload.sequences(), []
    for number, kv_head in dict.fromkeys([(0, 0), (len(sequences) - 1, case.workload.heads_kv - 1)]):
        samples.append(_sample(case, *sequences[number], kv_head, gradients))
        if gradients and case.parameter is not None:  # every sequence adds to its gradient
            parts = (_sample(case, *each, kv_head, gradients).expected[-1] for each in _in_batches(case))
            samples[-1].expected[-1].copy_(functools.reduce(torch.add, parts))
    return samples


def _in_batches(case: Case) -> Sequence[tuple[int | slice, slice, slice]]:
    w = case.workload
    if w.key_lens:
        return w.sequences()
    rows = max(1, _SCORES_IN_A_BATCH // (w.heads // w.heads_kv * w.seq_q * w.seq_kv))
    return [(slice(first, first + rows), slice(None), slice(None)) for first in range(0, w.batch, rows)]


def check(results: Sequence[Tensor], reference: list[Sample], is_float8: bool = False) -> float:
    """The largest relative error of the output and any gradients. Raises WrongResult if it is too large."""
    errors, tolerance = [], _FLOAT8_TOLERANCE if is_float8 else _TOLERANCE
    for sample in reference:
        for name, result, index, expected in zip(_NAMES, results, sample.indices, sample.expected, strict=False):
            if sample.dropout:
                errors.append(_check_dropped(name, result[index].float(), expected, sample.dropout))
                continue
            misses = (result[index].float() - expected).norm(dim=-1)
            error, row_error = map(float, relative_errors(misses, expected.norm(dim=-1)))
            if not (error <= tolerance and row_error <= _ROW_TOLERANCE):
                raise WrongResult(f"{name} has a relative error of {error:.2g}, and {row_error:.2g} in its worst row")
            errors.append(error)
    return max(errors)


def _check_dropped(name: str, result: Tensor, expected: Tensor, p: float) -> float:
    """Each contender has its own draw, so this asks only for the expected result plus noise of the right size."""
    error, noise = float((result - expected).norm() / expected.norm()), (p / (1 - p)) ** 0.5
    share = float((result * expected).sum() / expected.square().sum())
    if not (noise / 2 <= error <= 2 * noise + _TOLERANCE and share > 0.5):
        raise WrongResult(
            f"{name} has {share:.2g} of the result without dropout, and noise of {error:.2g}, not {noise:.2g}"
        )
    return error


def _sample(case: Case, row: int | slice, queries: slice, keys: slice, kv_head: int, gradients: bool) -> Sample:
    w, device = case.workload, case.query.device
    group, (left, right) = w.heads // w.heads_kv, w.band
    heads = slice(kv_head * group, (kv_head + 1) * group)
    q_index, kv_index = (row, queries, heads), (row, keys, kv_head)
    q, k, v = (
        x.detach().float().requires_grad_(gradients)
        for x in (case.query[q_index], case.key[kv_index], case.value[kv_index])
    )
    values = k[..., : w.dim_v] if w.latent else v
    visibility, table, q_len, kv_len = case.pattern.visibility, case.pattern.table, q.shape[-3], k.shape[-2]
    table = None if table is None else table.detach().requires_grad_(gradients)
    bias = (
        None if case.bias is None else case.bias.detach()[0, heads].float().requires_grad_(gradients and w.learns_bias)
    )
    b = torch.arange(w.batch, device=device)[row, None, None, None]
    h = torch.arange(w.heads, device=device)[heads, None, None]
    i, j = torch.arange(q_len, device=device)[:, None], torch.arange(kv_len, device=device)
    diagonal = i + kv_len - q_len
    step, blocks = max(1, _SCORES_AT_ONCE // (group * kv_len)), []
    for start in range(0, q_len, step):
        block = slice(start, min(start + step, q_len))
        scores = einsum(q[..., block, :, :] * w.dim**-0.5, k, "... i h d, ... j d -> ... h i j")
        if w.softcap:
            scores = w.softcap * torch.tanh(scores / w.softcap)
        if bias is not None:
            scores = scores + bias[:, block, :kv_len]
        if table is not None:
            scores = relative_bias(table)(scores, b, h, i[block], j)
        if visibility is not None:
            scores = scores.masked_fill(~visibility(b, h, i[block], j), -torch.inf)
        if left != -1:
            scores = scores.masked_fill(j < diagonal[block] - left, -torch.inf)
        if right != -1:
            scores = scores.masked_fill(j > diagonal[block] + right, -torch.inf)
        if case.sinks is not None:
            scores = torch.cat([scores, case.sinks[heads, None, None].expand(*scores.shape[:-1], 1)], -1)
        # A query that sees no key gives 0.
        out = einsum(scores.softmax(-1)[..., :kv_len].nan_to_num(), values, "... h i j, ... j d -> ... i h d")
        if gradients:
            out.backward(case.grad_out[q_index][..., block, :, :].float())
        blocks.append(out.detach())
    grads = [x.grad for x in (q, k, v, bias) if x is not None and x.grad is not None]
    if table is not None and table.grad is not None:
        grads.append(table.grad[heads])
    indices = (q_index, q_index, kv_index, kv_index, heads if bias is None else (0, heads))
    return Sample(indices, (torch.cat(blocks, -3), *grads), w.dropout)
