"""The device under test, the backends to test on it, and which cases their declared limits admit."""

import contextlib
import functools
import inspect
from typing import NamedTuple

import pytest
import torch

import unattn
from tests.harness.call import Call
from unattn.backends import BUILT_IN
from unattn.device import describe_device
from unattn.dispatch import plan, registry, selection
from unattn.dispatch.autotune import file, tuning
from unattn.frontend import call_cache
from unattn.frontend.call import read_named_call
from unattn.ops.normalise import describe

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if ON_GPU else torch.device("cpu")
DTYPE = torch.bfloat16 if ON_GPU else torch.float32  # one that the device's fused kernels take
TILE = 128 if ON_GPU else 16


class Target(NamedTuple):
    """`auto`, or one kernel of a named backend."""

    name: str
    kernel: unattn.Backend | None = None

    def __str__(self):
        return f"{self.name}.{self.kernel.kernel}" if self.kernel and self.kernel.kernel else self.name

    def refusals(self, problem):
        """By the declared limits alone: nothing is compiled."""
        if self.kernel is None:
            return []
        device, request = describe_device(problem.device), selection.Request(self.name)
        passes = (False, True)[: 1 + problem.backward]
        return [
            reason
            for each in passes
            for reason in selection.declared_reasons(self.kernel, problem, device, request, each)
        ]

    def takes(self, case):
        return self.kernel is None or not self.refusals(_problem_of_case(case))

    def require(self, case):
        """Skips the test, with the reasons, unless it takes `case`."""
        if not self.takes(case):
            pytest.skip(f"{self} {self.refusals(_problem_of_case(case))[0]}")

    def alone(self):
        """A context in which its name means this kernel, and not another that shares the name."""
        others = [backend for backend in BUILT_IN if backend.name != self.name or backend is self.kernel]
        return contextlib.nullcontext() if others == BUILT_IN else built_in(others)


def targets(only=None):
    """Every kernel usable on DEVICE, and `auto`; or those whose name, or name.kernel, is among `only`."""
    device = describe_device(DEVICE)
    usable = [kernel for kernel in registry.all_backends() if not registry.why_unusable(kernel, device)]
    found = [*(Target(kernel.name, kernel) for kernel in usable), Target("auto")]
    return [target for target in found if not only or target.name in only or str(target) in only]


def problem_of(*args, **kwargs):
    """The Problem that `attention` would dispatch for these arguments."""
    bound = inspect.signature(unattn.attention).bind(*args, **kwargs)
    bound.apply_defaults()
    return describe(*read_named_call(bound.arguments)[:2])


@functools.cache
def _problem_of_case(case):
    call = Call(case, DEVICE, blank=True)
    return problem_of(*call.args, **call.kwargs)


def forget_plans():
    plan.forget_plans()
    call_cache.forget_calls()


@contextlib.contextmanager
def built_in(backends):
    """Replaces the built-in backends inside the block, and undoes any registration made there."""
    before, third_party = BUILT_IN[:], registry._third_party[:]
    BUILT_IN[:] = backends
    forget_plans()
    try:
        yield
    finally:
        BUILT_IN[:], registry._third_party[:] = before, third_party
        forget_plans()


def restart():
    """Forgets the choices and tuning files that a new process would not know."""
    tuning._chosen_file = None
    file.file_at.cache_clear()
    forget_plans()
