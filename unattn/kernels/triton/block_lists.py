"""Lists the partial and full blocks of a dense call's mask function and band, for FlashAttention-4."""

import torch
from torch import Tensor

from unattn.device import Device
from unattn.kernels.triton.arguments import CallArguments
from unattn.kernels.triton.loader import load_finder
from unattn.kernels.triton.tiling import Tiles
from unattn.kernels.triton.variant import variant_of
from unattn.problem import Inputs, Problem
from unattn.rounding import ceil_div


def list_blocks(
    problem: Problem, inputs: Inputs, device: Device, block_size: tuple[int, int], holds_keys: bool
) -> list[Tensor]:
    """The counts and the ascending indices of the partial blocks, then of the full: [B or 1, H or 1, rows] and
    [B or 1, H or 1, rows, columns]. A row is a block of queries, or of keys if `holds_keys`.
    """
    problem = problem._replace(heads_kv=problem.heads)  # so that each head has lists of its own
    variant = variant_of(problem, device, False, False)
    assert variant.functions is not None
    by_sequence, by_head = (int(index in variant.functions.mask_inputs) for index in "bh")
    blocks = ceil_div(problem.q.tokens, block_size[0]), ceil_div(problem.kv.tokens, block_size[1])
    rows, columns = blocks[::-1] if holds_keys else blocks
    shape = problem.sequences if by_sequence else 1, problem.heads if by_head else 1, rows, 1 + columns
    lists = torch.full(shape, -1, dtype=torch.int32, device=problem.device)
    finder = load_finder(variant, Tiles(*block_size, 4, 1), holds_keys, device, problem.device.index)
    call = CallArguments(problem, inputs, variant)(inputs)
    finder.launch(shape[0] * shape[1] * rows, 1, call, (lists, columns, rows, by_sequence, by_head), 1)

    entries, results = lists[..., 1:], []
    is_partial = (entries & 1).bool()
    for is_listed in (is_partial & (entries >= 0), ~is_partial):
        indices = torch.where(is_listed, entries >> 1, columns - 1).sort().values
        results += [is_listed.sum(3, dtype=torch.int32), indices]
    return results
