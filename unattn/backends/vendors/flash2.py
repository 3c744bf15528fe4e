"""FlashAttention-2, from the flash-attn package."""

import functools
import importlib.util
import math
from collections.abc import Collection, Container, Sequence
from types import ModuleType
from typing import Any

from torch import Tensor

from unattn.architectures import FROM_AMPERE, ROCM
from unattn.backends.common import flash_style
from unattn.backends.common.flash_style import FlashStyle, by_offsets_alone
from unattn.backends.common.gaps import is_dense
from unattn.backends.vendors.base import Vendor, version_fault, wants_determinism
from unattn.device import Device
from unattn.problem import Inputs, Outputs, Problem
from unattn.shadowing import real_modules

_VERSIONS = ">=2.7.0,<3"
_PAGE_MULTIPLE = 256
_SCORES = ("causal", "window", "bottom_right", "gqa", "softcap", "alibi")


class Flash2(Vendor, FlashStyle):
    name = "flash2"
    kernel = "general"
    install = f'pip install ninja psutil setuptools wheel && pip install --no-build-isolation "flash-attn{_VERSIONS}"'
    architectures: Container[str] = FROM_AMPERE
    features: Collection[str] = (*_SCORES, "padded", "packed", "gapped", "dropout", "deterministic")
    keywords = {"deterministic": bool}
    empty_lse: float | None = math.inf

    @real_modules()
    def probe(self, device: Device) -> str | None:
        # flash-attn-4 alone also makes a package named flash_attn.
        if not all(map(importlib.util.find_spec, ("flash_attn", "flash_attn.flash_attn_interface"))):
            return "needs flash-attn"
        if getattr(_interface(), "USE_TRITON_ROCM", False):
            return "needs flash-attn's compiled kernels, so uninstall the build with Triton ones"
        return version_fault("flash-attn", self.version(), _VERSIONS)

    @real_modules()
    def version(self) -> str:
        return importlib.import_module("flash_attn").__version__

    def refusals(self, problem: Problem, device: Device, backward: bool) -> list[str]:
        reasons = super().refusals(problem, device, backward) + flash_style.flash2_refusals(problem, device, backward)
        if problem.softcap and problem.dropout_p:
            reasons.append("does not support softcap together with dropout")
        return reasons

    def locate(self, problem: Problem, inputs: Inputs, backward: bool) -> Inputs:
        return inputs if is_dense(problem) else by_offsets_alone(problem, inputs)

    def run_forward(self, problem: Problem, given: Inputs) -> tuple[Tensor, Tensor, Tensor | None]:
        package = _interface()
        forward = package._flash_attn_forward if given.q_offsets is None else package._flash_attn_varlen_forward
        out, lse, _, rng_state = forward(*given[:3], return_softmax=False, **_options(problem, given))
        return out, lse, rng_state

    def run_backward(
        self, problem: Problem, given: Inputs, outputs: Outputs, grad_out: Tensor, grad_lse: Tensor | None
    ) -> Sequence[Tensor]:
        package, grads = _interface(), flash_style.new_gradients(given)
        backward = package._flash_attn_backward if given.q_offsets is None else package._flash_attn_varlen_backward
        backward(
            *(grad_out, *given[:3], outputs.out, outputs.lse, *grads),
            deterministic=wants_determinism(problem),
            rng_state=outputs.rng_state if problem.dropout_p else None,
            **_options(problem, given),
        )
        return grads


class Flash2Cache(Flash2):
    """Reads a padded or paged cache in place, and splits its keys.

    Its packed function takes pages too, but writes the LSE out of bounds for a query that sees no key.
    """

    kernel = "cache"
    features = (*_SCORES, "padded", "paged")
    has_backward = False

    def refusals(self, problem: Problem, device: Device, backward: bool) -> list[str]:
        reasons = super().refusals(problem, device, backward)
        q, kv = problem.q, problem.kv
        if q.form != "dense" or kv.form == "dense":
            reasons.append(f"does not take {q.form} queries over {kv.form} keys")
        if kv.form == "paged" and kv.tokens % _PAGE_MULTIPLE:
            reasons.append(f"takes page sizes that are multiples of {_PAGE_MULTIPLE}, not {kv.tokens}")
        if (rows := problem.sequences * problem.heads) > flash_style.GRID_LIMIT:
            reasons.append(f"takes up to {flash_style.GRID_LIMIT} sequences times heads, not {rows}")
        return reasons

    def locate(self, problem: Problem, inputs: Inputs, backward: bool) -> Inputs:
        return inputs

    def run_forward(self, problem: Problem, given: Inputs) -> tuple[Tensor, Tensor, Tensor | None]:
        causal, left, right = flash_style.flash2_band(problem)
        out, lse = _interface().flash_attn_with_kvcache(
            *given[:3],
            cache_seqlens=given.kv_lens,
            block_table=given.page_table,
            softmax_scale=problem.scale,
            causal=causal,
            window_size=(left, right),
            softcap=problem.softcap,
            alibi_slopes=given.alibi,
            return_softmax_lse=True,
        )
        return out, lse, None


class Flash2Rocm(Flash2):
    kernel = "CK"
    architectures = ROCM
    # Its dense forward accepts a softcap and ignores it.
    features = ("causal", "window", "bottom_right", "gqa", "alibi", "padded", "packed", "gapped", "deterministic")
    reads_padding = True
    empty_lse = None


@functools.cache
@real_modules()
def _interface() -> ModuleType:
    return importlib.import_module("flash_attn.flash_attn_interface")


def _options(problem: Problem, given: Inputs) -> dict[str, Any]:
    causal, left, right = flash_style.flash2_band(problem)
    options = {
        "dropout_p": problem.dropout_p,
        "softmax_scale": problem.scale,
        "causal": causal,
        "window_size_left": left,
        "window_size_right": right,
        "softcap": problem.softcap,
        "alibi_slopes": given.alibi,
    }
    return options | flash_style.flash2_offsets(problem, given)
