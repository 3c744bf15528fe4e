"""The host's half of the tangent and second-order passes."""

from typing import Any

import torch
from torch import Tensor

from unattn.device import Device, allocate_contiguous
from unattn.kernels.captures import zero_capture_gradients
from unattn.kernels.triton.arguments import (
    NO_ROWS,
    NULL,
    CallArguments,
    input_rows,
    mask_is_aligned,
    rows_of,
    with_layout,
)
from unattn.kernels.triton.passes import differentiate_keys, launch_over_queries, mask_gradient, new_statistics
from unattn.kernels.triton.variant import Variant, variant_of
from unattn.problem import Gradients, Inputs, Problem, Tangents


def tangent(problem: Problem, inputs: Inputs, tangents: Tangents, device: Device) -> tuple[Tensor, Tensor]:
    variant, call, given = _arguments(problem, inputs, tangents, device)
    t_out, t_lse = _new_tangents(problem)
    operands = *map(input_rows, (inputs.query, inputs.key, inputs.value)), NO_ROWS, NULL, (*given, NULL)
    launch_over_queries("forward", problem, variant, device, call, *operands, rows_of(t_out), t_lse, NULL, NULL)
    return t_out, t_lse


def second_order(
    problem: Problem, inputs: Inputs, tangents: Tangents, grad_out: Tensor, grad_lse: Tensor | None, device: Device
) -> tuple[Tensor, Tensor, Gradients]:
    variant, call, given = _arguments(problem, inputs, tangents, device)
    (t_out, t_lse), qkv = _new_tangents(problem), (inputs.query, inputs.key, inputs.value)
    operands = (
        *map(input_rows, (*qkv, grad_out.to(t_out.dtype))),
        new_statistics(t_lse),
        (*given, new_statistics(t_lse)),
    )
    sinks = torch.empty_like(t_lse) if problem.sinks else None
    by_query = NULL if grad_lse is None else grad_lse.to(t_lse.dtype).contiguous(), NULL if sinks is None else sinks
    launch_over_queries("forward", problem, variant, device, call, *operands, rows_of(t_out), t_lse, *by_query)

    (query, key, value), captures = (x.new_empty(x.shape) for x in qkv), zero_capture_gradients(problem, inputs)
    launch_over_queries("grad_query", problem, variant, device, call, *operands, rows_of(query))
    differentiate_keys(problem, call, operands, (key, value), _and_none_for_tangents(captures), variant, device)
    mask = None
    if problem.mask_grad and inputs.mask is not None:
        mask = mask_gradient(problem, inputs.mask, call, operands, variant, device)
    return t_out, t_lse, Gradients(query, key, value, mask, None if sinks is None else sinks.sum((0, 2)), captures)


def _arguments(
    problem: Problem, inputs: Inputs, tangents: Tangents, device: Device
) -> tuple[Variant, tuple[Any, ...], tuple[Any, ...]]:
    """The variant, the Call, and the Tangents but for their statistics."""
    mask = None if tangents.mask is None or inputs.mask is None else tangents.mask.to(inputs.mask.dtype)
    is_aligned = mask_is_aligned(inputs.mask) and (mask is None or mask_is_aligned(mask))
    variant = variant_of(problem, device, is_aligned, True, True)
    if inputs.captures:
        inputs = inputs._replace(captures=(*inputs.captures, *map(_like, inputs.captures, tangents.captures)))
    given = (
        *map(_rows_like, inputs[:3], tangents[:3]),
        (NULL, 0, 0, 0, 0, 0) if mask is None else with_layout("mask", mask),
        (NULL, 0, 0) if tangents.sinks is None else with_layout("sinks", tangents.sinks),
    )
    return variant, CallArguments(problem, inputs, variant)(inputs), given


def _like(primal: Tensor, tangent: Tensor | None) -> Tensor:
    return primal.new_zeros(()).expand(primal.shape) if tangent is None else tangent.to(primal.dtype)


def _rows_like(primal: Any, tangent: Any) -> tuple[Any, ...]:
    """An absent tangent is one row of zeros."""
    return input_rows(primal.new_zeros((1, 1, 1, primal.shape[3])) if tangent is None else tangent.to(primal.dtype))


def _and_none_for_tangents(captures: list[Tensor | None] | None) -> list[Tensor | None]:
    return [*captures, *[None] * len(captures)] if captures else []


def _new_tangents(problem: Problem) -> tuple[Tensor, Tensor]:
    q, heads = problem.q, problem.heads
    out = allocate_contiguous(problem.device, (q.batch, q.tokens, heads, problem.dim_v), problem.out_dtype)
    return out, allocate_contiguous(problem.device, (q.batch, heads, q.tokens), torch.float32)
