"""Recovers the dropout mask that a kernel draws for a sample, so that the reference can use the same one."""

from collections.abc import Callable

import torch
from torch import Tensor

from unattn.backends.common.spans import read_spans
from unattn.problem import Inputs, Problem


class RecoveredDropout:
    """Has the interface of `math`'s Dropout, for some of the sequences."""

    def __init__(self, kept: Tensor, p: float, seed: Tensor, sequences: Tensor, heads: int) -> None:
        self._factors = kept[sequences] / (1 - p)

    def factors(self, queries: slice, keys: slice | Tensor, dtype: torch.dtype) -> Tensor:
        rows = self._factors[:, :, queries]
        return (rows[..., keys] if isinstance(keys, slice) else rows.take_along_dim(keys, 3)).to(dtype)


def recover_kept(problem: Problem, inputs: Inputs, attend: Callable[[Inputs], Tensor]) -> Tensor:
    """[sequences, heads, queries, keys], in float64: 1 where a probability reaches the output.

    `attend` must draw the same mask at every call. With one-hot values, its output is the probabilities themselves.
    """
    positions = _key_positions(problem, inputs)[:, :, None, None].expand(inputs.value.shape)
    query = torch.zeros(inputs.query.shape, device="cpu").to(inputs.query.dtype)  # so that no probability underflows
    parts = []
    for first in range(0, problem.kv.longest, problem.dim_v):
        value = (positions == torch.arange(first, first + problem.dim_v, device="cpu")).float().to(inputs.value.dtype)
        parts.append(attend(inputs._replace(query=query, value=value)).cpu() != 0)
    by_token = torch.cat(parts, 3)
    kept = by_token.new_zeros((problem.sequences, problem.heads, problem.q.longest, by_token.shape[3]))
    for sequence, (row, start, length) in enumerate(
        read_spans(problem.q, problem.sequences, inputs.q_offsets, inputs.q_lens)
    ):
        kept[sequence, :, :length] = by_token[row, start : start + length].transpose(0, 1)
    return kept.double()


def _key_positions(problem: Problem, inputs: Inputs) -> Tensor:
    kv = problem.kv
    positions = torch.arange(kv.tokens, device="cpu").repeat(kv.batch, 1)
    if inputs.page_table is not None:
        firsts = torch.arange(inputs.page_table.shape[1], device="cpu") * kv.tokens
        positions[inputs.page_table.long()] += firsts[:, None]
    for row, start, length in read_spans(kv, problem.sequences, inputs.kv_offsets, inputs.kv_lens):
        positions[row, start : start + length] -= start
    return positions
