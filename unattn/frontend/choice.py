"""Reads what the caller has said about backends, in arguments and in process-wide settings."""

from typing import Any

import torch

from unattn.dispatch import registry

_LITERALS = (bool, int, float, str, type(None))


def read_backend(backend: Any) -> str:
    if backend is None:
        return registry.default_backend
    if not isinstance(backend, str):
        raise TypeError(f"backend must be a name, 'auto' or None, got {backend!r}")
    return registry.default_backend if backend == "auto" else backend


def read_backend_kwargs(kwargs: Any, backend: str) -> str:
    if not isinstance(kwargs, dict) or not all(isinstance(k, str) and _is_literal(v) for k, v in kwargs.items()):
        raise TypeError(f"backend_kwargs must be a dict of names to numbers, strings or tuples of them, got {kwargs!r}")
    if kwargs and backend == "auto":
        raise ValueError(f"backend_kwargs belong to one backend, so name it; got {kwargs!r} with backend='auto'")
    return repr(tuple((name, kwargs[name]) for name in sorted(kwargs))) if kwargs else ""


def _is_literal(value: Any) -> bool:
    return all(_is_literal(item) for item in value) if isinstance(value, tuple) else isinstance(value, _LITERALS)


def read_torch_switches() -> str:
    """The `switched_off` of a Request."""
    return (
        ("" if torch._C._get_flash_sdp_enabled() else "flash ")
        + ("" if torch._C._get_mem_efficient_sdp_enabled() else "mem_efficient ")
        + ("" if torch._C._get_cudnn_sdp_enabled() else "cudnn ")
    )


# Read once, when traced, as SDPA does. torch.compiler.assume_constant_result sets this, but imports all of Dynamo.
read_torch_switches._dynamo_marked_constant = True  # type: ignore[attr-defined]
