"""NATTEN: plain attention (its "fmha" kernels) and neighborhood attention ("fna")."""

import functools
import importlib
import importlib.util
from collections.abc import Collection, Mapping
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from unattn.architectures import BLACKWELL_DC, FROM_AMPERE, HOPPER
from unattn.backends.common import gaps
from unattn.backends.common.memory import aligned, size_refusals
from unattn.backends.vendors.base import Vendor, float8_faults, version_fault
from unattn.backends.vendors.offsets import around_queryless, with_keys_everywhere
from unattn.device import Device
from unattn.problem import FLOAT8, Inputs, Outputs, Problem

_VERSIONS = ">=0.21.7,<0.22"
_FEATURES = ("causal", "top_left", "packed", "neighborhood")
_TILES = ("q_tile", "kv_tile", "backward_q_tile", "backward_kv_tile")
_KEYWORDS = {"backend": str} | {f"{tile}_size": int for tile in _TILES} | {f"{tile}_shape": tuple for tile in _TILES}

_Offsets = tuple[Tensor, Tensor] | None  # of the queries and of the keys; None for a dense call


class Natten(Vendor):
    """One family of its kernels."""

    name = "natten"
    install = f'pip install cmake setuptools wheel && pip install --no-build-isolation "natten{_VERSIONS}"'
    max_batch_and_heads = 65535
    head_dim_multiple = 8
    keywords: Mapping[str, type] = _KEYWORDS
    family: str  # as its modules and classes are named

    def probe(self, device: Device) -> str | None:
        if not importlib.util.find_spec("natten"):
            return "needs natten"
        if not _natten().HAS_LIBNATTEN:
            return "found a natten without its compiled library, which must be uninstalled"
        # Earlier versions give wrong results on large inputs, and we use functions that are private to it.
        return version_fault("natten", self.version(), _VERSIONS)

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
        offsets, defined = self._forward_offsets(problem, inputs)
        options = {**dict(problem.kwargs), "backend": self._name_for(problem), "return_lse": True}
        grid, rows = problem.neighborhood, inputs.query.shape[:3]
        attend = getattr(_natten(), f"na{len(grid)}d" if grid else "attention")
        out, lse = attend(*_operands(problem, *inputs[:3]), **_arguments(problem, offsets), **options)
        out = out.reshape(*rows, -1).to(problem.out_dtype)
        lse = lse.reshape(rows).transpose(1, 2) if problem.needs_lse else None
        return gaps.clear_outside(defined, out, lse=lse)[0], lse

    def backward(
        self, problem: Problem, inputs: Inputs, outputs: Outputs, grad_out: Tensor, grad_lse: Tensor | None
    ) -> tuple[Tensor, ...]:
        """It has no public backward, so its autograd function gets the context that its forward would have left."""
        query, key, value, out, grad_out = _operands(problem, *inputs[:3], outputs.out, grad_out)
        lse = gaps.silence_keyless(problem, outputs.lse).transpose(1, 2).contiguous().view(out.shape[:-1])
        offsets, keywords = self._backward_offsets(problem, inputs), dict(problem.kwargs)
        function, choose_tiles = self._backward_of(len(problem.neighborhood))
        tiles = {name.removeprefix("backward_"): size for name, size in keywords.items() if "backward_" in name}
        context = SimpleNamespace(
            saved_tensors=(query, key, value, lse, out, *(() if problem.neighborhood else offsets or (None, None))),
            backward_config=choose_tiles(max(key, value, key=lambda tensor: tensor.shape[-1]), **tiles),
            backward_kv_splits=None,
            backward_use_pt_reduction=False,
            deterministic=problem.deterministic,
            _fwd_used_autocast=False,  # torch.amp.custom_bwd reads these two
            _dtype=None,
            **_arguments(problem, offsets),
        )
        dq, dk, dv = function.backward(context, grad_out, None)[:3]
        dq, dk, dv = dq.reshape(inputs.query.shape), dk.reshape(inputs.key.shape), dv.reshape(inputs.value.shape)
        return gaps.clear_gradients(problem, inputs, dq, dk, dv)

    def _forward_offsets(self, problem: Problem, inputs: Inputs) -> tuple[_Offsets, gaps.Extents | None]:
        """What its kernel is given, and the queries whose results then mean something."""
        return _offsets(problem, inputs), gaps.seeing_queries(problem, inputs)

    def _backward_offsets(self, problem: Problem, inputs: Inputs) -> _Offsets:
        return _offsets(problem, inputs)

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
    forward_only_features = ("packed",)  # it reads unwritten scratch memory, and NaN there reaches dk and dv
    head_dim_sizes = (32, 64, 128)
    max_head_dim = 128  # it has a forward kernel for 256, which its functions cannot reach
    keywords = _KEYWORDS | {"kernel_schedule": str}

    def _forward_offsets(self, problem: Problem, inputs: Inputs) -> tuple[_Offsets, gaps.Extents | None]:
        if (offsets := _offsets(problem, inputs)) is None:
            return None, None
        q_offsets, kv_offsets, defined = with_keys_everywhere(*offsets)  # it hangs on a sequence without keys
        return (q_offsets, kv_offsets), defined


class NattenCutlass(Natten):
    kernel = "cutlass"
    architectures = FROM_AMPERE
    family = ""
    dtypes = (torch.float16, torch.bfloat16, torch.float32)
    features = (*_FEATURES, "dim_v", "deterministic")
    max_head_dim = 65536

    def _backward_offsets(self, problem: Problem, inputs: Inputs) -> _Offsets:
        # Given keys but no queries it divides by zero, and adds to the gradient of the query before.
        offsets = _offsets(problem, inputs)
        return offsets if offsets is None or problem.equal_lengths else around_queryless(*offsets)


@functools.cache
def _natten() -> ModuleType:
    return importlib.import_module("natten")


def _offsets(problem: Problem, inputs: Inputs) -> _Offsets:
    if gaps.is_dense(problem):
        return None
    return gaps.query_extents(problem, inputs).offsets, gaps.key_extents(problem, inputs).offsets


def _operands(problem: Problem, *tensors: Any) -> list[Tensor]:
    # Detached, or it would refuse a forward pass whose inputs require a gradient that this kernel lacks.
    dense = [aligned(tensor.detach().contiguous()) for tensor in tensors]
    if problem.neighborhood:
        return [tensor.unflatten(1, [axis.length for axis in problem.neighborhood]) for tensor in dense]
    return dense if gaps.is_dense(problem) else [tensor.flatten(0, 1)[None] for tensor in dense]


def _arguments(problem: Problem, offsets: _Offsets) -> dict[str, Any]:
    """Its forward's keywords, which its autograd context keeps under the same names."""
    if problem.neighborhood:
        _, window, stride, dilation, causal = zip(*problem.neighborhood, strict=True)
        return dict(kernel_size=window, stride=stride, dilation=dilation, is_causal=causal, scale=problem.scale)
    return {
        "is_causal": problem.right == 0,
        "scale": problem.scale,
        "cumulative_seqlen_Q": offsets and offsets[0],
        "cumulative_seqlen_KV": offsets and offsets[1],
        "max_seqlen_Q": problem.q.longest if offsets else 0,
        "max_seqlen_KV": problem.kv.longest if offsets else 0,
    }
