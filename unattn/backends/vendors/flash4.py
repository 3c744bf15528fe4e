"""FlashAttention-4, whose kernels and limits differ by architecture."""

import functools
import importlib.metadata
import importlib.util
import math
from collections.abc import Collection, Container, Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from unattn.architectures import BLACKWELL_RTX, HOPPER, SM10X, SM10X_AND_SM11X, Ranges
from unattn.backends.common.flash_style import FlashStyle, by_offsets_and_lengths, flash3_lengths
from unattn.backends.common.gaps import is_dense
from unattn.backends.common.memory import fresh_copy
from unattn.backends.common.sinks import sinks_gradient
from unattn.backends.triton import Triton
from unattn.backends.vendors import base, flash4_masks
from unattn.device import Device, describe_device
from unattn.problem import FLOAT8, UNBOUNDED, Gradients, Inputs, Outputs, Problem

_VERSIONS = ">=4.0.0b43"
_PLAIN = ("causal", "window", "bottom_right", "padded", "packed", "gapped", "gqa")
_FORWARD = (*_PLAIN, "paged", "dim_v", "softcap", "sinks")
_FEATURES = (*_FORWARD, "lse_grad", "deterministic")
_HOPPER_AND_SM10X_AND_SM11X = Ranges(*HOPPER.bounds, *SM10X_AND_SM11X.bounds)
_TILE, _BLOCK_SIZE = (128, 128), (256, 128)  # queries and keys. On Blackwell a block of threads holds two tiles


class Flash4(base.Vendor, FlashStyle):
    name = "flash4"
    kernel = "sm90"
    install = f'pip install "flash-attn-4{_VERSIONS}"'
    architectures: Container[str] = HOPPER
    features: Collection[str] = _FEATURES
    unequal_head_dims = ((192, 128),)
    reads_padding = True
    keywords = {"deterministic": bool, "num_splits": int, "pack_gqa": bool}
    empty_lse = -math.inf
    inference_splits = 1  # 0 lets it choose

    def probe(self, device: Device) -> str | None:
        if not any(importlib.metadata.distributions(name="flash-attn-4")):
            return "needs flash-attn-4"
        if fault := base.version_fault("flash-attn-4", self.version(), _VERSIONS):
            return fault
        # flash-attn 2.8 ships an old copy of these files, and whichever was installed last wins.
        fault = base.parameters_fault(_interface()._flash_attn_fwd, ("return_lse", "scales"))
        return fault and f"{fault}, so uninstall flash-attn-4 first"

    def version(self) -> str:
        return importlib.metadata.version("flash-attn-4")  # its __version__ is 0.0.0

    def refusals(self, problem: Problem, device: Device, backward: bool) -> list[str]:
        reasons = super().refusals(problem, device, backward)
        if backward and device.arch in HOPPER and {"gqa", "dim_v"} <= problem.features:
            reasons.append(f"has no backward pass on {device.arch} for GQA with head dims that differ")
        if problem.kv.form == "paged" and problem.dim % 16:
            reasons.append(f"takes a paged cache with head dims that are multiples of 16, not {problem.dim}")
        return reasons

    def prepare(self, problem: Problem, backward: bool) -> None:
        """Nothing is compiled out of it, and a trial would compile a kernel that the call may not use."""

    def locate(self, problem: Problem, inputs: Inputs, backward: bool) -> Inputs:
        return by_offsets_and_lengths(problem, inputs, backward)

    def run_forward(self, problem: Problem, given: Inputs) -> tuple[Tensor, Tensor, Tensor | None]:
        package, descales = _interface(), map(_with_unit_stride, (given.q_descale, given.k_descale, given.v_descale))
        splits = {"num_splits": 1 if problem.backward else self.inference_splits}
        with torch.cuda.device_of(given.query):
            out, lse, *_ = package._flash_attn_fwd(
                *(tensor.detach() for tensor in (given.query, given.key, given.value)),
                page_table=given.page_table,
                learnable_sink=_with_unit_stride(given.sinks),
                scales=package.TensorwiseScales(*descales) if self.fp8_products else None,
                return_lse=problem.needs_lse,
                **self._options(problem, given, backward=False),
                **splits | base.keywords_among(problem, "num_splits", "pack_gqa"),
            )
        return out, lse, None

    def backward(
        self, problem: Problem, inputs: Inputs, outputs: Outputs, grad_out: Tensor, grad_lse: Tensor | None
    ) -> Gradients:
        if is_dense(problem):
            return super().backward(problem, inputs, outputs, grad_out, grad_lse)
        # Its own sum for the sinks would take in the tokens that lie in no sequence.
        grads = super().backward(problem, inputs._replace(sinks=None), outputs, grad_out, grad_lse)
        return grads._replace(sinks=sinks_gradient(inputs, outputs, grad_out, grad_lse))

    def run_backward(
        self, problem: Problem, given: Inputs, outputs: Outputs, grad_out: Tensor, grad_lse: Tensor | None
    ) -> Sequence[Tensor]:
        with torch.cuda.device_of(given.query):
            return _interface()._flash_attn_bwd(
                *(*given[:3], outputs.out, grad_out, outputs.lse),
                dlse=None if grad_lse is None else grad_lse.contiguous(),
                learnable_sink=_with_unit_stride(given.sinks),
                deterministic=base.wants_determinism(problem),
                **self._options(problem, given, backward=True),
            )

    def _options(self, problem: Problem, given: Inputs, backward: bool) -> dict[str, Any]:
        return flash3_lengths(problem, given) | {
            "softmax_scale": problem.scale,
            "causal": problem.is_causal,
            "window_size_left": None if problem.left == UNBOUNDED else problem.left,
            "window_size_right": None if problem.right == UNBOUNDED or problem.is_causal else problem.right,
            "softcap": problem.softcap,
        }


class Flash4Blackwell(Flash4):
    kernel = "sm100"
    architectures: Container[str] = SM10X_AND_SM11X
    head_dim_sizes = (*range(8, 129, 8), 256)
    inference_splits = 0

    def refusals(self, problem: Problem, device: Device, backward: bool) -> list[str]:
        reasons = super().refusals(problem, device, backward)
        # Its kernel for that size has given wrong results for unequal lengths, and lacks most options.
        is_plain = problem.features <= {"causal", "packed", "gqa"} and problem.equal_lengths
        if problem.dim == 256 and not is_plain:
            reasons.append("takes head dims above 128 only for plain or causal self-attention, or as 192/128")
        return reasons


class Flash4Fp8(Flash4Blackwell):
    kernel = "fp8"
    architectures = SM10X
    features = (*_FORWARD, "fp8")
    fp8_products = True
    has_backward = False
    head_dim_multiple = 16

    def refusals(self, problem: Problem, device: Device, backward: bool) -> list[str]:
        return super().refusals(problem, device, backward) + base.float8_faults(problem, FLOAT8)


class Flash4Pages(Flash4):
    """Held to the kernel that copies pages row by row. TMA would bring a last page's padding, and any NaN in it."""

    kernel = "paged"
    architectures = _HOPPER_AND_SM10X_AND_SM11X
    features = tuple(feature for feature in _FORWARD if feature != "dim_v")
    has_backward = reads_padding = False
    max_head_dim = 128
    head_dim_multiple = 16
    inference_splits = 0

    def refusals(self, problem: Problem, device: Device, backward: bool) -> list[str]:
        is_copied_by_row = problem.kv.form == "paged" and problem.kv.tokens != _TILE[1]
        faults = [] if is_copied_by_row else [f"takes only a paged cache, with a page size other than {_TILE[1]}"]
        return super().refusals(problem, device, backward) + faults

    def _options(self, problem: Problem, given: Inputs, backward: bool) -> dict[str, Any]:
        return super()._options(problem, given, backward) | {"tile_mn": _TILE}


class Flash4Masks(Flash4):
    """Our Triton finder lists the blocks that are not hidden, and the mask function decides within the partial ones."""

    kernel = "masks"
    architectures = _HOPPER_AND_SM10X_AND_SM11X
    features = ("causal", "window", "top_left", "bottom_right", "gqa", "softcap", "sinks", "lse_grad", "mask_mod")
    max_head_dim = 128
    head_dim_sizes = (64, 128)  # those that have run
    keywords = {}

    def probe(self, device: Device) -> str | None:
        return super().probe(device) or Triton().probe(device)

    def refusals(self, problem: Problem, device: Device, backward: bool) -> list[str]:
        reasons, mask = super().refusals(problem, device, backward), problem.mods and problem.mods.mask
        if not mask:
            reasons.append("takes only calls with a mask_mod or block_mask")
        elif mask.graph is None or not flash4_masks.can_translate(mask.graph):
            reasons.append("takes only a mask_mod that computes with integers and bools")
        return reasons

    def drawback(self, problem: Problem, device: Device, backward: bool) -> str | None:
        is_short = problem.q.longest < _TILE[0]
        return "with a mask, it neither splits the keys nor shares them among a group's heads" if is_short else None

    def _options(self, problem: Problem, given: Inputs, backward: bool) -> dict[str, Any]:
        from unattn.kernels.triton.block_lists import list_blocks

        mask: Any = problem.mods and problem.mods.mask
        lists = list_blocks(problem, given, describe_device(problem.device), _BLOCK_SIZE, holds_keys=backward)
        return flash4_masks.mask_arguments(problem, mask.graph, given.captures) | {
            "block_sparse_tensors": _interface().BlockSparseTensorsTorch(*lists, block_size=_BLOCK_SIZE),
            "softmax_scale": problem.scale,
            "softcap": problem.softcap,
            "pack_gqa": False,
        }


class Flash4Rtx(Flash4):
    kernel = "sm120"
    architectures = BLACKWELL_RTX
    features = _PLAIN
    max_head_dim = 128
    keywords = {"pack_gqa": bool}


@functools.cache
def _interface() -> ModuleType:
    return importlib.import_module("flash_attn.cute.interface")


def _with_unit_stride(tensor: Tensor | None) -> Tensor | None:
    """It insists on that even for an axis of size 1."""
    return tensor if tensor is None or tensor.stride(-1) == 1 else fresh_copy(tensor)
