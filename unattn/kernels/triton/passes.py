"""The host's half of each pass: buffers, grids and launches."""

import torch
from torch import Tensor

from unattn.device import Device
from unattn.kernels.triton.arguments import (
    NO_FLOATS,
    NO_ROWS,
    Call,
    Rows,
    Schedule,
    call_of,
    input_rows,
    mask_is_aligned,
    rows_of,
)
from unattn.kernels.triton.boxes import lay_out
from unattn.kernels.triton.forward import MAX_SPLITS, MERGED_COLUMNS
from unattn.kernels.triton.loader import Kernel, load, load_merge
from unattn.kernels.triton.tiles import LARGEST_TILE, is_decode
from unattn.kernels.triton.variant import VECTOR_BYTES, Variant, variant_of
from unattn.problem import UNBOUNDED, Gradients, Inputs, Outputs, Problem, Side
from unattn.rounding import ceil_div

# A tile's loop is split until each multiprocessor has this many programs, or a split would be too short to pay.
PROGRAMS_PER_MULTIPROCESSOR = {"forward": 1, "decode": 2, "grad_keys": 2}
SHORTEST_SPLIT = 256
L2_SHARE_BYTES = 16 << 20  # for the lanes that advance together
_INTERPRETED_MULTIPROCESSORS = 32


def kernels_for(problem: Problem, device: Device, backward: bool) -> list[Kernel]:
    """Compiles what that pass launches, expecting a contiguous mask."""
    mask, index = problem.mask, problem.device.index
    variant = variant_of(problem, device, mask is not None and mask.shape[3] * mask.dtype.itemsize % VECTOR_BYTES == 0)
    if backward:
        names = ["grad_query", "grad_keys", *(["grad_mask"] if problem.mask_grad else [])]
        return [load(name, variant, device, index) for name in names]
    if problem.neighborhood:
        return [load("forward", variant, device, index)]
    merge = load_merge(problem.out_dtype, problem.dim_v, device, index)
    return [load(_forward_kernel(problem), variant, device, index), merge]


def forward(problem: Problem, inputs: Inputs, device: Device) -> Outputs:
    if problem.neighborhood:
        return _neighborhood_forward(problem, inputs, device)
    variant = variant_of(problem, device, mask_is_aligned(inputs.mask))
    name, q, heads, dim_v = _forward_kernel(problem), problem.q, problem.heads, problem.dim_v
    kernel = load(name, variant, device, problem.device.index)
    schedule = _schedule(problem, q, heads // problem.heads_kv, kernel.tiles.queries, problem.kv.longest)
    schedule = _split(schedule, problem, problem.kv.longest, _wanted_programs(name, device))
    splits = schedule.splits

    out = inputs.query.new_empty((q.batch, q.tokens, heads, dim_v), dtype=problem.out_dtype)
    lse = _floats(out, q.batch, heads, q.tokens)
    max_logits = _floats(out, splits * q.batch, heads, q.tokens) if problem.max_logit else NO_FLOATS
    parts: tuple[Rows, Tensor, Tensor] = NO_ROWS, NO_FLOATS, NO_FLOATS
    if splits > 1:
        peaks, totals = (_floats(out, splits * q.batch, heads, q.tokens) for _ in range(2))
        parts = rows_of(_floats(out, splits * q.batch, q.tokens, heads, dim_v)), peaks, totals

    call, results = call_of(problem, inputs, variant), (rows_of(out), lse)
    programs = schedule.lanes * schedule.tiles
    kernel.launch(programs, splits, call, schedule, *_operands(inputs, variant), *results, max_logits, *parts)
    if splits > 1:
        merge = load_merge(problem.out_dtype, dim_v, device, problem.device.index)
        merge.launch(
            lse.numel(), ceil_div(dim_v, MERGED_COLUMNS.value), *results, *parts, q.batch, q.tokens, heads, splits
        )
    return Outputs(out, lse, max_logits.amax((0, 2)) if problem.max_logit else None)


def backward(
    problem: Problem, inputs: Inputs, outputs: Outputs, grad_out: Tensor, grad_lse: Tensor | None, device: Device
) -> Gradients:
    if problem.neighborhood:
        return _neighborhood_backward(problem, inputs, outputs, grad_out, grad_lse, device)
    variant = variant_of(problem, device, mask_is_aligned(inputs.mask))
    call, lse, dtype = call_of(problem, inputs, variant), outputs.lse, problem.out_dtype
    statistics = lse.new_empty(lse.numel() + LARGEST_TILE, dtype=torch.int64)  # whole tiles of them are read
    operands = (*_operands(inputs, variant), input_rows(grad_out, dtype), statistics)

    kernel = load("grad_query", variant, device, problem.device.index)
    schedule = _schedule(problem, problem.q, call.group, kernel.tiles.queries, problem.kv.longest)
    grad_query = inputs.query.new_empty(inputs.query.shape)
    grad_sinks = torch.empty_like(lse) if problem.sinks else NO_FLOATS
    saved = input_rows(outputs.out, dtype), lse, NO_FLOATS if grad_lse is None else grad_lse.contiguous()
    kernel.launch(
        schedule.lanes * schedule.tiles, 1, call, schedule, *operands, *saved, rows_of(grad_query), grad_sinks
    )

    return Gradients(
        grad_query,
        *_key_gradients(problem, inputs, call, operands, variant, device),
        _mask_gradient(problem, call, operands, variant, device) if problem.mask_grad else None,
        grad_sinks.sum((0, 2)) if problem.sinks else None,
    )


def _key_gradients(
    problem: Problem, inputs: Inputs, call: Call, operands: tuple, variant: Variant, device: Device
) -> tuple[Tensor, Tensor]:
    kernel = load("grad_keys", variant, device, problem.device.index)
    schedule = _schedule(problem, problem.kv, 1, kernel.tiles.keys, problem.q.longest * call.group)
    schedule = _split(schedule, problem, problem.q.longest, _wanted_programs("grad_keys", device))
    programs, splits = schedule.lanes * schedule.tiles, schedule.splits
    grads = inputs.key.new_empty(inputs.key.shape), inputs.value.new_empty(inputs.value.shape)
    parts = [_floats(grad, splits, *grad.shape) for grad in grads if splits > 1]
    part_rows = [rows_of(part.flatten(0, 1)) for part in parts] or [NO_ROWS, NO_ROWS]
    kernel.launch(programs, splits, call, schedule, *operands, *map(rows_of, grads), *part_rows)
    for grad, part in zip(grads, parts, strict=False):
        grad.copy_(part.sum(0))
    return grads


def _mask_gradient(problem: Problem, call: Call, operands: tuple, variant: Variant, device: Device) -> Tensor:
    kernel = load("grad_mask", variant, device, problem.device.index)
    mask = call.mask.data
    sequences, heads, rows, columns = mask.shape
    tiles = ceil_div(rows, kernel.tiles.queries) * ceil_div(columns, kernel.tiles.keys)
    if rows > 1 and columns > 1:
        grad = mask.new_empty(mask.shape)
        kernel.launch(sequences * heads * tiles, 1, call, *operands, grad, NO_FLOATS, *mask.shape)
        return grad
    # So small a mask has too few tiles to fill a GPU, and there is room to keep its heads apart.
    sums = _floats(mask, sequences, problem.heads, rows, columns)
    kernel.launch(sequences * problem.heads * tiles, 1, call, *operands, mask.new_empty(0), sums, *sums.shape)
    return sums.sum_to_size(mask.shape).to(mask.dtype)


def _neighborhood_forward(problem: Problem, inputs: Inputs, device: Device) -> Outputs:
    variant, q = variant_of(problem, device, False), problem.q
    out = inputs.query.new_empty((q.batch, q.tokens, problem.heads, problem.dim_v))
    lse = _floats(out, q.batch, problem.heads, q.tokens)
    _launch_on_grid("forward", problem, variant, device, *_operands(inputs, variant), rows_of(out), lse)
    return Outputs(out, lse)


def _neighborhood_backward(
    problem: Problem, inputs: Inputs, outputs: Outputs, grad_out: Tensor, grad_lse: Tensor | None, device: Device
) -> Gradients:
    variant, dtype = variant_of(problem, device, False), problem.out_dtype
    statistics = torch.empty_like(outputs.lse, dtype=torch.int64)
    operands = (*_operands(inputs, variant), input_rows(grad_out, dtype), statistics)
    saved = input_rows(outputs.out, dtype), outputs.lse, NO_FLOATS if grad_lse is None else grad_lse.contiguous()
    dq, dk, dv = (x.new_empty(x.shape) for x in (inputs.query, inputs.key, inputs.value))
    _launch_on_grid("grad_query", problem, variant, device, *operands, *saved, rows_of(dq))
    _launch_on_grid("grad_keys", problem, variant, device, *operands, rows_of(dk), rows_of(dv))
    return Gradients(dq, dk, dv)


def _launch_on_grid(name: str, problem: Problem, variant: Variant, device: Device, *arguments: object) -> None:
    kernel = load(name, variant, device, problem.device.index)
    layout = lay_out(problem, kernel.tiles, holds_keys=name == "grad_keys")
    kernel.launch(layout.programs, 1, layout.grid, *arguments)


def _forward_kernel(problem: Problem) -> str:
    return "decode" if is_decode(problem) else "forward"


def _schedule(problem: Problem, side: Side, rows_per_token: int, tile: int, rows_visited: int) -> Schedule:
    """For a kernel whose programs each hold a tile of `side`, and visit up to `rows_visited` of the other side."""
    rows, lanes = side.tokens * rows_per_token, side.batch * problem.heads_kv
    # See find_tile for the spare tiles of a packed side.
    tiles = rows // tile + problem.sequences + 2 if side.is_packed else ceil_div(rows, tile)
    lane_bytes = rows_visited * (problem.dim + problem.dim_v) * problem.key_dtype.itemsize
    together = max(1, min(lanes, L2_SHARE_BYTES // lane_bytes))
    return Schedule(lanes, tiles, together, 1, int(problem.shares_bias))


def _wanted_programs(kernel: str, device: Device) -> int:
    return PROGRAMS_PER_MULTIPROCESSOR[kernel] * (device.multiprocessors or _INTERPRETED_MULTIPROCESSORS)


def _split(schedule: Schedule, problem: Problem, length: int, wanted_programs: int) -> Schedule:
    if UNBOUNDED not in (problem.left, problem.right):
        length = min(length, problem.left + problem.right + 1)
    splits = min(wanted_programs // (schedule.lanes * schedule.tiles), length // SHORTEST_SPLIT, MAX_SPLITS.value)
    return schedule._replace(splits=splits) if splits > 1 else schedule


def _operands(inputs: Inputs, variant: Variant) -> tuple[Rows, Rows, Rows]:
    return (
        input_rows(inputs.query, variant.query_dtype),
        input_rows(inputs.key, variant.key_dtype),
        input_rows(inputs.value, variant.value_dtype),
    )


def _floats(like: Tensor, *shape: int) -> Tensor:
    return like.new_empty(shape, dtype=torch.float32)
