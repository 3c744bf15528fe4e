"""`unattn run` beside plain Python. Each run of it imports torch, so one script checks several things."""

import os
import pathlib
import re
import subprocess
import sys

import pytest

import unattn
from unattn.cli import main

RUN = ("-m", "unattn", "run")
ARGUMENTS = ("--help", "-m", "two words", "--", "--device=x", "")
SHOW = """
import atexit, sys, neighbour
print(sys.argv, sys.path[0], __name__, __file__, __package__)
atexit.register(lambda: print(sys.modules["__main__"].neighbour.__name__))
"""
FAIL = """
def fail():
    raise MemoryError("overflow") from KeyError("cause")
fail()
"""
RANKS = """
import multiprocessing, os, torch
from flash_attn import flash_attn_func

def work():
    x = torch.ones(1, 4, 2, 8)
    flash_attn_func(x, x, x, softcap=2.0)

if __name__ == "__main__":
    work()
    work()
    if os.environ["RANK"] == "1":
        child = multiprocessing.get_context("spawn").Process(target=work, name="worker")
        child.start()
        child.join()
"""


def python(folder, *args):
    environment = os.environ | {"PYTHONPATH": str(pathlib.Path(unattn.__file__).parents[1]), "OMP_NUM_THREADS": "1"}
    return subprocess.run([sys.executable, *args], cwd=folder, env=environment, capture_output=True, text=True)


@pytest.mark.parametrize(
    "program, ending, status",
    [(["app/main.py"], FAIL, 1), (["-m", "app.main"], FAIL, 1), (["app"], "sys.exit(7)", 7)],
    ids=["script", "module", "folder"],
)
def test_arguments_status_and_traceback_are_pythons(program, ending, status, tmp_path):
    (tmp_path / "app").mkdir()
    for name in ("main.py", "__main__.py"):
        (tmp_path / "app" / name).write_text(SHOW + ending)
    (tmp_path / ("." if program[0] == "-m" else "app") / "neighbour.py").touch()
    plain, ours = python(tmp_path, *program, *ARGUMENTS), python(tmp_path, *RUN, *program, *ARGUMENTS)
    assert ours.returncode == plain.returncode == status
    assert ours.stdout == plain.stdout and ours.stdout.endswith("neighbour\n")
    assert ours.stderr == plain.stderr + "unattn: 0 attention calls\n"


def test_each_rank_of_torchrun_and_each_spawned_process_reports(tmp_path):
    (tmp_path / "train.py").write_text(RANKS)
    done = python(tmp_path, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2", *RUN, "train.py")
    assert done.returncode == 0, done.stderr
    reports = re.findall(r"unattn: (.*)\n +\d +math +flash_attn: float32 on cpu.*\n +sdpa .*softcap", done.stderr)
    calls = ["1 attention call on rank 1 in worker", "2 attention calls on rank 0", "2 attention calls on rank 1"]
    assert sorted(reports) == calls


@pytest.mark.parametrize(
    "argv, message", [([], "name a script"), (["-m"], "name a script"), (["no.py"], "cannot open")]
)
def test_a_bad_command_line_gets_the_usage(argv, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["run", *argv])
    assert message in capsys.readouterr().err
