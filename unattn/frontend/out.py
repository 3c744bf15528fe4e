"""Checks and fills the tensor given as `out=`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from unattn import _torch
from unattn.arguments.table import ARGUMENTS
from unattn.frontend.tensors import check_tensor
from unattn.overlap import overlap, overlaps_itself
from unattn.problem import Inputs

_ARGUMENT_OF = {field.name: each.name for each in ARGUMENTS for field in each.fields}


def check_out(out: Any, tensors: Sequence[Any], dtype: torch.dtype, needs_gradient: bool) -> None:
    """`tensors` are those of a valid call, as the caller gave them, in the order of Inputs."""
    query = tensors[0]
    check_tensor("out", out, query.device)
    shape = (*query.shape[:-1], tensors[2].shape[-1])
    if out.shape != shape:
        raise ValueError(f"out must have the result's shape, {shape}, got {tuple(out.shape)}")
    if out.dtype != dtype:
        raise TypeError(f"out must have the result's dtype, {dtype}, got {out.dtype}")
    if needs_gradient or (out.requires_grad and torch.is_grad_enabled()):
        raise ValueError(
            f"out is for inference, but {'an input' if needs_gradient else 'it'} requires a gradient; "
            "call attention under torch.no_grad(), or leave out `out`"
        )
    has_memory = type(out) is Tensor and not out.is_meta and not _torch.is_traced()
    if has_memory and not out.is_contiguous() and overlaps_itself(out):
        raise ValueError(f"out must not overlap itself, got shape {shape} with strides {out.stride()}")
    if has_memory and out.is_inference() and not torch.is_inference_mode_enabled():
        raise ValueError("out was made under torch.inference_mode(), so it can be written only there")
    for index, given in enumerate(tensors):
        for tensor in () if given is None else given if type(given) is tuple else (given,):
            if tensor is out or (has_memory and _shares_storage(out, tensor) and overlap(out, tensor)):
                raise ValueError(f"out must not overlap an input, but it does {_ARGUMENT_OF[Inputs._fields[index]]}")


def fill_out(out: Tensor, results: Any) -> Any:
    """`results` are what `attention` would return. A kernel may have written to `out` already."""
    if isinstance(results, tuple):
        return fill_out(out, results[0]), *results[1:]
    return out if results is out else out.copy_(results)


def _shares_storage(out: Tensor, given: Any) -> bool:
    return isinstance(given, Tensor) and _torch.share_storage(out, given)
