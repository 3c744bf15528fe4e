"""Remembers the plans of eager calls by their metadata, so that a repeated call skips the checks that it has passed."""

import os
from typing import Any

import torch
from torch import Tensor

from unattn.dispatch import registry
from unattn.dispatch.plan import Plan
from unattn.dispatch.steps import Kernel
from unattn.frontend.choice import read_torch_switches
from unattn.frontend.tensors import axes_of
from unattn.ops.call import Options
from unattn.problem import Bare, Inputs

_CAPACITY = 1024
plans: dict[tuple[Any, ...], tuple[Plan, Options, Bare | None]] = {}


def signature(query: Any, key: Any, value: Any, extras: tuple[Any, ...], scalars: tuple[Any, ...]) -> tuple[Any, ...]:
    """All that the checks and the plan depend on. `extras` are the fields of Inputs from mask to page_table.

    Raises AttributeError or RuntimeError if something is no ordinary tensor.
    """
    kind = query.device.type if torch._C._is_any_autocast_enabled() else None
    return (
        type(query), query.shape, query.dtype, query.device, query.layout, query.requires_grad,
        type(key), key.shape, key.dtype, key.device, key.layout, key.requires_grad,
        type(value), value.shape, value.dtype, value.device, value.layout, value.requires_grad,
        extras and _describe_extras(extras),
        scalars,
        kind and (torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)),
        torch.is_grad_enabled(),
        torch._C._get_deterministic_algorithms(),
        read_torch_switches(),
        registry.default_backend,
        registry.generation(),
    )  # fmt: skip


def _describe_extras(extras: tuple[Any, ...]) -> tuple[Any, ...]:
    _, _, _, q_offsets, q_lens, kv_offsets, kv_lens, _ = extras
    described = [x if x is None else (type(x), x.shape, x.stride(), x.dtype, x.device, x.requires_grad) for x in extras]
    return *described, q_offsets is kv_offsets, q_lens is kv_lens, os.environ.get("UNATTN_CHECK")


def remember(
    key: tuple[Any, ...], given: tuple[Tensor | None, ...], options: Options, layout: str, plan: Plan, inputs: Inputs
) -> None:
    """Keeps the plan, unless the call converted one of the `given` tensors or depended on the contents of one."""
    if plan.is_provisional:
        return
    cast = any(used.dtype != tensor.dtype for used, tensor in zip(inputs[:3], given[:3], strict=True))  # type: ignore[union-attr]
    extras = (*given[3:], *[None] * (len(inputs) - len(given)))
    if cast or any(used is not tensor for used, tensor in zip(inputs[3:], extras, strict=True)):
        return
    problem = plan.forward_chain.problem
    for side, bound in ((problem.q, options.max_seqlen_q), (problem.kv, options.max_seqlen_kv)):
        if side.form != "dense" and (bound is None or inputs.query.is_cpu or os.environ.get("UNATTN_CHECK") == "1"):
            return
    if len(plans) >= _CAPACITY:
        plans.clear()
    step, bare = plan.forward_chain, None
    if isinstance(step, Kernel) and layout != "thd" and not (options.backward or options.return_lse):
        bare = step.backend._bare(problem, axes_of(layout))
    plans[key] = plan, options, bare
