"""Rounding to float8 as float64 arithmetic, which shares no code with the package and uses no float8 dtype."""

import math

import torch

E4M3, E5M2 = (3, -6, 448), (2, -14, 57344)  # bits of mantissa, the lowest normal exponent, the largest value
SCALINGS = ("current", "delayed", "mxfp8")


def descale_for(amax, form):
    return 2.0 ** math.ceil(math.log2(amax / form[2])) if amax else 1.0


def rounded(tensor, descale, form):
    bits, lowest, top = form
    scaled = (tensor.detach().double() / descale).clamp(-top, top)
    exponent = (torch.frexp(scaled).exponent - 1).clamp(min=lowest) - bits
    step = (2.0 ** exponent.double().cpu()).to(tensor.device)  # a GPU's powers are not exact
    return ((scaled / step).round() * step * descale).to(tensor.dtype)


def rounded_whole(tensor, form, inside=..., like=None):
    """With the scale that suits the tokens `inside` of `like`, or of the tensor itself."""
    counted = (tensor if like is None else like)[inside]
    return rounded(tensor, descale_for(counted.abs().max().item() if counted.numel() else 0, form), form)


def rounded_blocks(tensor, axis, form):
    blocks = []
    for block in tensor.detach().split(32, axis):
        amax = block.double().nan_to_num(0).abs().amax(axis, keepdim=True).clamp(min=1e-30)
        descale = 2.0 ** torch.log2(amax.cpu() / form[2]).ceil()
        blocks.append(rounded(block, descale.to(block.device), form))
    return torch.cat(blocks, axis)


def relative_error(got, right):
    return ((got.double() - right.double()).norm() / right.double().norm()).item()
