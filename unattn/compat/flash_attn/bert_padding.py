"""flash-attn's helpers for moving between a padded batch and packed tokens. Autograd differentiates them."""

import torch
import torch.nn.functional as F
from einops import rearrange as rearrange  # callers import these two from here
from einops import repeat as repeat
from torch import Tensor


def index_first_axis(input: Tensor, indices: Tensor) -> Tensor:
    return input.index_select(0, indices)


def index_first_axis_residual(input: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    return index_first_axis(input, indices), input


def index_put_first_axis(values: Tensor, indices: Tensor, first_axis_dim: int) -> Tensor:
    return values.new_zeros((first_axis_dim, *values.shape[1:])).index_put_((indices,), values)


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """The tokens that either mask keeps, their flat indices, `cu_seqlens`, the longest length, and the used lengths."""
    kept = attention_mask if unused_mask is None else attention_mask + unused_mask
    return *_pack(hidden_states, kept, kept.sum(-1)), attention_mask.sum(-1, dtype=torch.int32)


def unpad_input_for_concatenated_sequences(
    hidden_states: Tensor, attention_mask_in_length: Tensor
) -> tuple[Tensor, Tensor, Tensor, int]:
    """The first four results of `unpad_input`, where each row of the mask lists its samples' lengths, then zeros."""
    lens = attention_mask_in_length
    kept = torch.arange(lens.shape[-1], device=lens.device) < lens.sum(-1, keepdim=True)
    return _pack(hidden_states, kept, lens[lens != 0])


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """Undoes `unpad_input`, with zeros for the padding."""
    return index_put_first_axis(hidden_states, indices, batch * seqlen).unflatten(0, (batch, seqlen))


def _pack(hidden_states: Tensor, kept: Tensor, lens: Tensor) -> tuple[Tensor, Tensor, Tensor, int]:
    indices, offsets = kept.flatten().nonzero().flatten(), F.pad(lens.cumsum(0, dtype=torch.int32), (1, 0))
    return index_first_axis(hidden_states.flatten(0, 1), indices), indices, offsets, int(lens.max())
