"""The Triton kernel that merges partial outputs, without a GPU: compiled for one, and run under the interpreter."""

import itertools
import os
import pathlib
import subprocess
import sys

import pytest
import torch

triton = pytest.importorskip("triton", minversion="3.6", reason="needs Triton")
from unattn.distributed.blend import blend, blend_kernel  # noqa: E402


@pytest.mark.skipif(not isinstance(blend_kernel, triton.JITFunction), reason="Triton is being interpreted")
def test_it_compiles_for_an_h100():
    constants = {"DIM": 72, "BLOCK_ROWS": 16, "BLOCK_DIM": 128}
    types = ["*fp32", "*bf16", "*fp32", "*bf16", "i32", "i32", "i32", *["constexpr"] * 3]
    source = triton.compiler.ASTSource(blend_kernel, dict(zip(blend_kernel.arg_names, types, strict=True)), constants)
    assert triton.compile(source, triton.backends.compiler.GPUTarget("cuda", 90, 32)).asm["cubin"]


def compare_with_lerp():
    """In float16, as the interpreter rounds bfloat16 wrongly."""
    for dim, dtype, target_is_old in itertools.product((72, 128), (torch.float16, torch.float32), (False, True)):
        total, new, share = (
            torch.randn(2, 12, 3, dim, dtype=dtype),
            torch.randn(2, 7, 3, dim).half(),
            torch.rand(2, 7, 3),
        )
        old, before = total[:, 2:9], total.clone()
        wanted, target = torch.lerp(old.float(), new.float(), share[..., None]), old if target_is_old else new
        blend(old, new, share, target)
        torch.testing.assert_close(target, wanted.to(target.dtype))
        assert torch.equal(total[:, :2], before[:, :2]) and torch.equal(total[:, 9:], before[:, 9:])


def test_it_blends_some_rows_in_place():
    done = subprocess.run(
        [sys.executable, "-c", f"import {__name__} as tests; tests.compare_with_lerp()"],
        cwd=pathlib.Path(__file__).parents[2],
        env=os.environ | {"TRITON_INTERPRET": "1"},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.returncode == 0, done.stderr
