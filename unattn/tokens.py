"""Which sequence each token belongs to, worked out on the device so that nothing synchronises."""

import torch
from torch import Tensor

from unattn.problem import Side


def locate_tokens(
    side: Side, offsets: Tensor | None, lens: Tensor | None, device: torch.device
) -> tuple[Tensor, Tensor]:
    """Each token's sequence, and whether it lies inside that sequence. Both broadcast to [batch, tokens]."""
    token = torch.arange(side.tokens, dtype=torch.int32, device=device)[None]
    if offsets is None:
        sequence = torch.arange(side.batch, device=device)[:, None]
        return sequence, token < (side.tokens if lens is None else lens[:, None])
    if len(offsets) == 1:
        return torch.zeros_like(token), token < 0
    sequence = torch.bucketize(token, offsets[1:-1], right=True)
    position = token - offsets[sequence]
    return sequence, (position >= 0) & (position < (offsets.diff() if lens is None else lens)[sequence])
