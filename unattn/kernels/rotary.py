"""Rotary embeddings in plain torch."""

import torch
from torch import Tensor


def rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, offset: int = 0) -> Tensor:
    """Turns `2 * cos.shape[-1]` dims from `offset`. The result is float32, or float64 for such input."""
    x, pairs = x if x.dtype == torch.float64 else x.float(), cos.shape[-1]
    cos, sin, end, axis = cos.to(x.dtype), sin.to(x.dtype), offset + 2 * pairs, -1 if interleaved else -2
    first, second = x[..., offset:end].unflatten(-1, (pairs, 2) if interleaved else (2, pairs)).unbind(axis)
    turned = torch.stack((first * cos - second * sin, first * sin + second * cos), axis).flatten(-2)
    return turned if end - offset == x.shape[-1] else torch.cat((x[..., :offset], turned, x[..., end:]), -1)
