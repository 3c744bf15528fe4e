"""run the conformance suite on a backend, such as one that your own package registers"""

import argparse
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import unattn
from unattn.cli.options import UsageError

_PACKAGE = Path(unattn.__file__).parent
_ROOT = _PACKAGE / "suite" if (_PACKAGE / "suite").is_dir() else _PACKAGE.parent  # in a wheel, or in a clone
_FILES = ("test_conformance.py", "test_sweep.py")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("backend", help="a name from `unattn info`, or auto")
    parser.add_argument("options", nargs=argparse.REMAINDER, help="pytest's options, such as -k causal or --sweep 1000")


def run(arguments: argparse.Namespace) -> bool:
    if not importlib.util.find_spec("pytest"):
        raise UsageError("the conformance suite needs pytest; install it with `pip install pytest`")
    files = [str(_ROOT / "tests" / "conformance" / name) for name in _FILES]
    # The settings of the project in the current folder are not meant for this suite.
    isolation = ["-c", os.devnull, f"--rootdir={_ROOT}", f"--confcutdir={_ROOT}", "-p", "no:cacheprovider"]
    options = [f"--backend={arguments.backend}", "--quiet", "--tb=short", *arguments.options]
    return subprocess.run([sys.executable, "-m", "pytest", *files, *isolation, *options]).returncode == 0
