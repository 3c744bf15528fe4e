"""Reads the process-wide flags that make float32 matrix products inexact."""

from typing import Any

import torch

from unattn import _torch
from unattn.problem import FLOAT8


def rounds_float32_matmul(device: torch.device) -> bool:
    """Whether torch may now run a float32 matrix product on `device` in TF32 or bfloat16."""
    library = {"cuda": "cuda", "cpu": "mkldnn", "xpu": "mkldnn"}.get(device.type)
    return library is not None and _torch.float32_precision(library, "matmul") in ("tf32", "bf16")


def take(tensor: torch.Tensor, index: Any) -> torch.Tensor:
    """tensor[index], which torch 2.9 lacks for float8 on a CPU."""
    return tensor.view(torch.uint8)[index].view(tensor.dtype) if tensor.dtype in FLOAT8 else tensor[index]
