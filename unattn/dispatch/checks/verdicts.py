"""First-use verdicts on disk, so that a machine pays for each check once."""

import contextlib
import functools
import hashlib
import inspect
import json
from pathlib import Path

import torch

from unattn.backends import Backend
from unattn.backends.common.precision import rounds_float32_matmul
from unattn.device import Device
from unattn.dispatch.registry import version_of
from unattn.files import PACKAGE, SOURCES, read_cached, write_cached
from unattn.problem import Problem

Pass = bool | str  # whether it is the backward pass, or the name of a higher one


def recall(backend: Backend, device: Device, sample: Problem, which: Pass) -> str | None:
    """The fault that was found, "" if there was none, or None if this has not been checked."""
    stored = read_cached(_entry(backend, device, sample, which))
    return None if stored is None else stored.decode()


def record(backend: Backend, device: Device, sample: Problem, which: Pass, fault: str) -> None:
    if version_of(backend) is not None:  # or an upgrade would go unseen
        write_cached(_entry(backend, device, sample, which), fault.encode())


def _entry(backend: Backend, device: Device, sample: Problem, which: Pass) -> str:
    subject = (_identity(backend), device, sample[1:], which, rounds_float32_matmul(sample.device))
    return f"verdicts/{hashlib.sha256(repr(subject).encode()).hexdigest()}"


@functools.cache
def _identity(backend: Backend) -> str:
    """Whatever could change a verdict: the libraries, our own code, and a plug-in's code and settings."""
    own_file = b""
    with contextlib.suppress(OSError, TypeError):  # a class typed at a prompt has no file
        own_file = Path(inspect.getfile(type(backend))).read_bytes()
    settings = {name: value for name, value in vars(backend).items() if isinstance(value, (str, int, float))}
    names = [type(backend).__qualname__, backend.name, backend.kernel, version_of(backend), torch.__version__]
    return json.dumps([*names, settings, hashlib.sha256(own_file).hexdigest(), _own_code()])


@functools.cache
def _own_code() -> str:
    paths = sorted([*PACKAGE.rglob("*.py"), *SOURCES.rglob("*.cu*")])
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()
