"""The gradient of the sinks, which needs no kernel."""

import math

import torch
from torch import Tensor

from unattn.problem import Inputs, Outputs


def sinks_gradient(inputs: Inputs, outputs: Outputs, grad_out: Tensor, grad_lse: Tensor | None) -> Tensor | None:
    if inputs.sinks is None:
        return None
    lse = outputs.lse
    delta = (grad_out.to(lse.dtype) * outputs.out).sum(-1).transpose(1, 2)
    pull = -delta if grad_lse is None else grad_lse - delta
    return torch.where(lse == -math.inf, 0, torch.exp(inputs.sinks[:, None] - lse) * pull).sum((0, 2))
