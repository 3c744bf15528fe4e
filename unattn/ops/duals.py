"""Finds, removes and attaches the tangents of forward mode."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from unattn import _torch

_LEVEL = 0  # torch has no other


def has_tangents(arguments: Sequence[Any]) -> bool:
    """Also in a compiled graph, which enters forward mode without telling `forward_ad`."""
    found: list[bool] = []
    items = [x for each in arguments if each is not None for x in (each if type(each) in (tuple, list) else (each,))]
    _apply_probe(found, *[x for x in items if isinstance(x, Tensor)])
    return bool(found)


def refuse_tangents(arguments: Sequence[Any]) -> None:
    """For passes that would drop them without a word."""
    for argument in arguments if _torch.is_forward_ad_active() else ():
        if isinstance(argument, tuple):
            refuse_tangents(argument)
        elif isinstance(argument, Tensor) and forward_ad.unpack_dual(argument).tangent is not None:
            raise no_forward_mode("with fp8= or context parallelism")


def no_forward_mode(when: str) -> NotImplementedError:
    return NotImplementedError(f"unattn.attention has no forward-mode derivative {when}")


def unpack(tensors: Sequence[Tensor | None]) -> tuple[list[Any], list[Tensor | None]]:
    """The primals and the tangents."""
    pairs = [forward_ad.unpack_dual(x, level=_LEVEL) if _is_float(x) else (x, None) for x in tensors]
    return [pair[0] for pair in pairs], [pair[1] for pair in pairs]


def make_dual(primal: Tensor, tangent: Tensor) -> Tensor:
    return forward_ad.make_dual(primal, tangent, level=_LEVEL)


def _is_float(tensor: Any) -> Any:
    return tensor is not None and tensor.is_floating_point()


class _Probe(torch.autograd.Function):
    """torch calls `jvp` only if an input has a tangent. Unlike `unpack_dual`, this adds no op to a recorded graph."""

    @staticmethod
    def forward(ctx: Any, found: list[bool], *tensors: Tensor) -> None:
        ctx.found = found
        ctx.set_materialize_grads(False)

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> None:
        ctx.found.append(True)


_apply_probe = _torch.apply_in_op(_Probe)
