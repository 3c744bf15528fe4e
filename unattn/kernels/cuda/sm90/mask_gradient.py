"""The host's half of csrc/sm90/backward/mask_gradient.cuh: room for the gradient of attn_mask, and its rounding."""

import torch
from torch import Tensor

from unattn.kernels.cuda.sm90.params import Params
from unattn.kernels.cuda.source import Words
from unattn.problem import UNBOUNDED, Problem
from unattn.rounding import round_up

_QUERIES, _KEYS = 8, 16  # in a block of the sums


def sums_mask_gradient(problem: Problem) -> bool:
    """Whether several scores may read one entry of the mask."""
    assert problem.mask is not None
    sequences, heads, queries, _ = problem.mask.shape
    return sequences < problem.sequences or heads < problem.heads or queries == 1


def start_mask_gradient(words: Words, problem: Problem, has_lists: bool) -> Tensor:
    """What the kernel writes to. Sets its place in Params."""
    assert problem.mask is not None
    dtype, (sequences, heads, queries, keys) = problem.mask
    target = Params.from_buffer(words).grad_mask
    if sums_mask_gradient(problem):
        plane = (1, keys) if queries == 1 else (round_up(queries, _QUERIES), round_up(keys, _KEYS))
        written = torch.zeros((sequences, heads, *plane), dtype=torch.float32, device=problem.device)
        target.sums = written.data_ptr()
    else:
        is_dense = problem.q.form == problem.kv.form == "dense" and (queries, keys) == (
            problem.q.tokens,
            problem.kv.tokens,
        )
        visits_all = is_dense and problem.left == problem.right == UNBOUNDED and not has_lists
        written = (torch.empty if visits_all else torch.zeros)(problem.mask.shape, dtype=dtype, device=problem.device)
        target.entries = written.data_ptr()
    target.sequence_stride, target.head_stride = written.stride(0) * (sequences > 1), written.stride(1) * (heads > 1)
    target.queries, target.keys = queries, keys
    return written


def finish_mask_gradient(problem: Problem, written: Tensor) -> Tensor:
    assert problem.mask is not None
    dtype, (_, _, queries, keys) = problem.mask
    if queries == 1 or not sums_mask_gradient(problem):
        return written.to(dtype)
    # Sequence, head, block of keys, block of queries, then a warp's lanes and the four elements of each.
    blocks = written.view(*written.shape[:2], written.shape[3] // _KEYS, -1, 8, 4, 2, 2)
    ordered = blocks.permute(0, 1, 3, 5, 7, 2, 6, 4).to(dtype, memory_format=torch.contiguous_format)
    return ordered.reshape(written.shape)[:, :, :queries, :keys].contiguous()
