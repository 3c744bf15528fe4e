"""Which sequence each token belongs to, worked out on the device so that nothing synchronises."""

import torch
from torch import Tensor

from unattn.problem import Inputs, Problem, Side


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
    sequence, _, is_inside = locate_packed(token, offsets, lens)
    return sequence, is_inside


def locate_packed(token: Tensor, offsets: Tensor, lens: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """For these indices into a packed row: the sequence, the position in it, and whether that lies inside it."""
    sequence = torch.bucketize(token, offsets[1:-1], right=True)
    position = token - offsets[sequence]
    return sequence, position, (position >= 0) & (position < (offsets.diff() if lens is None else lens)[sequence])


def keys_seen(problem: Problem, inputs: Inputs) -> tuple[Tensor, Tensor]:
    """The first key that any query of a sequence sees, and the end of them, each [sequences, 1].

    For a problem that `may_have_unseen_pages`.
    """
    assert inputs.kv_lens is not None
    q_lens, end = inputs.q_lens, inputs.kv_lens
    if q_lens is None:
        q_lens = torch.full_like(end, problem.q.tokens) if inputs.q_offsets is None else inputs.q_offsets.diff()
    if problem.bottom_right:
        first = (end - q_lens - problem.left).clamp_(min=0)
    else:
        first, end = torch.zeros_like(end), torch.minimum(end, q_lens + problem.right)
    return first[:, None], torch.where(q_lens > 0, end, first)[:, None]
