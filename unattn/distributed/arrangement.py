"""Brings a call's tensors to the form that the ring knows, shards of dense or packed rows, and back."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from unattn import _torch
from unattn.distributed.arguments import ShardedCall, count_lengths
from unattn.ops.normalise import describe, place, view_mask
from unattn.problem import Inputs, Problem


def arrange(call: ShardedCall, shard: Callable[[Tensor], Tensor]) -> tuple[Inputs, Problem]:
    """Without lengths, and otherwise as Inputs describes. `shard` is for the replicated tokens."""
    inputs, replicated = call.shards, call.replicated
    batch, entries = inputs.query.shape[0], count_lengths(inputs.q_lens, inputs.kv_lens)
    qkv: tuple[Tensor, ...] = inputs[:3]
    mask = None if inputs.mask is None else view_mask(inputs.mask, call.options.mask_grad)
    if entries != 1 and batch != 1:  # a right-padded batch
        qkv = tuple(x.flatten(0, 1)[None] for x in qkv)
    elif replicated:
        qkv = tuple(_change_first(x, replicated, shard) for x in qkv)
        if mask is not None and mask.shape[2] != 1:
            mask = _change_first(mask.transpose(1, 2), replicated, shard).transpose(1, 2)
    inputs = inputs._replace(query=qkv[0], key=qkv[1], value=qkv[2], mask=mask, q_lens=None, kv_lens=None)
    problem = describe(inputs, call.options._replace(block_shape=()))._replace(sequences=qkv[0].shape[0] * entries)
    return place(inputs, problem), problem


def gather_results(
    call: ShardedCall, out: Tensor, lse: Tensor, leave: Callable[..., Tensor], replicate: Callable[[Tensor], Tensor]
) -> list[Tensor]:
    """The output and, if wanted, the LSE, each shaped like the query. `replicate` undoes the `shard` above."""
    batch, tokens, heads, _ = call.shards.query.shape
    results = [leave(out)]
    if call.options.return_lse:
        results.append(leave(lse.transpose(1, 2).unsqueeze(3), -math.inf))
    if results[0].shape[2] != heads:
        results = [x[:, :, :heads].contiguous() for x in results]
    if call.replicated:
        return [_change_first(x, x.shape[1] - (tokens - call.replicated), replicate) for x in results]
    return results if results[0].shape[0] == batch else [x[0].unflatten(0, (batch, tokens)) for x in results]


def _change_first(tensor: Tensor, tokens: int, change: Callable[[Tensor], Tensor]) -> Tensor:
    first, rest = tensor.split([tokens, tensor.shape[1] - tokens], 1)
    with _torch.without_autocast():
        return torch.cat([change(first), rest], 1)
