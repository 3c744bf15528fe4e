"""Totals of partial results: by torch, and by their Triton kernel on a GPU or under the interpreter."""

import math
import os
import pathlib
import subprocess
import sys

import pytest
import torch

from tests.harness.targets import DEVICE, ON_GPU
from unattn.distributed.rows import Rows
from unattn.distributed.totals import Total

IS_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
RUNS = [[(0, 11)], [(2, 9)], [(9, 11), (0, 3)], [(1, 2)], [(0, 11)], [(0, 11)], [(3, 5), (7, 8)], [(0, 11)]]


@pytest.mark.parametrize("is_softmax", [False, True])
@pytest.mark.parametrize("dtype, count", [(torch.float16, 2), (torch.float16, 8), (torch.float32, 6)], ids=str)
def test_a_total_equals_the_formula(dtype, count, is_softmax):
    """No part holds the last token, and none has seen a key for the first."""
    shape = (2, 12, 3, 72)
    total = Total(shape, dtype, DEVICE, is_softmax=is_softmax)
    values = torch.zeros(count, *shape, dtype=dtype, device=DEVICE)
    lses = torch.full((count, 2, 3, 12), -math.inf, device=DEVICE)
    for runs, part, lse in zip(RUNS, values, lses, strict=False):
        rows = Rows(range(*run) for run in runs)
        rows.put(part, 1, torch.randn(2, rows.count, 3, 72))
        rows.put(lse, 2, 3 * torch.randn(2, 3, rows.count))
        lse[..., 0] = -math.inf
        total.add(rows, rows.take(part, 1).clone(), rows.take(lse, 2).clone() if is_softmax else None)
    got, got_lse = total.result()
    shares = lses.softmax(0).nan_to_num(0).transpose(2, 3)[..., None] if is_softmax else 1
    torch.testing.assert_close(got, (values.float() * shares).sum(0).to(dtype))
    torch.testing.assert_close(got_lse, lses.logsumexp(0) if is_softmax else None)


@pytest.mark.parametrize("is_softmax", [False, True])
def test_rows_that_only_a_whole_part_holds_are_kept(is_softmax):
    whole, piece = (torch.randn(2, rows, 3, 72, dtype=torch.float16, device=DEVICE) for rows in (12, 4))
    lse = torch.randn(2, 3, 12, device=DEVICE)
    wanted, wanted_lse = whole.float(), lse.clone()
    wanted[:, 5:9] = (wanted[:, 5:9] + piece) / (2 if is_softmax else 1)
    wanted_lse[..., 5:9] += math.log(2)
    total = Total(whole.shape, torch.float16, DEVICE, is_softmax=is_softmax)
    total.add(Rows([range(5, 9)]), piece, lse[..., 5:9].clone() if is_softmax else None)
    total.add(Rows([range(12)]), whole, lse if is_softmax else None)
    torch.testing.assert_close(total.result(), (wanted.half(), wanted_lse if is_softmax else None))


def test_a_total_does_not_keep_a_larger_buffer_alive():
    total = Total((1, 4, 1, 8), torch.float16, DEVICE)
    for part in torch.ones(1, 12, 1, 8, dtype=torch.float16, device=DEVICE).split(4, 1):
        total.add(Rows([range(4)]), part)
    got, _ = total.result()
    assert (got == 3).all() and got.untyped_storage().nbytes() == got.nbytes


@pytest.mark.skipif(ON_GPU or IS_INTERPRETED, reason="stands in for a GPU")
def test_under_the_interpreter():
    pytest.importorskip("triton", minversion="3.6", reason="needs Triton")
    command = [sys.executable, "-m", "pytest", "-p", "tests.harness.triton_interpreter", "-q", __file__]
    result = subprocess.run(command, cwd=pathlib.Path(__file__).parents[2], capture_output=True, text=True)
    assert result.returncode == 0 and "9 passed" in result.stdout, result.stdout[-6000:]


@pytest.mark.skipif(ON_GPU or IS_INTERPRETED, reason="stands in for a GPU")
def test_it_compiles_for_an_h100():
    triton = pytest.importorskip("triton", minversion="3.6", reason="needs Triton")
    from unattn.kernels.triton.utility.merge import _Part, merge_kernel

    parts = tuple(_Part(kind, "*fp32", "*i64", "i32", "i32") for kind in ("*fp32", "*bf16", "*bf16"))
    types = dict(zip(merge_kernel.arg_names, ["*bf16", "*fp32", parts, "i32", "i32", *["constexpr"] * 3], strict=True))
    aligned = {path: [["tt.divisibility", 16]] for path in [(0,), (2, 0, 0), (2, 1, 0), (2, 2, 0)]}
    source = triton.compiler.ASTSource(merge_kernel, types, {"DIM": 72, "BLOCK_ROWS": 16, "BLOCK_DIM": 128}, aligned)
    ptx = triton.compile(source, triton.backends.compiler.GPUTarget("cuda", 90, 32)).asm["ptx"]
    assert "ld.global.v4.b32" in ptx and "ld.global.b16" not in ptx
