"""Repairs what other people's kernels leave undefined: tokens in no sequence, and sequences with an empty side."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from unattn.kernels.triton.utility import try_clear
from unattn.problem import UNBOUNDED, Inputs, Problem, Side
from unattn.tokens import locate_tokens

# Given as the LSE of a query that sees no key, it makes every probability 0. Infinities can meet and give NaN.
SILENT_LSE = 1e30


class Extents(NamedTuple):
    """Where one side's sequences lie once its batch rows are laid end to end."""

    offsets: Tensor
    lens: Tensor | None  # None if each reaches the next offset

    def lengths(self) -> Tensor:
        return self.offsets.diff() if self.lens is None else self.lens


def query_extents(problem: Problem, inputs: Inputs) -> Extents:
    return _extents(problem.q, inputs.q_offsets, inputs.q_lens, problem.device)


def key_extents(problem: Problem, inputs: Inputs) -> Extents:
    return _extents(problem.kv, inputs.kv_offsets, inputs.kv_lens, problem.device)


def _extents(side: Side, offsets: Tensor | None, lens: Tensor | None, device: torch.device) -> Extents:
    if offsets is None:
        offsets = torch.arange(0, (side.batch + 1) * side.tokens, side.tokens, dtype=torch.int32, device=device)
    return Extents(offsets, lens)


def is_dense(problem: Problem) -> bool:
    return problem.q.form == problem.kv.form == "dense"


def may_have_keyless_queries(problem: Problem) -> bool:
    """Whether a query inside a sequence may see no key."""
    return not problem.equal_lengths and (problem.kv.form != "dense" or may_outrun_keys(problem))


def may_outrun_keys(problem: Problem) -> bool:
    """Whether the band may hide every key from a query whose sequence has some."""
    if problem.equal_lengths or _reach(problem) == UNBOUNDED:
        return False
    return problem.kv.form != "dense" or problem.q.longest > problem.kv.longest


def _reach(problem: Problem) -> int:
    return problem.right if problem.bottom_right else problem.left


def seeing_queries(problem: Problem, inputs: Inputs) -> Extents | None:
    """The queries that see a key, which are consecutive in each sequence; or None if all do."""
    if not may_have_keyless_queries(problem):
        return None if problem.q.form == "dense" else query_extents(problem, inputs)
    queries = query_extents(problem, inputs)
    offsets, q_lens = queries.offsets, queries.lengths()
    kv_lens = inputs.kv_lens if inputs.kv_lens is not None else key_extents(problem, inputs).lengths()
    reach = _reach(problem)
    lens = (q_lens if reach == UNBOUNDED else torch.minimum(q_lens, kv_lens + reach)) * (kv_lens > 0)
    if problem.bottom_right and reach != UNBOUNDED:  # it is the first queries that see nothing
        offsets = torch.cat([offsets[:-1] + q_lens - lens, offsets[-1:]])
    return Extents(offsets, lens)


def queried_keys(problem: Problem, inputs: Inputs) -> Extents | None:
    """The keys of the sequences that have a query; or None if that is all."""
    if problem.equal_lengths or problem.q.form == "dense":
        return None if problem.kv.form == "dense" else key_extents(problem, inputs)
    keys = key_extents(problem, inputs)
    return Extents(keys.offsets, keys.lengths() * (query_extents(problem, inputs).lengths() > 0))


def silence_keyless(problem: Problem, lse: Tensor) -> Tensor:
    """The LSE for a backward pass that may not expect -inf."""
    return silenced(lse) if may_have_keyless_queries(problem) else lse


def silenced(lse: Tensor, stand_in: float = SILENT_LSE) -> Tensor:
    """With `stand_in` for -inf. NaN stays, so that it still shows in the gradients."""
    return lse.nan_to_num(math.nan, math.inf, stand_in)


def clear_gradients(problem: Problem, inputs: Inputs, dq: Tensor, dk: Tensor, dv: Tensor) -> tuple[Tensor, ...]:
    return *clear_outside(seeing_queries(problem, inputs), dq), *clear_outside(queried_keys(problem, inputs), dk, dv)


def clear_outside(extents: Extents | None, *tensors: Tensor, lse: Tensor | None = None) -> list[Tensor]:
    """One or two [batch, tokens, heads, dim], with 0 outside the extents. Edits them, and `lse`, in place."""
    if extents is None:
        return list(tensors)
    dense = [tensor.contiguous() for tensor in tensors]
    if try_clear(dense[0], dense[1] if dense[1:] else None, lse, *extents):
        return dense
    batch, tokens = dense[0].shape[:2]
    row = Side("gapped", 1, batch * tokens, tokens)
    outside = ~locate_tokens(row, *extents, dense[0].device)[1].view(batch, tokens)
    for tensor in dense:
        tensor.view(torch.int64).masked_fill_(outside[..., None, None], 0)  # several elements at a time
    if lse is not None:
        lse.masked_fill_(outside[:, None], -math.inf)
    return dense
