"""The kernel that tabulates a BlockMask: on a GPU, or compiled for each and run under the interpreter."""

import os
import pathlib
import subprocess
import sys

import pytest
import torch
from torch.nn.attention.flex_attention import BlockMask

import unattn
from tests.harness.targets import DEVICE, ON_GPU
from unattn.frontend import functions

triton = pytest.importorskip("triton", reason="needs Triton")
from unattn.kernels.triton.utility import blocks, try_tabulate  # noqa: E402

CAN_RUN = ON_GPU or os.environ.get("TRITON_INTERPRET") == "1"
runs_kernels = pytest.mark.skipif(not CAN_RUN, reason="needs a GPU; without one, a test below runs the interpreter")


def wild_list(rows, width, columns, dtype=torch.int32):
    """Some counts and indices are out of range."""
    counts = torch.randint(-2, width + 5, rows, dtype=dtype, device=DEVICE)
    return counts, torch.randint(-9, columns + 9, (*rows, width), dtype=dtype, device=DEVICE)


@runs_kernels
@pytest.mark.parametrize("widths", [(7,), (7, 3), (300, 600)])
@pytest.mark.parametrize("rows, columns, dtype", [((2, 3, 2), 5, torch.int32), ((4,), 530, torch.int64)])
def test_the_table_is_torchs_and_nothing_else_is_written(widths, rows, columns, dtype, monkeypatch):
    lists = [wild_list(rows, width, columns, dtype) for width in widths]
    memory = torch.full((3, *rows, columns), 7, dtype=torch.int8, device=DEVICE)
    blocks.tabulate(memory[1], *lists)
    monkeypatch.setattr(try_tabulate, "has_failed", True)
    assert torch.equal(memory[1], functions._table_of(lists, columns).view_as(memory[1]))
    assert (memory[::2] == 7).all()


@runs_kernels
def test_an_eager_call_uses_it(monkeypatch):
    lists = [x[:, ::2] for width in (3, 2) for x in wild_list((1, 4, 3), width, 3)]
    mask = BlockMask.from_kv_blocks(*lists, 16, lambda b, h, q, kv: q >= kv, (40, 40), compute_q_blocks=False)
    x, launches = torch.randn(1, 40, 2, 16, device=DEVICE), []
    monkeypatch.setattr(functions, "try_tabulate", lambda *args: launches.append(try_tabulate(*args)) or launches[-1])
    by_kernel = unattn.attention(x, x, x, block_mask=mask, backend="math")
    monkeypatch.setattr(try_tabulate, "has_failed", True)
    assert torch.equal(by_kernel, unattn.attention(x, x, x, block_mask=mask, backend="math"))
    assert launches == [True, False]


@pytest.mark.skipif(CAN_RUN, reason="stands in for a GPU")
def test_under_the_interpreter():
    command = [sys.executable, "-m", "pytest", "-p", "tests.harness.triton_interpreter", "-q", __file__]
    result = subprocess.run(command, cwd=pathlib.Path(__file__).parents[3], capture_output=True, text=True)
    assert result.returncode == 0 and "7 passed" in result.stdout, result.stdout[-6000:]


@pytest.mark.skipif(CAN_RUN, reason="stands in for a GPU")
@pytest.mark.parametrize("gpu", [("cuda", 90, 32), ("hip", "gfx942", 64)], ids=str)
@pytest.mark.parametrize("absent", [(), ("full_counts", "full_indices")], ids=["both", "partial"])
def test_it_compiles_with_a_barrier_before_each_list(gpu, absent):
    constants, names = {"BLOCK": 256} | dict.fromkeys(absent), blocks.tabulate_kernel.arg_names
    types = {"table": "*i8"} | dict.fromkeys(("counts", "indices", "full_counts", "full_indices"), "*i32")
    signature = {name: "constexpr" if name in constants else types.get(name, "i32") for name in names}
    source = triton.compiler.ASTSource(blocks.tabulate_kernel, signature, constants)
    code = triton.compile(source, target=triton.backends.compiler.GPUTarget(*gpu)).asm["ttgir"]
    assert code.count(".barrier") == (1 if absent else 2)
