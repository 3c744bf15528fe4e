"""Our Triton kernels: every option, fused, on NVIDIA and AMD GPUs."""

import contextlib
import importlib.util

import torch
from packaging.version import Version
from torch import Tensor

from unattn import _torch, env
from unattn.architectures import HOPPER, architecture_of
from unattn.backends.base import Backend
from unattn.device import Device, describe_device
from unattn.kernels.launch import Launch
from unattn.kernels.triton.tiling import MAX_HEAD_DIM, is_decode
from unattn.kernels.triton.variant import short_tile_of
from unattn.problem import FEATURES, Gradients, Inputs, Outputs, Problem, Tangents

_OLDEST_TRITON = "3.6"
_MOST_ROWS = 1 << 28  # so that a position, a shift and a window add up within int32
_PLAIN_FEATURES = frozenset({"causal", "top_left", "gqa"})
_MANY_ROWS = 2**13  # queries times heads
_MANY_QUERIES = 128  # with fewer, packing heads and splitting keys put ours ahead


class Triton(Backend):
    name = "triton"
    dtypes: tuple[torch.dtype, ...] = (torch.float16, torch.bfloat16, torch.float32)
    device_types: tuple[str, ...] = ("cuda",)
    features = (*FEATURES, "score_mod", "mask_mod", "capture_grad", "batch_invariant", "key_indices")
    forward_only_features = ("paged", "fp8")
    head_dim_multiple = 8
    max_head_dim = MAX_HEAD_DIM
    _judges_by_kind = _skips_unseen_pages = _has_higher_passes = True

    def __init__(self) -> None:
        self.is_interpreted = env.interprets_triton()
        if self.is_interpreted:
            # The interpreter is for tests: far too slow for `auto`, and its bfloat16 products are wrong.
            self.approximate = True
            self.device_types = ("cpu", "cuda")
            self.dtypes = (torch.float16, torch.float32)

    def probe(self, device: Device) -> str | None:
        if device.vendor == "nvidia" and device.capability < 80:
            return f"needs sm80 or later, not {device.arch}"
        architecture = architecture_of(device.arch)
        if device.arch and not architecture.tiles:
            return f"is not known to compile for {device.arch}, and Triton may abort on a GPU that it does not know"
        if importlib.util.find_spec("triton") is None:
            return "needs Triton, which comes with torch's Linux GPU wheels; install it with `pip install triton`"
        if Version(self.version()).release < Version(_OLDEST_TRITON).release:
            return f"needs Triton {_OLDEST_TRITON} or later, which comes with torch 2.10, not {self.version()}"
        return architecture.why_unknown_to(self.version()) if device.arch else None

    def version(self) -> str:
        import triton

        return triton.__version__

    def refusals(self, problem: Problem, device: Device, backward: bool) -> list[str]:
        reasons = super().refusals(problem, device, backward)
        rows = max(problem.q.tokens * problem.heads // problem.heads_kv, problem.kv.tokens, problem.kv.longest)
        if rows > _MOST_ROWS:
            reasons.append(f"takes up to {_MOST_ROWS} queries or keys for each KV head of a batch row, not {rows}")
        if problem.key_indices and problem.key_indices.size > _MOST_ROWS:
            reasons.append(f"takes lists of up to {_MOST_ROWS} key_indices, not {problem.key_indices.size}")
        if problem.key_indices and backward and problem.deterministic:
            reasons.append("sums the gradients of listed keys with atomics, so they do not repeat bit for bit")
        if problem.mods:
            reasons += problem.mods.refusals
            if backward and problem.deterministic and problem.mods.differentiated:
                reasons.append("sums the gradient of a captured tensor with atomics, so it does not repeat bit for bit")
        return reasons

    def drawback(self, problem: Problem, device: Device, backward: bool) -> str | None:
        if problem.dtype == torch.float32 and device.arch in HOPPER and not problem.neighborhood:
            return None if _leads_in_float32(problem, backward) else "torch's kernel suits this shape of float32"
        is_plain = problem.features <= _PLAIN_FEATURES and problem.dim <= 128 and problem.q.longest >= _MANY_QUERIES
        return "cuDNN and torch run so plain a call faster" if is_plain and device.vendor == "nvidia" else None

    def prepare(self, problem: Problem, backward: bool) -> None:
        _load(problem, backward, higher=False)

    def _higher_refusals(self, problem: Problem, device: Device) -> list[str]:
        lacked = {"a neighborhood": problem.neighborhood, "key_indices": problem.key_indices}
        own = [f"has no tangent or second-order pass for {name}" for name, is_used in lacked.items() if is_used]
        return super()._higher_refusals(problem, device) + own

    def _prepare_higher(self, problem: Problem, second_order: bool) -> None:
        for backward in (False, True)[: 1 + second_order]:
            _load(problem, backward, higher=True)

    def forward(self, problem: Problem, inputs: Inputs) -> Outputs:
        from unattn.kernels.triton import passes

        with _current(problem.device):
            return passes.forward(problem, inputs, describe_device(problem.device))

    def backward(
        self, problem: Problem, inputs: Inputs, outputs: Outputs, grad_out: Tensor, grad_lse: Tensor | None
    ) -> Gradients:
        from unattn.kernels.triton import passes
        from unattn.kernels.triton.indexed import passes as indexed

        run = indexed.backward if problem.key_indices else passes.backward
        with _current(problem.device):
            return run(problem, inputs, outputs, grad_out, grad_lse, describe_device(problem.device))

    def _tangent(self, problem: Problem, inputs: Inputs, tangents: Tangents) -> tuple[Tensor, Tensor]:
        from unattn.kernels.triton.higher import passes

        with _current(problem.device):
            return passes.tangent(problem, inputs, tangents, describe_device(problem.device))

    def _second_order(
        self, problem: Problem, inputs: Inputs, tangents: Tangents, grad_out: Tensor, grad_lse: Tensor | None
    ) -> tuple[Tensor, Tensor, Gradients]:
        from unattn.kernels.triton.higher import passes

        with _current(problem.device):
            return passes.second_order(problem, inputs, tangents, grad_out, grad_lse, describe_device(problem.device))

    def _bind(self, problem: Problem, inputs: Inputs) -> Launch | None:
        from unattn.kernels.triton import passes

        with _current(problem.device):
            return passes.bind(problem, inputs, describe_device(problem.device))

    def _is_ours_for(self, device: Device) -> bool:
        return architecture_of(device.arch).tiles is not None


def _leads_in_float32(problem: Problem, backward: bool) -> bool:
    """On Hopper. The backward pass spills registers with wider heads, and with the largest short tiles."""
    dim, short_tile = max(problem.dim, problem.dim_v), short_tile_of(problem)
    if backward and short_tile:
        return dim <= 32 or max(short_tile) <= 32
    fills_gpu = problem.q.batch * problem.q.tokens * problem.heads >= _MANY_ROWS
    if backward:
        return not problem.mask_grad and (dim <= 64 or (fills_gpu and dim <= 192 and problem.dim_v <= 128))
    return dim <= 64 or is_decode(problem) or (fills_gpu and dim <= 256)


def _load(problem: Problem, backward: bool, higher: bool) -> None:
    from unattn.kernels.triton import passes

    with _current(problem.device):
        for kernel in passes.kernels_for(problem, describe_device(problem.device), backward, higher):
            kernel.make_resident()


def _current(device: torch.device) -> contextlib.AbstractContextManager:
    """Triton loads and launches on the current GPU."""
    is_current = device.type != "cuda" or device.index == _torch.current_gpu()
    return contextlib.nullcontext() if is_current else torch.cuda.device(device)
