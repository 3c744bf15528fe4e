"""The example trains under torchrun, the manual's example runs, and the benchmark reports."""

import os
import pathlib
import re
import subprocess
import sys

import pytest

from benchmarks import context_parallel as benchmark
from tests.distributed.pool import LOOPBACK, TIMEOUT

ROOT = pathlib.Path(__file__).parents[2]


@pytest.mark.parametrize("script", ["context_parallel.py", "context_parallel_transformers.py"])
def test_the_example_gets_the_loss_of_one_process(script):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    on_loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    done = subprocess.run(
        [*torchrun, *on_loopback, ROOT / "examples" / script],
        env=os.environ | {"PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": LOOPBACK, "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
        timeout=2 * TIMEOUT,
    )
    assert done.returncode == 0, done.stderr
    losses = [tuple(map(float, pair)) for pair in re.findall(r"loss (\S+) on 2 ranks, (\S+) on one", done.stdout)]
    assert losses[-1][0] < 0.8 * losses[0][0] and all(abs(sharded - alone) < 1e-4 for sharded, alone in losses)


def run_the_manuals_example():
    page = (ROOT / "docs" / "context-parallel.md").read_text()
    names = {}
    exec(re.search(r"(?ms)^```py\n(.*?)^```", page)[1].replace("dist.init_process_group", "str"), names)
    return names["whole"].shape


def test_the_manuals_example(pool):
    assert pool.run(4, run_the_manuals_example) == [(2, 1001, 8, 64)] * 4


def test_the_benchmark_shows_p2ps_memory_falling_with_the_ranks(capsys, monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)  # at this size, a kernel's workspace would dominate
    benchmark.main(["--tokens=512", "--ranks=4", "--a2a-size=2", "--heads=4", "--heads-kv=4", "--rounds=1"])
    report = capsys.readouterr().out
    assert len(re.findall(r"(?m)^(fwd|train) +\S+ .*%", report)) == 8
    for row in report.splitlines()[-2:]:
        _, four, _, sixteen = map(float, row.split()[1:])
        assert sixteen < four / 3.5
