"""Checks and times every kernel that could run a call."""

import functools
import warnings
from collections.abc import Callable

import torch
from torch import Tensor

from unattn import _torch
from unattn.backends import Backend
from unattn.backends.math import Math
from unattn.device import Device
from unattn.dispatch.autotune.file import DISCARDED, Timings, kind_of
from unattn.dispatch.checks import accuracy
from unattn.dispatch.failures import prepare_route
from unattn.dispatch.progress import progress_bar
from unattn.dispatch.registry import all_backends, label_of
from unattn.dispatch.routes import route_for
from unattn.dispatch.selection import Request, declared_reasons
from unattn.problem import Inputs, Outputs, Problem
from unattn.timing import time_calls

_Results = dict[str, Tensor]


def time_backends(problem: Problem, device: Device, request: Request, inputs: Inputs) -> Timings:
    """The times of the kernels that agree with `math`, on random values with the call's own lengths and masks."""
    passes = {"forward": False, "backward": True} if problem.backward else {"forward": False}
    candidates = [
        (name, backend)
        for name, backward in passes.items()
        for backend in all_backends()
        if not declared_reasons(backend, problem, device, request, backward)
        and not (isinstance(backend, Math) and problem.device.type == "cuda")  # it never wins there, and takes long
    ]
    with _torch.apart_from_caller(), progress_bar() as progress:
        task = progress.add_task("tuning", total=len(candidates))
        trial, calls = _Trial(problem, device, inputs), {}
        for name, backend in candidates:
            progress.update(task, description=f"tuning {label_of(backend)}, {name}", refresh=True)
            if call := trial.qualify(backend, passes[name]):
                calls[name, label_of(backend)] = call
            progress.advance(task)
        times = sorted(time_calls(calls, problem.device).items(), key=lambda item: item[1])
    timings = {name: {label: round(time, 1) for (each, label), time in times if each == name} for name in passes}
    for name, backend in candidates:
        if timings[name] and backend._is_ours_for(device):  # without a time, the entry would seem older than it
            timings[name].setdefault(label_of(backend), DISCARDED)
    return timings


class _Trial:
    def __init__(self, problem: Problem, device: Device, inputs: Inputs) -> None:
        self._problem, self._device = problem, device
        self._generator = torch.Generator(problem.device).manual_seed(0)
        drawn = {name: self._draw(getattr(inputs, name)) for name in ("query", "key", "value")}
        # The call's descales suit its own values. With ours they could flatten every score.
        descales = {name: x for name, x in inputs._asdict().items() if name.endswith("descale") and x is not None}
        drawn |= {
            name: x.new_empty(x.shape).uniform_(0.5, 1.5, generator=self._generator) for name, x in descales.items()
        }
        self._inputs = inputs._replace(**drawn)
        exact = problem._replace(needs_lse=True)
        out, lse, *_ = route_for(Math(), exact, False).chain().forward(self._inputs)
        self._outputs = Outputs(out.contiguous(), lse.contiguous())
        self._grad_out = self._draw(self._outputs.out) if problem.backward else None
        self._expected = {"out": out, "lse": lse}
        if problem.backward:
            self._expected |= self._call(Math(), backward=True)()

    def qualify(self, backend: Backend, backward: bool) -> Callable[[], _Results] | None:
        """A function that runs that pass, if the kernel is there and is right."""
        if prepare_route(route_for(backend, self._problem, backward), self._device, backward):
            return None
        call = self._call(backend, backward)
        try:
            fault = accuracy.compare(backend, self._problem, call(), self._expected).fault
        except Exception as error:  # running out of memory too, which would befall the real call
            fault = f"raised {error!r}"
        if fault:
            warnings.warn(
                f"unattn's tuning discarded {label_of(backend)}, which {fault} for {kind_of(self._problem)}.",
                stacklevel=2,
            )
        return None if fault else call

    def _call(self, backend: Backend, backward: bool) -> Callable[[], _Results]:
        chain = route_for(backend, self._problem, backward).chain()

        def run_forward() -> _Results:
            out, lse, *_ = chain.forward(self._inputs)
            return {"out": out, "lse": lse} if self._problem.needs_lse else {"out": out}

        def run_backward() -> _Results:
            assert self._grad_out is not None
            grads = chain.backward(self._inputs, self._outputs, self._grad_out, self._grad_lse)
            return {
                name: grad for name, grad in zip(("dq", "dk", "dv", "dmask"), grads, strict=False) if grad is not None
            }

        return run_backward if backward else run_forward

    @functools.cached_property
    def _grad_lse(self) -> Tensor | None:
        return self._draw(self._outputs.lse) if self._problem.lse_grad else None

    def _draw(self, like: Tensor) -> Tensor:
        """The caller's own values might be too extreme to tell a wrong kernel from rounding."""
        wide = like.dtype if like.itemsize > 1 else torch.bfloat16
        return torch.empty_like(like, dtype=wide).normal_(generator=self._generator).to(like.dtype)
