"""The functions that replace torch's. Each runs our stand-in if it can, and else the original."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import flex_attention as torch_flex
from torch.nn.attention.bias import CausalBias

from unattn import _torch
from unattn.compat import flex
from unattn.compat.patching import counting
from unattn.compat.patching.nested import attend_nested
from unattn.dispatch import registry
from unattn.errors import UnsupportedError
from unattn.integrations import sdpa
from unattn.ops.autograd import PLAIN_TENSORS

ORIGINALS: dict[str, Callable[..., Any]] = {}
_NO_DATA = (type(None), bool, float, CausalBias)


def scaled_dot_product_attention(*args: Any, **kwargs: Any) -> Any:
    """torch's `scaled_dot_product_attention`, as `unattn.patch` has replaced it."""
    if "sdpa" in counting.patched:
        ours: Callable[..., Any] = sdpa.scaled_dot_product_attention
        if _is_usual(args, kwargs):
            obstacle = ""
        else:
            tensors = _tensors_among(args, kwargs)
            if is_nested := len(tensors) > 0 and tensors[0].is_nested:
                ours = attend_nested
            obstacle = _find_obstacle([] if is_nested else tensors) or _wants_torchs_math(tensors)
        if (out := _attempt("sdpa", obstacle, ours, args, kwargs)) is not None:
            return out
    return ORIGINALS["sdpa"](*args, **kwargs)


def flex_attention(*args: Any, **kwargs: Any) -> Any:
    """torch's `flex_attention`, as `unattn.patch` has replaced it."""
    if "flex" in counting.patched:
        obstacle = _find_obstacle(_tensors_among(args, kwargs))
        if (results := _attempt("flex", obstacle, flex.flex_attention, args, kwargs)) is not None:
            return results
    return ORIGINALS["flex"](*args, **kwargs)


# Callers read the signature to learn which arguments their torch takes.
flex_attention.__signature__ = inspect.signature(torch_flex.flex_attention)  # type: ignore[attr-defined]
scaled_dot_product_attention.__doc__ = _torch.sdpa.__doc__  # likewise; a built-in function has no signature


def _attempt(target: str, obstacle: str, ours: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """None leaves the call to the original, which also gives a bad call torch's own error."""
    if not obstacle:
        try:
            if torch.compiler.is_compiling():  # the op counts each time that it runs
                return ours(*args, **kwargs)
            return counting.counted(target, ours, args, kwargs)
        except (ValueError, TypeError, AttributeError, NotImplementedError) as error:
            if isinstance(error, UnsupportedError) and registry.default_backend() != "auto":
                raise
            obstacle = "unattn refused it in compiled code" if torch.compiler.is_compiling() else str(error)
    counting.count_original(target, obstacle)
    return None


def _is_usual(args: Any, kwargs: Any) -> bool:
    """A quick way to tell that SDPA's call has no obstacle."""
    mask = args[3] if len(args) > 3 else kwargs.get("attn_mask")
    return (
        len(args) > 2
        and type(args[0]) is type(args[1]) is type(args[2]) is Tensor
        and (mask is None or type(mask) is Tensor)
        and not (args[0].is_nested or _is_being_saved() or _has_only_math())
    )


def _tensors_among(args: Any, kwargs: Any) -> list[Tensor]:
    """The types are tried first, because isinstance is slow to say no to Tensor."""
    given = (*args, *kwargs.values())
    return [x for x in given if type(x) is Tensor or (type(x) not in _NO_DATA and isinstance(x, Tensor))]


def _find_obstacle(tensors: list[Tensor]) -> str:
    if _is_being_saved():
        return "an exported or traced program must run without unattn"
    for tensor in tensors:
        if type(tensor) in PLAIN_TENSORS:
            continue
        # The compiler's caches would keep our op under a graph that does not name it, and serve it without a patch.
        if not torch.compiler.is_dynamo_compiling() and _torch.is_fake(tensor):
            return "torch traced it with fake tensors, as when it compiles nn.MultiheadAttention"
        return f"it has a {type(tensor).__name__}, which is not a plain tensor"
    return ""


def _wants_torchs_math(tensors: list[Tensor]) -> str:
    """It has derivatives of every order, and ours would refuse a third only when it is too late to fall back."""
    is_asked_for = _has_only_math() and (
        _torch.is_transformed() or (torch.is_grad_enabled() and any([x.requires_grad for x in tensors]))
    )
    return "it is differentiated with only torch's math kernel enabled" if is_asked_for else ""


@_torch.constant_when_compiled  # some releases of Dynamo take is_exporting() to be always true
def _is_being_saved() -> bool:
    return torch.compiler.is_exporting() or _torch.is_jit_tracing()


@_torch.constant_when_compiled
def _has_only_math() -> bool:
    return not (_torch.is_flash_enabled() or _torch.is_mem_efficient_enabled() or _torch.is_cudnn_enabled())
