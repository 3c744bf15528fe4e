"""The tensors that score and mask functions capture."""

import torch
from torch import Tensor

from unattn.problem import Inputs, Problem


def zero_capture_gradients(problem: Problem, inputs: Inputs) -> list[Tensor | None] | None:
    """Contiguous sums in the dtype of the scores, for those that get gradients."""
    if problem.mods is None or not problem.mods.differentiated:
        return None
    return [
        torch.zeros(x.shape, dtype=problem.lse_dtype, device=x.device)
        if number in problem.mods.differentiated
        else None
        for number, x in enumerate(inputs.captures or ())
    ]
