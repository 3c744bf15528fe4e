"""FlashAttention-3, through its ops: their keywords have outlasted those of its Python functions."""

import importlib.metadata
import importlib.util
import math
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from unattn.architectures import HOPPER
from unattn.backends.common.flash_style import FlashStyle, by_offsets_and_lengths, flash3_lengths, new_gradients
from unattn.backends.vendors.base import Vendor, float8_faults, keywords_among, wants_determinism
from unattn.device import Device
from unattn.problem import Inputs, Outputs, Problem

_FEATURES = ("causal", "window", "bottom_right", "padded", "packed", "gapped", "paged", "gqa", "dim_v", "softcap")
_DETERMINISTIC_UP_TO = 192


class Flash3(Vendor, FlashStyle):
    name = "flash3"
    kernel = "16-bit"
    install = (
        "pip install ninja setuptools wheel && "
        'pip install --no-build-isolation "git+https://github.com/Dao-AILab/flash-attention#subdirectory=hopper"'
    )
    architectures = HOPPER  # most builds have no other kernels, and then end the process
    features: Collection[str] = (*_FEATURES, "deterministic")
    unequal_head_dims = ((192, 128),)
    reads_padding = True
    keywords = {"deterministic": bool, "num_splits": int, "pack_gqa": bool, "sm_margin": int}
    empty_lse = -math.inf

    def probe(self, device: Device) -> str | None:
        if not importlib.util.find_spec("flash_attn_3"):
            return "needs flash-attn-3, from flash-attention 2.8 or later"
        importlib.import_module("flash_attn_3._C")
        return None if hasattr(torch.ops.flash_attn_3, "fwd") else "found a flash_attn_3 that registers no ops"

    def version(self) -> str:
        return importlib.metadata.version("flash-attn-3")

    def refusals(self, problem: Problem, device: Device, backward: bool) -> list[str]:
        reasons = super().refusals(problem, device, backward)
        if backward and wants_determinism(problem) and problem.dim > _DETERMINISTIC_UP_TO:
            reasons.append(f"has deterministic gradients up to head dim {_DETERMINISTIC_UP_TO}, not {problem.dim}")
        return reasons

    def locate(self, problem: Problem, inputs: Inputs, backward: bool) -> Inputs:
        return by_offsets_and_lengths(problem, inputs, backward)

    def run_forward(self, problem: Problem, given: Inputs) -> tuple[Tensor, Tensor, Tensor | None]:
        # With 0 it chooses, but given lengths it then splits calls that have queries enough to fill the GPU.
        splits = {"num_splits": 0 if not problem.backward and 4 * problem.q.longest <= problem.kv.longest else 1}
        out, lse, *_ = torch.ops.flash_attn_3.fwd(
            *given[:3],
            page_table=given.page_table,
            q_descale=given.q_descale,
            k_descale=given.k_descale,
            v_descale=given.v_descale,
            **_options(problem, given),
            **splits
            | {"sm_margin": problem.sm_margin}
            | keywords_among(problem, "num_splits", "pack_gqa", "sm_margin"),
        )
        return out, lse, None

    def run_backward(
        self, problem: Problem, given: Inputs, outputs: Outputs, grad_out: Tensor, grad_lse: Tensor | None
    ) -> Sequence[Tensor]:
        grads = new_gradients(given)
        torch.ops.flash_attn_3.bwd(
            *(grad_out, *given[:3], outputs.out, outputs.lse, *grads),
            deterministic=wants_determinism(problem),
            **_options(problem, given),
            **{"sm_margin": problem.sm_margin} | keywords_among(problem, "sm_margin"),
        )
        return grads


class Flash3Fp8(Flash3):
    kernel = "fp8"
    features = (*_FEATURES, "fp8")
    fp8_products = True
    has_backward = False
    head_dim_multiple = 16

    def refusals(self, problem: Problem, device: Device, backward: bool) -> list[str]:
        return super().refusals(problem, device, backward) + float8_faults(problem, (torch.float8_e4m3fn,))


def _options(problem: Problem, given: Inputs) -> dict[str, Any]:
    return flash3_lengths(problem, given) | {
        "softmax_scale": problem.scale,
        "is_causal": problem.is_causal,
        "window_size_left": problem.left,
        "window_size_right": problem.right,
        "softcap": problem.softcap,
    }
