"""Reads the process-wide flags that make float32 matrix products inexact."""

import torch


def rounds_float32_matmul(device: torch.device) -> bool:
    """Whether torch may now run a float32 matrix product on `device` in TF32 or bfloat16."""
    library = {"cuda": "cuda", "cpu": "mkldnn", "xpu": "mkldnn"}.get(device.type)
    return library is not None and torch._C._get_fp32_precision_getter(library, "matmul") in ("tf32", "bf16")
