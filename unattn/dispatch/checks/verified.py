"""The kernel variants that have run on real hardware, and so need no first-use check.

`python -m tests.conformance.wide_sweep` runs exactly these. Run it on that hardware before changing anything here.
"""

import itertools

import torch

from unattn.backends import Backend
from unattn.device import Device
from unattn.dispatch.checks.samples import Operands, operands_of
from unattn.kernels.triton.variant import short_tile_of
from unattn.problem import Problem

_BF16, _FP16, _FP32, _E4M3, _E5M2 = torch.bfloat16, torch.float16, torch.float32, torch.float8_e4m3fn, torch.float8_e5m2
_HEAD_DIMS = (16, 32, 64, 72, 96, 128, 192, 256)

VERSIONS = {("sm90", "hopper"): "NVRTC 13.0", ("sm90", "triton"): "3.6.0"}
OPERANDS = frozenset(
    [
        Operands(query, stored, stored, *dims)
        for query, stored in ((_BF16, _BF16), (_FP16, _FP16), (_BF16, _E4M3), (_FP16, _E5M2), (_E4M3, _E4M3))
        for dims in itertools.product(_HEAD_DIMS, repeat=2)
    ]
    + [Operands(_FP32, _FP32, _FP32, dim, dim) for dim in _HEAD_DIMS]
)
PAGE_SIZE = 16
# None of these changes the code that is compiled, but for the page size and what the operands already say.
FEATURES = frozenset(
    {"causal", "window", "top_left", "bottom_right", "padded", "packed", "gapped", "paged", "gqa", "dim_v", "fp8"}
    | {"sinks", "lse_grad", "deterministic"}
)
FUNCTION_FEATURES = frozenset({"score_mod", "mask_mod", "capture_grad"})  # a few functions stand for all


def is_verified(backend: Backend, problem: Problem, device: Device) -> bool:
    version = VERSIONS.get((device.arch, backend.name))
    if version is None or version != backend.version():
        return False
    if backend.name == "triton" and (short_tile_of(problem) or problem.dtype == _FP32):  # not yet swept
        return False
    if problem.kv.form == "paged" and (problem.kv.tokens != PAGE_SIZE or not is_swept_with_pages(operands_of(problem))):
        return False
    functions = FUNCTION_FEATURES if is_swept_with_functions(backend.name, operands_of(problem)) else frozenset()
    return operands_of(problem) in OPERANDS and problem.features <= FEATURES | functions


def is_swept_with_functions(name: str, operands: Operands) -> bool:
    return name == "hopper" and operands.key_dtype.itemsize == 2 and operands.dim == operands.dim_v in (64, 128)


def is_swept_with_pages(operands: Operands) -> bool:
    return operands.dtype == _BF16
