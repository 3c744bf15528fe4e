"""AMD's AITER: its CK and assembly kernels, between which it chooses for each call."""

import functools
import importlib.metadata
import inspect
from collections.abc import Callable, Collection, Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from unattn import env
from unattn.architectures import MI300_AND_MI355
from unattn.backends.common import flash_style
from unattn.backends.common.flash_style import FlashStyle
from unattn.backends.common.gaps import is_dense
from unattn.backends.vendors.base import Vendor, keywords_among, version_fault, wants_determinism
from unattn.device import Device
from unattn.problem import Inputs, Outputs, Problem
from unattn.rounding import round_up

_REPAIRED = ">=0.1.16"
_PAGE_MULTIPLE = 128
_SCORES = ("causal", "window", "bottom_right", "gqa", "dim_v", "softcap", "alibi")
# Arguments that we have no use for, which each version requires some of.
_UNUSED = {
    "dropout_p": 0.0, "bias": None, "return_softmax": False, "min_seqlen_q": 0, "sink_size": 0,
    "cu_seqlens_q_padded": None, "cu_seqlens_k_padded": None, "q_descale": None, "k_descale": None, "v_descale": None,
}  # fmt: skip


class Aiter(Vendor, FlashStyle):
    name = "aiter"
    kernel = "general"
    install = (  # AMD publishes it only there
        "git clone --recursive https://github.com/ROCm/aiter && cd aiter && "
        "AITER_USE_SYSTEM_TRITON=1 python setup.py develop"
    )
    architectures = MI300_AND_MI355
    features: Collection[str] = (*_SCORES, "padded", "packed", "gapped", "deterministic")
    forward_only_features = ("softcap",)  # its backward is never told of one
    unequal_head_dims = ((192, 128),)
    reads_padding = True
    keywords = {"deterministic": bool, "how_v3_bf16_cvt": int}
    empty_lse = None

    def probe(self, device: Device) -> str | None:
        # PyPI's `aiter` is an unrelated package with the same import name.
        if not any(importlib.metadata.distributions(name="amd-aiter")):
            return "needs amd-aiter"
        if env.aiter_lacks_ck() or not hasattr(importlib.import_module("aiter"), "flash_attn_func"):
            return "found an aiter without its CK and assembly kernels"
        return version_fault("amd-aiter", self.version(), ">=0.1.7")

    def version(self) -> str:
        return importlib.metadata.version("amd-aiter")

    def refusals(self, problem: Problem, device: Device, backward: bool) -> list[str]:
        reasons = super().refusals(problem, device, backward) + flash_style.flash2_refusals(problem, device, backward)
        if problem.left == 0 and problem.right <= 0:
            reasons.append("takes a window with no positive bound for none")
        is_for_assembly = problem.dtype == torch.bfloat16 and problem.dim_v == 128 and not problem.alibi
        if is_for_assembly and max(problem.left, problem.right) <= 0 and problem.features & {"softcap", "paged"}:
            reasons.append("would choose an assembly kernel, which ignores a softcap and a page table")
        return reasons + self._old_faults(problem, device, backward) if self._age_fault else reasons

    def _why_only_when_named(self) -> str | None:
        return self._age_fault

    @functools.cached_property
    def _age_fault(self) -> str | None:  # reading a version searches the whole path
        return version_fault("amd-aiter", self.version(), _REPAIRED)

    def _old_faults(self, problem: Problem, device: Device, backward: bool) -> list[str]:
        faults, q = [], problem.q
        if q.longest > problem.kv.longest:
            faults.append("more queries than keys")
        # The largest buffer sums the query's gradient in float32.
        rows = q.batch * q.tokens + 128 * problem.sequences
        if backward and 4 * rows * problem.heads * round_up(problem.dim, 64) >= 2**32:
            faults.append("a backward workspace of 2**32 bytes")
        # The repair of that, in 0.1.11 or 0.1.12, broke one of these kernels.
        is_broken = device.arch == "gfx950" and not version_fault("amd-aiter", self.version(), ">=0.1.11")
        if backward and is_broken and {"causal", "gqa"} <= problem.features and not is_dense(problem):
            faults.append("the gradients of causal GQA with lengths")
        return [f"needs amd-aiter{_REPAIRED} for {fault}, not {self.version()}" for fault in faults]

    def locate(self, problem: Problem, inputs: Inputs, backward: bool) -> Inputs:
        # Only its packed calls have a softcap, and keep every window from the assembly kernels.
        is_plain = is_dense(problem) and not problem.features & {"softcap", "window"}
        return inputs if is_plain else flash_style.by_offsets_alone(problem, inputs)

    def run_forward(self, problem: Problem, given: Inputs) -> tuple[Tensor, Tensor, Tensor | None]:
        forward, options = _mha()._flash_attn_forward, _options(problem, given)
        if given.q_offsets is not None:
            forward = _mha()._flash_attn_varlen_forward
            options |= {"logits_soft_cap": problem.softcap, "block_table": given.page_table}
        out, lse, *_ = forward(*given[:3], return_lse=True, **_unused_by(forward), **options)
        return out, lse, None

    def run_backward(
        self, problem: Problem, given: Inputs, outputs: Outputs, grad_out: Tensor, grad_lse: Tensor | None
    ) -> Sequence[Tensor]:
        dq, dk, dv = flash_style.new_gradients(given)
        # The dense function is wrapped, which hides its signature.
        backward, unused = _mha()._flash_attn_backward, {"dbias": None, "bias": None}
        if given.q_offsets is not None:
            backward, unused = _mha()._flash_attn_varlen_backward, {}
        with torch.cuda.device_of(grad_out):  # it reads the current stream before it sets the device
            backward(
                *(grad_out, *given[:3], outputs.out, outputs.lse, dq.zero_(), dk, dv),  # some kernels add to dq
                dropout_p=0.0,
                deterministic=wants_determinism(problem),
                **unused,
                **_options(problem, given),
            )
        return dq, dk, dv


class AiterPaged(Aiter):
    kernel = "paged"
    features = (*_SCORES, "packed", "paged")
    has_backward = False

    def refusals(self, problem: Problem, device: Device, backward: bool) -> list[str]:
        reasons = super().refusals(problem, device, backward)
        if problem.kv.form != "paged" or problem.kv.tokens % _PAGE_MULTIPLE:
            reasons.append(f"takes only pages of a multiple of {_PAGE_MULTIPLE} tokens")
        return reasons


@functools.cache
def _mha() -> ModuleType:
    return importlib.import_module("aiter.ops.mha")


@functools.cache
def _unused_by(forward: Callable[..., Any]) -> dict[str, Any]:
    return {name: _UNUSED[name] for name in inspect.signature(forward).parameters if name in _UNUSED}


def _options(problem: Problem, given: Inputs) -> dict[str, Any]:
    _, left, right = flash_style.flash2_band(problem)
    return {
        "softmax_scale": problem.scale,
        "causal": right == 0,
        "window_size_left": left,
        "window_size_right": right,
        "alibi_slopes": given.alibi,
        **flash_style.flash2_offsets(problem, given),
        **keywords_among(problem, "how_v3_bf16_cvt"),
    }
