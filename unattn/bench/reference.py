"""Checks a contender's results against float32, on one KV head of the first sequence and one of the last."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from einops import einsum
from torch import Tensor

from unattn.bench.patterns import relative_bias
from unattn.bench.workloads import Case
from unattn.dispatch.checks.accuracy import relative_errors

_NAMES = ("out", "dq", "dk", "dv", "dtable")
_SCORES_AT_ONCE = 1 << 27
_TOLERANCE = 0.02  # of a whole sample; bfloat16 gives about 0.003
_FLOAT8_TOLERANCE = 0.08  # for a peer that rounds its queries and weights too
_ROW_TOLERANCE = 0.2  # of any one row, which the whole would hide


class WrongResult(Exception):
    pass


class Sample(NamedTuple):
    indices: tuple[Any, ...]  # into the output and each gradient
    expected: tuple[Tensor, ...]


def make_reference(case: Case, gradients: bool) -> list[Sample]:
    sequences, samples = case.workload.sequences(), []
    for number, kv_head in dict.fromkeys([(0, 0), (len(sequences) - 1, case.workload.heads_kv - 1)]):
        chosen = sequences[number]
        samples.append(_sample(case, *chosen, kv_head, gradients))
        if gradients and case.pattern.table is not None:  # every sequence adds to its gradient
            for other in (each for each in sequences if each is not chosen):
                samples[-1].expected[-1].add_(_sample(case, *other, kv_head, gradients).expected[-1])
    return samples


def check(results: Sequence[Tensor], reference: list[Sample], is_float8: bool = False) -> float:
    """The largest relative error of the output and any gradients. Raises WrongResult if it is too large."""
    errors, tolerance = [], _FLOAT8_TOLERANCE if is_float8 else _TOLERANCE
    for sample in reference:
        for name, result, index, expected in zip(_NAMES, results, *sample, strict=False):
            misses = (result[index].float() - expected).norm(dim=-1)
            error, row_error = map(float, relative_errors(misses, expected.norm(dim=-1)))
            if not (error <= tolerance and row_error <= _ROW_TOLERANCE):
                raise WrongResult(f"{name} has a relative error of {error:.2g}, and {row_error:.2g} in its worst row")
            errors.append(error)
    return max(errors)


def _sample(case: Case, row: int, queries: slice, keys: slice, kv_head: int, gradients: bool) -> Sample:
    w = case.workload
    group, (left, right) = w.heads // w.heads_kv, w.band
    heads = slice(kv_head * group, (kv_head + 1) * group)
    q_index, kv_index = (row, queries, heads), (row, keys, kv_head)
    q, k, v = (
        x.detach().float().requires_grad_(gradients)
        for x in (case.query[q_index], case.key[kv_index], case.value[kv_index])
    )
    values = k[:, : w.dim_v] if w.latent else v
    visibility, table = case.pattern.visibility, case.pattern.table
    table = None if table is None else table.detach().requires_grad_(gradients)
    b, h = torch.tensor([row], device=q.device), torch.arange(w.heads, device=q.device)[heads, None, None]
    i, j = torch.arange(len(q), device=q.device)[:, None], torch.arange(len(k), device=q.device)
    diagonal = i + len(k) - len(q)
    step, blocks = max(1, _SCORES_AT_ONCE // (group * len(k))), []
    for start in range(0, len(q), step):
        block = slice(start, min(start + step, len(q)))
        scores = einsum(q[block] * w.dim**-0.5, k, "i h d, j d -> h i j")
        if w.softcap:
            scores = w.softcap * torch.tanh(scores / w.softcap)
        if case.bias is not None:
            scores = scores + case.bias[0, heads, block, : len(k)]
        if table is not None:
            scores = relative_bias(table)(scores, b, h, i[block], j)
        if visibility is not None:
            scores = scores.masked_fill(~visibility(b, h, i[block], j), -torch.inf)
        if left != -1:
            scores = scores.masked_fill(j < diagonal[block] - left, -torch.inf)
        if right != -1:
            scores = scores.masked_fill(j > diagonal[block] + right, -torch.inf)
        if case.sinks is not None:
            scores = torch.cat([scores, case.sinks[heads, None, None].expand(-1, scores.shape[1], 1)], -1)
        # A query that sees no key gives 0.
        out = einsum(scores.softmax(-1)[..., : len(k)].nan_to_num(), values, "h i j, j d -> i h d")
        if gradients:
            out.backward(case.grad_out[q_index][block].float())
        blocks.append(out.detach())
    grads = [x.grad for x in (q, k, v) if x.grad is not None]
    if table is not None and table.grad is not None:
        grads.append(table.grad[heads])
    return Sample((q_index, q_index, kv_index, kv_index, heads), (torch.cat(blocks), *grads))
