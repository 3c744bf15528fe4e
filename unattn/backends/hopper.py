"""Our CUDA kernels for the H100 and H200, compiled from csrc/ on first use."""

import functools
import importlib
import importlib.util
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from unattn.backends.base import Backend
from unattn.backends.common.sinks import sinks_gradient
from unattn.device import Device
from unattn.kernels.cuda.sm90.grid import grid_refusals, has_little_work
from unattn.kernels.cuda.sm90.mask_gradient import sums_mask_gradient
from unattn.kernels.cuda.sm90.params import LONGEST
from unattn.kernels.cuda.sm90.variants import (
    CACHE_FORMATS,
    FLOAT8_TILE_DIMS,
    MASK_ELEMENTS,
    WIDE_BACKWARD_DIMS,
    WIDE_TILE_DIMS,
    backward_tilings,
    is_wide,
    work_of,
)
from unattn.kernels.launch import BackwardLaunch, Launch
from unattn.problem import Inputs, Outputs, Problem

_OLDEST_NVRTC = (12, 4)
_NARROW_DIM, _FEW_HEADS = 128, 16
_MOST_CAPTURES = 16  # with their gradients, they fit the 4 KiB of a kernel's parameters


class Hopper(Backend):
    name = "hopper"
    device_types = ("cuda",)
    features: Collection[str] = (
        *("causal", "window", "top_left", "bottom_right", "padded", "packed", "gapped", "paged", "gqa", "dim_v"),
        *("softcap", "alibi", "mask", "sinks", "max_logit", "lse_grad", "deterministic"),
        *("score_mod", "mask_mod", "capture_grad", "batch_invariant", "dropout", "mask_grad", "neighborhood"),
    )
    head_dim_multiple = 8
    max_head_dim = 256
    _judges_by_kind = _skips_unseen_pages = True
    _draws_like = "triton"

    def probe(self, device: Device) -> str | None:
        if device.arch != "sm90":
            return f"needs a Hopper GPU (sm90), not {device}"
        if not (importlib.util.find_spec("cuda") and importlib.util.find_spec("cuda.bindings")):
            return "needs cuda-bindings, which comes with torch from 2.10; install it with `pip install cuda-bindings`"
        from unattn.kernels.cuda.compiler import nvrtc_version

        return None if nvrtc_version() >= _OLDEST_NVRTC else f"needs NVRTC 12.4 or newer, not {self.version()}"

    def version(self) -> str:
        from unattn.kernels.cuda.compiler import nvrtc_version

        return "NVRTC {}.{}".format(*nvrtc_version())

    def refusals(self, problem: Problem, device: Device, backward: bool) -> list[str]:
        reasons = super().refusals(problem, device, backward) + _shape_refusals(problem) + _mod_refusals(problem)
        if backward and problem.deterministic and problem.mods and problem.mods.differentiated:
            reasons.append("has no deterministic gradients for a captured tensor")
        if backward and problem.deterministic and problem.mask_grad and sums_mask_gradient(problem):
            reasons.append("has no deterministic gradient for an attn_mask that is broadcast")
        if backward and not reasons:
            tilings = backward_tilings(work_of(problem, backward))
            if not tilings:
                reasons.append(f"has no backward pass for a full attn_mask at head dims {problem.dim}/{problem.dim_v}")
            elif problem.deterministic and not tilings[0][0].writes_dq:
                reasons.append("has no deterministic gradients for a neighborhood")
        return reasons

    def drawback(self, problem: Problem, device: Device, backward: bool) -> str | None:
        if problem.neighborhood and not backward and has_little_work(problem):
            return "is slower than triton for small windows of narrow heads"
        is_dense = backward and problem.deterministic and "mask_mod" in problem.features
        return "skips no hidden tile in a deterministic backward pass" if is_dense else None

    def prepare(self, problem: Problem, backward: bool) -> None:
        _launcher("backward" if backward else "forward").prepare(problem)

    def forward(self, problem: Problem, inputs: Inputs) -> Sequence[Any]:
        return _launcher("forward").forward(problem, inputs)

    def backward(
        self, problem: Problem, inputs: Inputs, outputs: Outputs, grad_out: Tensor, grad_lse: Tensor | None
    ) -> Sequence[Any]:
        return _launcher("backward").backward(problem, inputs, outputs, grad_out, grad_lse)

    def _bind(self, problem: Problem, inputs: Inputs) -> Launch | None:
        launcher = _launcher("forward")
        return launcher.bind(problem, launcher.layout_of(inputs))

    def _bind_backward(self, problem: Problem, inputs: Inputs, grad_out: Tensor) -> BackwardLaunch | None:
        launcher = _launcher("backward")
        return launcher._bind(problem, launcher.layout_of(inputs), grad_out.stride())

    def _is_ours_for(self, device: Device) -> bool:
        return device.arch == "sm90"


class _Float8(Hopper):
    has_backward = False
    head_dim_multiple = 16
    max_head_dim, max_dim_v = FLOAT8_TILE_DIMS[-1]

    def refusals(self, problem: Problem, device: Device, backward: bool) -> list[str]:
        reasons = super().refusals(problem, device, backward)
        if problem.dim_v > self.max_dim_v:
            reasons.append(f"takes value head dims up to {self.max_dim_v}, not {problem.dim_v}")
        return reasons


class HopperFp8(_Float8):
    kernel = "fp8"
    fp8_products = True
    features = tuple(
        name for name in (*Hopper.features, "fp8") if name not in ("batch_invariant", "dropout", "neighborhood")
    )

    def refusals(self, problem: Problem, device: Device, backward: bool) -> list[str]:
        reasons = super().refusals(problem, device, backward)
        if {problem.dtype, problem.key_dtype, problem.value_dtype} != {torch.float8_e4m3fn}:
            reasons.append("takes only a query, key and value that are all float8_e4m3fn")
        return reasons


class HopperFp8Cache(_Float8):
    """It widens the cache on chip, so the queries are not rounded."""

    kernel = "fp8-cache"
    features = tuple(name for name in (*Hopper.features, "fp8") if name != "neighborhood")

    def refusals(self, problem: Problem, device: Device, backward: bool) -> list[str]:
        return super().refusals(problem, device, backward) + _cache_refusals(problem)


class HopperWide(Hopper):
    """For head dims above 256, such as absorbed MLA's, and for key_indices."""

    kernel = "wide"
    features = (
        *("causal", "window", "top_left", "bottom_right", "padded", "packed", "gapped", "paged", "gqa", "dim_v"),
        *("softcap", "alibi", "mask", "sinks", "max_logit", "lse_grad", "deterministic"),
        *("score_mod", "mask_mod", "batch_invariant", "fp8", "key_indices"),
    )
    forward_only_features = ("key_indices",)
    max_head_dim, max_dim_v = WIDE_TILE_DIMS[-1]

    def refusals(self, problem: Problem, device: Device, backward: bool) -> list[str]:
        reasons = Backend.refusals(self, problem, device, backward) + _shape_refusals(problem) + _mod_refusals(problem)
        if not is_wide(problem):
            reasons.append(f"takes only head dims above {Hopper.max_head_dim}, or key_indices")
        if problem.dim_v > self.max_dim_v:
            reasons.append(f"takes value head dims up to {self.max_dim_v}, not {problem.dim_v}")
        if backward and problem.dim > WIDE_BACKWARD_DIMS[0]:
            reasons.append(f"has a backward pass up to head dim {WIDE_BACKWARD_DIMS[0]}, not {problem.dim}")
        if "fp8" in problem.features:
            reasons += _cache_refusals(problem)
            if (problem.dim | problem.dim_v) % _Float8.head_dim_multiple:
                reasons.append(f"takes float8 with head dims that are multiples of {_Float8.head_dim_multiple}")
        return reasons

    def drawback(self, problem: Problem, device: Device, backward: bool) -> str | None:
        is_small = max(problem.dim, problem.dim_v) <= _NARROW_DIM and problem.heads <= _FEW_HEADS * problem.heads_kv
        return "is slower than triton where a few narrow heads share a list of keys" if is_small else None

    def prepare(self, problem: Problem, backward: bool) -> None:
        _launcher("wide_backward" if backward else "forward").prepare(problem)

    def backward(
        self, problem: Problem, inputs: Inputs, outputs: Outputs, grad_out: Tensor, grad_lse: Tensor | None
    ) -> Sequence[Any]:
        gradients = _launcher("wide_backward").backward(problem, inputs, outputs, grad_out, grad_lse)
        return gradients._replace(sinks=sinks_gradient(inputs, outputs, grad_out, grad_lse))

    def _bind_backward(self, problem: Problem, inputs: Inputs, grad_out: Tensor) -> None:
        return None


def _cache_refusals(problem: Problem) -> list[str]:
    if problem.dtype.itemsize == 2 and problem.key_dtype == problem.value_dtype and problem.key_dtype in CACHE_FORMATS:
        return []
    return ["takes only a 16-bit query with a key and a value of one float8 dtype"]


def _mod_refusals(problem: Problem) -> list[str]:
    if problem.mods is None:
        return []
    reasons, captures = list(problem.mods.refusals), len(problem.mods.capture_axes)
    if captures > _MOST_CAPTURES:
        reasons.append(f"takes up to {_MOST_CAPTURES} captured tensors, not {captures}")
    return reasons


def _shape_refusals(problem: Problem) -> list[str]:
    mask, kv, reasons = problem.mask, problem.kv, []
    if (longest := max(problem.q.tokens, kv.tokens, kv.longest)) >= LONGEST:
        reasons.append(f"takes fewer than {LONGEST} tokens in a row, not {longest}")
    if mask is not None and mask.dtype not in MASK_ELEMENTS:
        reasons.append(f"does not support an attn_mask of {mask.dtype}")
    if mask is not None and mask.shape[2] > 1 and mask.shape[3] == 1 and kv.longest > 1:
        reasons.append("does not support an attn_mask that varies with the query but not with the key")
    return reasons + (grid_refusals(problem.neighborhood) if problem.neighborhood else [])


@functools.cache
def _launcher(name: str) -> Any:
    """It imports cuda-bindings, which only a machine that runs these kernels needs."""
    return importlib.import_module(f"unattn.kernels.cuda.sm90.{name}")
