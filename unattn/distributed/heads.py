"""Partitions the heads among the ranks of a Ulysses group, whether or not their number divides."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from unattn.arguments.table import FIELDS, Options
from unattn.distributed.moves import Packing
from unattn.distributed.rows import Rows
from unattn.mods.reindex import indices_read, reindexed
from unattn.problem import FLOAT8, Inputs
from unattn.rounding import ceil_div

Join = Callable[[Tensor, Any], Tensor]  # as UlyssesGroup.join


class HeadPartition(NamedTuple):
    """KV heads are repeated until they divide as evenly as they can. Heads of zeros then fill the last parts."""

    members: int
    repeats: int
    heads: int  # in each part
    heads_kv: int


def partition_heads(heads: int, heads_kv: int, members: int) -> HeadPartition:
    group = heads // heads_kv
    parts = {repeats: ceil_div(heads_kv * repeats, members) for repeats in range(1, group + 1) if group % repeats == 0}
    partitions = (HeadPartition(members, repeats, part * group // repeats, part) for repeats, part in parts.items())
    return min(partitions, key=lambda partition: partition.heads)


def scatter_heads(
    shards: Inputs, partition: HeadPartition, join_queries: Join, join_keys: Join, member: int,
    packings: Sequence[Packing | None],
) -> Inputs:  # fmt: skip
    """From all heads of a shard's tokens, to `member`'s heads of the group's tokens. Float8 comes back as bytes."""

    def all_parts(tensor: Tensor, dim: int, is_kv: bool = False) -> Tensor:
        if is_kv and partition.repeats > 1:
            # Unlike repeat_interleave's, this gradient is summed in float32 and in a fixed order.
            tensor = tensor.unsqueeze(dim + 1)
            tensor = tensor.expand(*tensor.shape[: dim + 1], partition.repeats, *tensor.shape[dim + 2 :]).flatten(
                dim, dim + 1
            )
        heads, wanted = tensor.shape[dim], partition.members * (partition.heads_kv if is_kv else partition.heads)
        # torch 2.9's pad refuses a tensor with no tokens.
        return tensor if heads == wanted else Rows([range(heads)]).spread(tensor, dim, wanted)

    def own_part(tensor: Tensor | None, dim: int, is_kv: bool = False) -> Tensor | None:
        part = partition.heads_kv if is_kv else partition.heads
        return None if tensor is None else all_parts(tensor, dim, is_kv).narrow(dim, member * part, part)

    mask = shards.mask
    if mask is not None and mask.shape[2] != 1:  # its rows travel with their queries
        parts = mask.expand(-1, partition.members, -1, -1) if mask.shape[1] == 1 else all_parts(mask, 1)
        mask = join_queries(parts.transpose(1, 2), None).transpose(1, 2)
    elif mask is not None and mask.shape[1] != 1:
        mask = own_part(mask, 1)
    query, key, value, *_ = float8_as_bytes(shards)
    by_head = {
        name: own_part(tensor, axes.index("h" if "h" in axes else "g"), is_kv="g" in axes)
        for name, tensor in shards._asdict().items()
        if {"h", "g"} & set(axes := FIELDS[name].axes) and not {"t", "q"} & set(axes)
    }
    return shards._replace(
        query=join_queries(all_parts(query, 2), packings[0]),
        key=join_keys(all_parts(key, 2, is_kv=True), packings[1]),
        value=join_keys(all_parts(value, 2, is_kv=True), packings[2]),
        mask=mask,
        **by_head,
    )


def number_heads(
    held: Inputs, options: Options, partition: HeadPartition, member: int, heads: int
) -> tuple[Inputs, Options]:
    """Gives score and mask functions the numbers that `member`'s heads have among all `heads`."""
    if partition.members == 1 or not options.tape or "h" not in indices_read(options.tape):
        return held, options
    first = member * partition.heads
    table = torch.arange(first, first + partition.heads, dtype=torch.int32, device=held.query.device)
    captures = (*(held.captures or ()), table.clamp(max=heads - 1))  # a head of zeros must get no NaN
    return held._replace(captures=captures), options._replace(tape=reindexed(options.tape, (("h",),)))


def float8_as_bytes(inputs: Inputs) -> Inputs:
    """Every copy and collective takes bytes, and some refuse float8."""
    query, key, value = (
        x.view(torch.uint8) if x.dtype in FLOAT8 else x for x in (inputs.query, inputs.key, inputs.value)
    )
    return inputs._replace(query=query, key=key, value=value)
