"""Runs tests of the Triton kernels on a CPU, under Triton's interpreter."""

import pathlib
import subprocess
import sys

import pytest

from tests.harness.targets import ON_GPU

pytest.importorskip("triton", minversion="3.6", reason="needs Triton")
pytestmark = pytest.mark.skipif(ON_GPU, reason="stands in for a GPU")


@pytest.mark.unsampled
@pytest.mark.parametrize(
    "selection",
    [
        ["tests/kernels/triton/test_kernels.py", "tests/kernels/triton/test_indexed.py"],
        ["tests/kernels/triton/test_printed.py", "tests/kernels/triton/test_skipping.py"],
        ["tests/conformance/test_conformance.py", "--one-in=16"],
        ["tests/serving/test_invariance.py", "tests/serving/test_pages.py", "-k", "triton and (sinks or wild)"],
        ["tests/derivatives/test_fused.py", "-k", "not test_case"],
        ["tests/kernels/triton/test_short.py"],
        ["tests/conformance/test_neighborhood.py"],
    ],
    ids=["paths", "functions", "conformance", "serving", "derivatives", "short", "neighborhood"],
)
def test_under_the_interpreter(selection):
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-p",
        "tests.harness.triton_interpreter",
        "--backend=triton",
        "-q",
        *selection,
    ]
    result = subprocess.run(command, cwd=pathlib.Path(__file__).parents[3], capture_output=True, text=True)
    assert result.returncode == 0 and " passed" in result.stdout, result.stdout[-6000:] + result.stderr[-2000:]
