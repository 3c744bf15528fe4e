"""Rounding to float8 and back, on the device and without synchronising.

Every descale is a power of two, so a rounded value is exact in 16 bits too, and the two passes see the same numbers.
An exponent is a descale's float32 exponent field, as uint8. 0 stands for a tensor that gave no magnitude.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from unattn.device import describe_device
from unattn.kernels.triton.utility import try_measure_float8, try_narrow_to_float8

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
BLOCK = 32  # values that share a scale in mxfp8
_TOP_EXPONENT = {E4M3: 8, E5M2: 15}  # the largest value of each is 1.75 times this power of two
_CARRIES_ABOVE_1_75 = (1 << 21) - 1


def token_amax(tensor: Tensor) -> Tensor:
    """[batch, tokens, heads, dim] -> each token's largest magnitude, leaving out the heads that are not finite."""
    tensor = tensor.detach()
    if tensor.numel() and _converts_float8(tensor.device):
        amaxes = tensor.new_empty(tensor.shape[:3], dtype=torch.float32)
        if try_measure_float8(tensor, amaxes):
            return amaxes.amax(2)
    return torch.linalg.vector_norm(tensor, math.inf, dim=3).nan_to_num(0, 0).amax(2).float()


def largest(amaxes: Tensor, inside: Tensor | None = None) -> Tensor:
    """The maximum of those that are `inside`, or 0 if there are none."""
    amaxes = amaxes if inside is None else torch.where(inside, amaxes, 0)
    return (F.pad(amaxes.flatten(), (0, 1)) if torch.compiler.is_compiling() or not amaxes.numel() else amaxes).amax()


def exponent_for(amax: Tensor, fp8: torch.dtype) -> Tensor:
    """Of the smallest descale that brings the float32 `amax` into range."""
    exponent = ((amax.view(torch.int32) + _CARRIES_ABOVE_1_75) >> 23) - _TOP_EXPONENT[fp8]
    return torch.where(amax > 0, exponent.clamp(min=1), 0).to(torch.uint8)


def descale_of(exponent: Tensor) -> Tensor:
    return torch.where(exponent > 0, (exponent.int() << 23).view(torch.float32), 1.0)


def quantise(tensor: Tensor, descale: Tensor, fp8: torch.dtype) -> Tensor:
    """Finite values saturate. An infinity becomes NaN, so that an overflow upstream still shows."""
    # Nor may a value round up past the range of its own dtype.
    widest = 2.0 ** (15 if tensor.dtype == torch.float16 else 127) * (2 - torch.finfo(fp8).eps)
    if descale.ndim == 0 and tensor.numel() and _converts_float8(tensor.device):
        stored = tensor.new_empty(tensor.shape, dtype=fp8)
        if try_narrow_to_float8(tensor, descale, widest, stored):
            return stored
    limit = (torch.full_like(descale, widest) / descale).clamp(max=torch.finfo(fp8).max)
    wide = torch.bfloat16 if tensor.dtype == torch.bfloat16 else torch.float32  # float16 cannot hold every descale
    scaled = tensor.nan_to_num(math.nan, math.nan, math.nan).to(wide).div_(descale.to(wide))
    return scaled.clamp_(-limit.to(wide), limit.to(wide)).to(fp8)


def _converts_float8(device: torch.device) -> bool:
    return not torch.compiler.is_compiling() and describe_device(device).capability >= 89


def dequantise(stored: Tensor, descale: Tensor, dtype: torch.dtype) -> Tensor:
    return stored.to(torch.bfloat16).mul_(descale).to(dtype)


def round_tensor(tensor: Tensor, descale: Tensor, fp8: torch.dtype) -> Tensor:
    """The values that float8 would hold, in the tensor's own dtype."""
    return dequantise(quantise(tensor, descale, fp8), descale, tensor.dtype)


def round_blocks(tensor: Tensor, axis: int, fp8: torch.dtype) -> Tensor:
    """As `round_tensor`, with a descale for each BLOCK values along `axis`."""
    size = tensor.shape[axis]
    padded = F.pad(tensor, (0, 0) * (tensor.ndim - 1 - axis) + (0, -size % BLOCK))
    blocks = padded.unflatten(axis, (padded.shape[axis] // BLOCK, BLOCK))
    amax = blocks.abs().nan_to_num_(0, 0).amax(axis + 1, keepdim=True).float()
    rounded = round_tensor(blocks, descale_of(exponent_for(amax, fp8)), fp8)
    return rounded.flatten(axis, axis + 1).narrow(axis, 0, size)
