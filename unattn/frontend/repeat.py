"""The two ways to run a call again: through its plan, or straight on its kernel."""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from unattn import _torch
from unattn.device import allocate, contiguous_memory
from unattn.dispatch.plan import Plan
from unattn.frontend.call import Call, assemble, with_seed
from unattn.frontend.tensors import read_inputs
from unattn.frontend.training import BoundTraining
from unattn.kernels.launch import RESULT_ALIGNMENT, Launch
from unattn.layouts import AXES_FROM_BSHD, from_bshd
from unattn.ops.autograd import SavedForm, differentiable, run_passes
from unattn.ops.library import OpPasses
from unattn.ops.normalise import place
from unattn.problem import Inputs

Tensors = tuple[Any, ...]  # the caller's own, in the order of Inputs
# Gives what `attention` returns, or None if it cannot take these addresses. It may ignore the `out` that it is offered.
Repeat = Callable[[Tensors, Tensor | None], Any]
_Memory = tuple[tuple[int, ...], tuple[int, ...], torch.dtype]  # a result's shape, strides and dtype

_KV_LENGTHS = (8, 9)


def through_plan(tensors: Tensors, call: Call, plan: Plan, inputs: Inputs) -> Repeat:
    """`call` is what was read from `tensors`, and `inputs` what the plan was given."""
    (viewed, options, layout), problem, form = call, plan.forward_chain.problem, SavedForm()
    needs_reading = any(map(operator.is_not, tensors, viewed))
    needs_placing = any(map(operator.is_not, viewed, inputs._replace(seed=None)))
    launch = None if options.return_max_logit else plan.bind(inputs)
    passes = plan if launch is None else _BoundPasses(plan, launch)
    as_ops = functools.partial(OpPasses.like, plan, options)
    has_more_gradients = any(x is not None and x.requires_grad for x in differentiable(inputs)[3:])
    is_plain = options.backward and not (has_more_gradients or options.return_lse or inputs.captures)
    training = BoundTraining(plan, passes, as_ops) if is_plain and launch else None

    def repeat(tensors: Tensors, out: Tensor | None) -> Any:
        inputs = read_inputs(tensors, layout) if needs_reading else Inputs._make(tensors)
        inputs = with_seed(place(inputs, problem) if needs_placing else inputs, options)
        if training and not _torch.is_forward_ad_active():
            return from_bshd(training.attend(inputs), layout)
        return assemble(run_passes(passes, inputs, options.backward, form, as_ops), options, layout)

    return repeat


class _BoundPasses:
    """A plan, for inputs with known strides."""

    def __init__(self, plan: Plan, launch: Launch) -> None:
        problem, (_, batch, tokens, _) = plan.forward_chain.problem, plan.forward_chain.problem.q
        self._plan, self._launch, self.backward = plan, launch, plan.backward
        self._out = problem.device, *contiguous_memory((batch, tokens, problem.heads, problem.dim_v)), problem.out_dtype
        self._lse = problem.needs_lse and (
            problem.device,
            *contiguous_memory((batch, problem.heads, tokens)),
            torch.float32,
        )

    def forward(self, inputs: Inputs) -> tuple[Any, ...]:
        out, lse = allocate(*self._out), allocate(*self._lse) if self._lse else None
        return (out, lse, None, None) if self._launch.run(inputs, out, lse) else self._plan.forward(inputs)


class DirectLaunch(NamedTuple):
    """A kernel needs only the addresses of the caller's tensors, so their views need never be made."""

    launch: Launch
    pick: Callable[[Tensors], Tensors]  # the inputs, from the caller's tensors followed by the constants
    constants: Tensors
    device: torch.device
    tokens: int
    layout: str
    out: _Memory
    lse: _Memory | None

    def run(self, tensors: Tensors, out: Tensor | None) -> Any:
        launch, pick, constants, device, _, _, out_memory, lse_memory = self
        if _torch.is_forward_ad_active():  # the kernel would drop the tangents
            return None
        if out is not None and _can_be_written(out, out_memory):
            torch.autograd.graph.increment_version(out)
        else:
            out = allocate(device, *out_memory)
        lse = lse_memory and allocate(device, *lse_memory)
        if not launch.run(pick(tensors + constants), out, lse):
            return None
        return out if lse is None else (out, lse)

    def resized(self, query: Tensor, key: Tensor, value: Tensor) -> "DirectLaunch | None":
        """As `Launch.resized`."""
        launch, pick, constants, device, tokens, layout, out, lse = self
        resized, (batch, queries, heads, _) = launch.resized(query, key, value), query.shape
        if resized is None:
            return None
        if queries != tokens:
            dim, axes = out[0][-1], AXES_FROM_BSHD[layout]
            out = axes((batch, queries, heads, dim)), axes((queries * heads * dim, heads * dim, dim, 1)), out[2]
            lse = lse and (axes((batch, queries, heads, 1)), axes((heads * queries, 1, queries, 1)), lse[2])
        return DirectLaunch(resized, pick, constants, device, queries, layout, out, lse)


def bind_directly(tensors: Tensors, call: Call, plan: Plan, inputs: Inputs, results: Any) -> DirectLaunch | None:
    _, options, layout = call
    if options.backward or options.dropout_p or options.return_max_logit:
        return None
    launch = plan.bind(inputs)
    sources = None if launch is None else _find_sources(tensors, inputs)
    if launch is None or sources is None:
        return None
    (indices, constants), query = sources, inputs.query
    out, lse = (_memory_of(results[0]), _memory_of(results[1])) if options.return_lse else (_memory_of(results), None)
    pick = operator.itemgetter(*indices)
    return DirectLaunch(launch, pick, constants, query.device, query.shape[1], layout, out, lse)


def _can_be_written(out: Tensor, memory: _Memory) -> bool:
    return type(out) is Tensor and out.stride() == memory[1] and not (out.data_ptr() % RESULT_ALIGNMENT or out.is_neg())


def _memory_of(result: Tensor) -> _Memory:
    return tuple(result.shape), result.stride(), result.dtype


def _find_sources(tensors: Tensors, inputs: Inputs) -> tuple[list[int], Tensors] | None:
    """Where each input is among the caller's tensors and then some constants; or None if a tensor was converted."""
    indices: list[int] = []
    constants: list[Tensor | None] = []
    for index, used in enumerate(inputs):
        # Q's lengths alone serve both sides.
        own = index - 2 if index in _KV_LENGTHS and used is not None and used is inputs[index - 2] else index
        given = tensors[own]
        if used is given:
            indices.append(own)
        elif isinstance(given, tuple) and index == len(inputs) - 1:
            return None
        elif isinstance(given, Tensor):
            if used is None or not used.numel() or used.data_ptr() != given.data_ptr():
                return None
            indices.append(own)
        else:
            if used is not None and used.is_cuda and _torch.is_stream_capturing():  # it would belong to the graph
                return None
            indices.append(len(tensors) + len(constants))
            constants.append(used)
    return indices, tuple(constants)
