"""NATTEN: plain attention (its "fmha" kernels) and neighborhood attention ("fna")."""

import functools
import importlib
import importlib.util
from collections.abc import Collection, Mapping
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from unattn.backends import gaps
from unattn.backends.memory import aligned, size_refusals
from unattn.backends.vendors.base import Vendor, float8_faults, version_fault
from unattn.backends.vendors.spacing import Spacing
from unattn.device import BLACKWELL_DC, FROM_AMPERE, HOPPER, Device
from unattn.problem import FLOAT8, Inputs, Outputs, Problem

_FEATURES = ("causal", "top_left", "packed", "neighborhood")
_TILES = ("q_tile", "kv_tile", "backward_q_tile", "backward_kv_tile")
_KEYWORDS = {"backend": str} | {f"{tile}_size": int for tile in _TILES} | {f"{tile}_shape": tuple for tile in _TILES}


class Natten(Vendor):
    """One family of its kernels."""

    name = "natten"
    install = "pip install natten"
    max_batch_and_heads = 65535
    head_dim_multiple = 8
    keywords: Mapping[str, type] = _KEYWORDS
    hangs_on_empty_sequences = True
    family: str  # as its modules and classes are named

    def probe(self, device: Device) -> str | None:
        if not importlib.util.find_spec("natten"):
            return "needs natten"
        if not _natten().HAS_LIBNATTEN:
            return "found a natten without its compiled library"
        # Earlier versions give wrong results on large inputs, and we use functions that are private to it.
        return version_fault("natten", self.version(), ">=0.21.7,<0.22")

    def version(self) -> str:
        return _natten().__version__

    def refusals(self, problem: Problem, device: Device, backward: bool) -> list[str]:
        reasons = super().refusals(problem, device, backward) + size_refusals(problem)
        own, unit = self._name_for(problem), "shape" if problem.neighborhood else "size"
        if (asked := dict(problem.kwargs).get("backend", own)) != own:
            reasons.append(f"is {own!r} for this call, and backend_kwargs ask for {asked!r}")
        if foreign := [name for name, _ in problem.kwargs if "_tile_" in name and not name.endswith(unit)]:
            reasons.append(f"takes a tile's {unit} for this call, not {foreign}")
        if any(axis.window < 2 for axis in problem.neighborhood):
            reasons.append("takes windows of at least 2 on every axis")
        return reasons

    def forward(self, problem: Problem, inputs: Inputs) -> tuple[Tensor, Tensor | None]:
        spacing = Spacing(problem, inputs, self.hangs_on_empty_sequences)
        options = {**dict(problem.kwargs), "backend": self._name_for(problem), "return_lse": True}
        grid = problem.neighborhood
        attend = getattr(_natten(), f"na{len(grid)}d" if grid else "attention")
        operands = [_given(problem, tensor) for tensor in spacing.operands()]
        out, lse = attend(*operands, **_arguments(problem, spacing), **options)
        out = spacing.take_queries(out.flatten(1, -3).to(problem.out_dtype))
        lse = spacing.take_queries(lse.flatten(1, -2)).transpose(1, 2) if problem.needs_lse else None
        return gaps.clear_outside(gaps.seeing_queries(problem, inputs), out, lse=lse)[0], lse

    def backward(
        self, problem: Problem, inputs: Inputs, outputs: Outputs, grad_out: Tensor, grad_lse: Tensor | None
    ) -> tuple[Tensor, ...]:
        """It has no public backward, so its autograd function gets the context that its forward would have left."""
        spacing = Spacing(problem, inputs, True)  # beside empty sequences, even cutlass gives wrong gradients
        lse = gaps.silence_keyless(problem, outputs.lse).transpose(1, 2)
        query, key, value = (_given(problem, tensor) for tensor in spacing.operands())
        out, grad_out = (_given(problem, spacing.place_queries(tensor)) for tensor in (outputs.out, grad_out))
        lse = spacing.place_queries(lse, gaps.SILENT_LSE).contiguous().view(out.shape[:-1])
        arguments, keywords = _arguments(problem, spacing), dict(problem.kwargs)
        offsets = [arguments[name] for name in ("cumulative_seqlen_Q", "cumulative_seqlen_KV") if name in arguments]
        function, choose_tiles = self._backward_of(len(problem.neighborhood))
        tiles = {name.removeprefix("backward_"): size for name, size in keywords.items() if "backward_" in name}
        context = SimpleNamespace(
            saved_tensors=(query, key, value, lse, out, *offsets),
            backward_config=choose_tiles(max(key, value, key=lambda tensor: tensor.shape[-1]), **tiles),
            backward_kv_splits=None,
            backward_use_pt_reduction=False,
            deterministic=problem.deterministic,
            _fwd_used_autocast=False,  # torch.amp.custom_bwd reads these two
            _dtype=None,
            **arguments,
        )
        dq, dk, dv = (grad.flatten(1, -3) for grad in function.backward(context, grad_out, None)[:3])
        return gaps.clear_gradients(problem, inputs, spacing.take_queries(dq), *map(spacing.take_keys, (dk, dv)))

    def _name_for(self, problem: Problem) -> str:
        return f"{self.family or 'cutlass'}-{'fna' if problem.neighborhood else 'fmha'}"

    def _backward_of(self, axes: int) -> tuple[Any, Any]:
        """Its autograd function, and the function that chooses or checks that one's tiles."""
        kind = f"{self.family}_{'fna' if axes else 'fmha'}".removeprefix("_")
        names = vars(importlib.import_module(f"natten.backends.{kind}"))
        prefix = f"Cutlass{self.family.title()}"
        function = names[f"{prefix}FNAAutogradFns"][axes] if axes else names[f"{prefix}FmhaAutogradFn"]
        return function, names[f"check_cutlass_{kind}_backward_config"]


class NattenBlackwell(Natten):
    kernel = "blackwell"
    architectures = BLACKWELL_DC
    family = "blackwell"
    features: Collection[str] = (*_FEATURES, "gqa")
    max_head_dim = 128
    keywords = _KEYWORDS | {"run_persistent_kernel": bool}


class NattenFp8(NattenBlackwell):
    kernel = "blackwell fp8"
    approximate = True  # its output is rounded to float8
    fp8_products = True
    features = ("causal", "top_left", "packed", "gqa", "fp8")
    has_backward = False
    head_dim_multiple = 16

    def refusals(self, problem: Problem, device: Device, backward: bool) -> list[str]:
        reasons = super().refusals(problem, device, backward) + float8_faults(problem, FLOAT8)
        return reasons if problem.plain_float8 else [*reasons, "takes no descale"]


class NattenHopper(Natten):
    kernel = "hopper"
    architectures = HOPPER
    family = "hopper"
    features = _FEATURES
    forward_only_features = ("packed",)  # its dk and dv come out as NaN
    head_dim_sizes = (32, 64, 128)
    max_head_dim = 128  # it has a forward kernel for 256, which its functions cannot reach
    keywords = _KEYWORDS | {"kernel_schedule": str}


class NattenCutlass(Natten):
    kernel = "cutlass"
    architectures = FROM_AMPERE
    family = ""
    dtypes = (torch.float16, torch.bfloat16, torch.float32)
    features = (*_FEATURES, "dim_v", "deterministic")
    max_head_dim = 65536
    hangs_on_empty_sequences = False  # its forward pass gives them NaN, which is cleared


@functools.cache
def _natten() -> ModuleType:
    return importlib.import_module("natten")


def _given(problem: Problem, tensor: Tensor) -> Tensor:
    # It would refuse a forward pass whose inputs require a gradient that this kernel lacks.
    tensor = aligned(tensor.detach().contiguous())
    return tensor.unflatten(1, [axis.length for axis in problem.neighborhood]) if problem.neighborhood else tensor


def _arguments(problem: Problem, spacing: Spacing) -> dict[str, Any]:
    """Its forward's keywords, which its autograd context keeps under the same names."""
    if problem.neighborhood:
        _, window, stride, dilation, causal = zip(*problem.neighborhood, strict=True)
        return dict(kernel_size=window, stride=stride, dilation=dilation, is_causal=causal, scale=problem.scale)
    is_packed = spacing.q_offsets is not None
    return {
        "is_causal": problem.right == 0,
        "scale": problem.scale,
        "cumulative_seqlen_Q": spacing.q_offsets,
        "cumulative_seqlen_KV": spacing.kv_offsets,
        "max_seqlen_Q": problem.q.longest if is_packed else 0,
        "max_seqlen_KV": problem.kv.longest if is_packed else 0,
    }
