"""The kernels that clear gaps and restate offsets: on a GPU, or compiled for each and run under the interpreter."""

import math
import os
import pathlib
import subprocess
import sys

import pytest
import torch

from tests.harness.targets import DEVICE, ON_GPU
from unattn.backends.vendors import offsets as restated
from unattn.problem import Inputs, Problem, Side

triton = pytest.importorskip("triton", reason="needs Triton")
from unattn.kernels.triton.utility import clear  # noqa: E402

CAN_RUN = ON_GPU or os.environ.get("TRITON_INTERPRET") == "1"
runs_kernels = pytest.mark.skipif(not CAN_RUN, reason="needs a GPU; without one, a test below runs the interpreter")


@runs_kernels
@pytest.mark.parametrize(
    "batch, offsets, lens, kept",
    [
        (1, [2, 5, 5, 9], None, range(2, 9)),
        (1, [0, 12], None, range(12)),
        (1, [1, 4, 8, 10], [2, 0, 2], [1, 2, 8, 9]),
        (3, [0, 4, 8, 12], [4, 1, 0], range(5)),
        (1, [-5, 99], [3], []),
    ],
)
def test_only_the_gaps_are_cleared(batch, offsets, lens, kept, monkeypatch):
    monkeypatch.setattr(clear, "_MOST_PER_GAP", 2)
    first, second = (torch.ones(batch, 12 // batch, 3, dim, dtype=torch.float16, device=DEVICE) for dim in (8, 400))
    lse = torch.ones(3, batch, 12 // batch, device=DEVICE).transpose(0, 1)
    given = [None if x is None else torch.tensor(x, dtype=torch.int32, device=DEVICE) for x in (offsets, lens)]
    clear.clear(first, second, lse, *given)
    is_kept = torch.tensor([token in kept for token in range(12)], device=DEVICE).view(batch, -1, 1, 1)
    assert torch.equal(first, is_kept.half().expand_as(first)) and torch.equal(second, is_kept.half().expand_as(second))
    assert torch.equal(lse, torch.where(is_kept, 1.0, -math.inf).view(batch, 1, -1).expand_as(lse))


@runs_kernels
@pytest.mark.parametrize("sequences", [1, 7, 1300])
@pytest.mark.parametrize("keys", ["packed", "padded"])
def test_offsets_are_restated_as_torch_would(sequences, keys, monkeypatch):
    q_offsets, kv_offsets = torch.randint(3, (2, sequences + 1), device=DEVICE).cumsum(1, dtype=torch.int32)
    query, rows = torch.empty(0, device=DEVICE), Side("padded", sequences, 2, 2)
    problem = Problem(DEVICE, *[query.dtype] * 3, sequences, rows._replace(form="packed"), rows, 1, 1, 8, 8, 1.0)
    given = {"kv_offsets": kv_offsets} if keys == "packed" else {"kv_lens": kv_offsets.diff()}
    inputs = Inputs(query, query, query, q_offsets=q_offsets, **given)

    def restate():
        *moved, seeing = restated.with_keys_everywhere(q_offsets, kv_offsets)
        return [*moved, *seeing, *restated.ragged(problem, inputs, sequences + 3, (1, 2**30), (48,))]

    by_kernels = restate()
    assert not (restated.try_ragged.has_failed or restated.try_drop_keyless.has_failed)
    assert by_kernels[1].diff().min() > 0
    for kernel in (restated.try_ragged, restated.try_drop_keyless):
        monkeypatch.setattr(kernel, "has_failed", True)
    torch.testing.assert_close(by_kernels, restate(), rtol=0, atol=0)


@pytest.mark.skipif(CAN_RUN, reason="stands in for a GPU")
def test_under_the_interpreter():
    command = [sys.executable, "-m", "pytest", "-p", "tests.harness.triton_interpreter", "-q", __file__]
    result = subprocess.run(command, cwd=pathlib.Path(__file__).parents[3], capture_output=True, text=True)
    assert result.returncode == 0 and "11 passed" in result.stdout, result.stdout[-6000:]


@pytest.mark.skipif(CAN_RUN, reason="stands in for a GPU")
@pytest.mark.parametrize("gpu", [("cuda", 90, 32), ("hip", "gfx942", 64)], ids=str)
@pytest.mark.parametrize("absent", [(), ("lens", "second", "lse")], ids=["all", "fewest"])
def test_it_compiles(gpu, absent):
    types = {"offsets": "*i32", "lens": "*i32", "first": "*bf16", "second": "*bf16", "lse": "*fp32"}
    # Triton makes a constant of an argument of 1.
    constants = {"BLOCK": 1024, "IS_EARLY": gpu[0] == "cuda", "heads": 1} | dict.fromkeys(absent)
    names = clear.clear_kernel.arg_names
    signature = {name: "constexpr" if name in constants else types.get(name, "i32") for name in names}
    source = triton.compiler.ASTSource(clear.clear_kernel, signature, constants)
    assert "store" in triton.compile(source, target=triton.backends.compiler.GPUTarget(*gpu)).asm["ttir"]
