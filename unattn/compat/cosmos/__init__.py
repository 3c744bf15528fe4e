"""Stands in for Cosmos's attention package, with the names of its submodules that callers use."""

import torch

from unattn.arguments.scalars import CausalType
from unattn.compat.cosmos.frontend import (
    attention,
    merge_attentions,
    multi_dimensional_attention,
    spatio_temporal_attention,
)
from unattn.compat.cosmos.varlen import (
    generate_multi_dim_varlen_parameters,
    generate_varlen_parameters,
    multi_dimensional_attention_varlen,
)
from unattn.device import describe_device, is_blackwell_dc, is_hopper
from unattn.dispatch import registry
from unattn.problem import FLOAT8

__all__ = [
    "CausalType",
    "attention",
    "generate_multi_dim_varlen_parameters",
    "generate_varlen_parameters",
    "is_blackwell_dc",
    "is_fp8",
    "is_hopper",
    "merge_attentions",
    "multi_dimensional_attention",
    "multi_dimensional_attention_varlen",
    "spatio_temporal_attention",
]
_FLAGS = {f"{name.upper()}_SUPPORTED": name for name in ("cudnn", "flash2", "flash3", "natten")}


def is_fp8(dtype: torch.dtype) -> bool:
    return dtype in FLOAT8


def __getattr__(name: str) -> bool:
    """Whether that backend may be named. It waits to be asked, since it starts the GPU and imports a package."""
    if name not in _FLAGS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    device = describe_device()
    return any(not registry.why_unusable(kernel, device) for kernel in registry.backends_named(_FLAGS[name]))
