"""Deals the heads out among a team of ranks, whether or not their number divides."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from unattn.distributed.moves import Packing, Team
from unattn.distributed.rows import Rows
from unattn.problem import FLOAT8, Inputs
from unattn.rounding import ceil_div


class Deal(NamedTuple):
    """KV heads are repeated until they deal as evenly as they can. Heads of zeros then fill the last hands."""

    members: int
    repeats: int
    heads: int  # in each hand
    heads_kv: int


def deal_heads(heads: int, heads_kv: int, members: int) -> Deal:
    group = heads // heads_kv
    hands = {repeats: ceil_div(heads_kv * repeats, members) for repeats in range(1, group + 1) if group % repeats == 0}
    deals = (Deal(members, repeats, hand * group // repeats, hand) for repeats, hand in hands.items())
    return min(deals, key=lambda deal: deal.heads)


def trade_heads(shards: Inputs, deal: Deal, team: Team, member: int, packings: Sequence[Packing | None]) -> Inputs:
    """From all heads of a shard's tokens, to `member`'s heads of the team's tokens. Float8 comes back as bytes."""

    def all_hands(tensor: Tensor, dim: int, is_kv: bool = False) -> Tensor:
        if is_kv and deal.repeats > 1:
            # Unlike repeat_interleave's, this gradient is summed in float32 and in a fixed order.
            tensor = tensor.unsqueeze(dim + 1)
            tensor = tensor.expand(*tensor.shape[: dim + 1], deal.repeats, *tensor.shape[dim + 2 :]).flatten(
                dim, dim + 1
            )
        heads, wanted = tensor.shape[dim], deal.members * (deal.heads_kv if is_kv else deal.heads)
        # torch 2.9's pad refuses a tensor with no tokens.
        return tensor if heads == wanted else Rows([range(heads)]).spread(tensor, dim, wanted)

    def own_hand(tensor: Tensor | None, dim: int, is_kv: bool = False) -> Tensor | None:
        hand = deal.heads_kv if is_kv else deal.heads
        return None if tensor is None else all_hands(tensor, dim, is_kv).narrow(dim, member * hand, hand)

    mask = shards.mask
    if mask is not None and mask.shape[2] != 1:  # its rows travel with their queries
        hands = mask.expand(-1, deal.members, -1, -1) if mask.shape[1] == 1 else all_hands(mask, 1)
        mask = team.join(hands.transpose(1, 2)).transpose(1, 2)
    elif mask is not None and mask.shape[1] != 1:
        mask = own_hand(mask, 1)
    query, key, value, *_ = float8_as_bytes(shards)
    return Inputs(
        team.join(all_hands(query, 2), packings[0]),
        team.join(all_hands(key, 2, is_kv=True), packings[1]),
        team.join(all_hands(value, 2, is_kv=True), packings[2]),
        mask,
        own_hand(shards.sinks, 0),
        own_hand(shards.alibi, 1),
        q_descale=own_hand(shards.q_descale, 1, is_kv=True),
        k_descale=own_hand(shards.k_descale, 1, is_kv=True),
        v_descale=own_hand(shards.v_descale, 1, is_kv=True),
    )


def float8_as_bytes(inputs: Inputs) -> Inputs:
    """Every copy and collective takes bytes, and some refuse float8."""
    query, key, value = (
        x.view(torch.uint8) if x.dtype in FLOAT8 else x for x in (inputs.query, inputs.key, inputs.value)
    )
    return inputs._replace(query=query, key=key, value=value)
