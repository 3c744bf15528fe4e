"""flash-attn's rotary embedding, in plain torch. Autograd differentiates it."""

import torch
from torch import Tensor

from unattn.compat.flash_common.cache import Rotary, check_each, rotate_from
from unattn.frontend.tensors import check_tensor


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    """Rotate `[batch, seqlen, heads, dim]`, or `[total, heads, dim]` with `cu_seqlens`, by the tokens' positions.

    Those start at `seqlen_offsets`. `cos` and `sin` are `[positions, rotary_dim / 2]`.
    """
    for name, tensor in (("x", x), ("cos", cos), ("sin", sin)):
        check_tensor(name, tensor)
    if x.ndim != (4 if cu_seqlens is None else 3):
        expected = "[batch, seqlen, heads, dim]" if cu_seqlens is None else "[total, heads, dim] with cu_seqlens"
        raise ValueError(f"x must be {expected}, got shape {tuple(x.shape)}")
    sequences, longest = x.shape[:2] if cu_seqlens is None else (cu_seqlens.shape[0] - 1, max_seqlen or 0)
    if isinstance(seqlen_offsets, Tensor):
        check_each("seqlen_offsets", seqlen_offsets, sequences, x.device)
    elif not 0 <= seqlen_offsets <= cos.shape[0] - longest:
        raise ValueError(f"cos must have a row for each of {longest} positions from {seqlen_offsets}, got {len(cos)}")
    else:
        seqlen_offsets = torch.full((sequences,), seqlen_offsets, device=x.device)
    rotated = rotate_from(x, Rotary(cos, sin, bool(interleaved), None, True), seqlen_offsets, cu_seqlens, True)
    return x.copy_(rotated) if inplace else rotated


apply_rotary_emb_func = apply_rotary_emb
