"""The host's half of the backward pass."""

import torch
from torch import Tensor

from unattn.device import Device
from unattn.kernels.captures import zero_capture_gradients
from unattn.kernels.triton.arguments import NULL, CallArguments, broadcast_strides, input_rows, key_lists, rows_of
from unattn.kernels.triton.loader import Compiled, load
from unattn.kernels.triton.passes import LISTED_BACKWARD, launch_over_queries, map_programs, new_statistics
from unattn.kernels.triton.variant import variant_of
from unattn.problem import Gradients, Inputs, Outputs, Problem
from unattn.rounding import ceil_div

BUFFER_BYTES = 256 << 20  # for P and dS together, unless one query needs more


def backward(
    problem: Problem, inputs: Inputs, outputs: Outputs, grad_out: Tensor, grad_lse: Tensor | None, device: Device
) -> Gradients:
    variant, group = variant_of(problem, device, False, True), problem.heads // problem.heads_kv
    products, gather, scatter = (load(name, variant, device, problem.device.index) for name in LISTED_BACKWARD[1:])
    call, lists = CallArguments(problem, inputs, variant)(inputs), key_lists(inputs.key_indices)
    query, key, value, do = map(input_rows, (inputs.query, inputs.key, inputs.value, grad_out))

    statistics, grad_sinks = new_statistics(outputs.lse), torch.empty_like(outputs.lse) if problem.sinks else None
    saved = input_rows(outputs.out), outputs.lse, NULL if grad_lse is None else grad_lse.contiguous()
    launch_over_queries(
        "statistics", problem, variant, device, call, do, statistics, *saved, NULL if grad_sinks is None else grad_sinks
    )

    dq = inputs.query.new_empty(inputs.query.shape)
    dk, dv = (x.new_zeros(x.shape, dtype=torch.float32) for x in (inputs.key, inputs.value))
    mask, grad_captures = inputs.mask, zero_capture_gradients(problem, inputs)
    grad_mask = mask.new_zeros(mask.shape, dtype=torch.float32) if problem.mask_grad and mask is not None else None
    other_sums = (
        *((NULL, (0,) * 4) if grad_mask is None else (grad_mask, broadcast_strides(grad_mask))),
        tuple(NULL if x is None else x for x in grad_captures or ()) if variant.capture_grad else (),
    )

    programs = map_programs(problem, problem.q, 1, 1, lists.size)
    slots = programs.lanes * programs.tiles
    at_once = max(1, min(slots, BUFFER_BYTES // (2 * group * lists.padded_size * dq.itemsize)))
    weights, grad_products = map(rows_of, dq.new_empty((2, at_once, 1, group, lists.padded_size)))
    keep_scale = 1 / (1 - problem.dropout_p) if problem.dropout_p < 1 else 0.0

    def launch(kernel: Compiled, first: int, parts: int, depth: int, *arguments: object) -> None:
        places = min(at_once, slots - first) * ceil_div(group, kernel.tiles.queries)
        kernel.launch(places * parts, depth, call, programs, lists, first, *arguments)

    for first in range(0, slots, at_once):
        operands = query, key, value, do, statistics, weights, grad_products
        launch(products, first, lists.padded_size // products.tiles.keys, 1, *operands, *other_sums)
        launch(gather, first, ceil_div(problem.dim, gather.tiles.columns), 1, key, grad_products, rows_of(dq))
        for buffer, rows, sums, factor in ((grad_products, query, dk, problem.scale), (weights, do, dv, keep_scale)):
            dim = sums.shape[3]
            launch(
                scatter, first, 1, ceil_div(dim, scatter.tiles.columns), buffer, rows, rows_of(sums), dim, float(factor)
            )

    return Gradients(
        dq, dk.to(dq.dtype), dv.to(dq.dtype), None if grad_mask is None or mask is None else grad_mask.to(mask.dtype),
        None if grad_sinks is None else grad_sinks.sum((0, 2)), grad_captures,
    )  # fmt: skip
