"""The host's half of each pass: buffers, grids and launches."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from unattn.device import Device, allocate_contiguous
from unattn.kernels.captures import zero_capture_gradients
from unattn.kernels.launch import Launch
from unattn.kernels.triton.arguments import (
    NO_ROWS,
    NULL,
    CallArguments,
    ProgramMap,
    can_launch,
    contiguous_strides,
    input_rows,
    is_aligned,
    key_lists,
    mask_is_aligned,
    readable,
    row_strides,
    rows_of,
)
from unattn.kernels.triton.boxes import lay_out
from unattn.kernels.triton.forward import MAX_SPLITS, MERGED_COLUMNS
from unattn.kernels.triton.loader import Compiled, load, load_compaction, load_finder, load_merge
from unattn.kernels.triton.short import passes as short
from unattn.kernels.triton.skipping import Finder
from unattn.kernels.triton.tiling import LARGEST_TILE, is_decode, multiprocessors
from unattn.kernels.triton.variant import VECTOR_BYTES, Variant, variant_of
from unattn.problem import UNBOUNDED, Gradients, Inputs, Outputs, Problem, Side
from unattn.rounding import ceil_div

# A tile's loop is split until each multiprocessor has this many programs, or a split would be too short to pay.
PROGRAMS_PER_MULTIPROCESSOR = {"forward": 1, "decode": 2, "grad_keys": 2}
SHORTEST_SPLIT = 256
L2_SHARE_BYTES = 16 << 20  # for the lanes that advance together
LISTED_BACKWARD = ("statistics", "grad_products", "grad_query", "grad_keys")
_KEY_INDICES = Inputs._fields.index("key_indices")


def kernels_for(problem: Problem, device: Device, backward: bool, higher: bool = False) -> list[Compiled]:
    """Compiles what that pass launches, expecting a contiguous mask. The `higher` forward pass is the tangent pass."""
    mask, index = problem.mask, problem.device.index
    has_whole_vectors = mask is not None and mask.shape[3] * mask.dtype.itemsize % VECTOR_BYTES == 0
    variant = variant_of(problem, device, has_whole_vectors, backward or higher, higher)
    if backward and problem.key_indices:
        return [load(name, variant, device, index) for name in LISTED_BACKWARD]
    if variant.short_tile:
        return [load("backward" if backward else "forward", variant, device, index)]
    names = ["grad_query", "grad_keys"] if backward else ["forward" if higher else _forward_kernel(problem)]
    looping = {name: load(name, variant, device, index) for name in names}
    kernels = list(looping.values())
    if backward and problem.mask_grad:
        kernels.append(load("grad_mask", variant, device, index))
    if not (backward or higher or problem.neighborhood or problem.batch_invariant):
        kernels.append(load_merge(problem.out_dtype, problem.dim_v, device, index))
    if variant.skips_tiles:
        kernels += [load_finder(variant, x.tiles, name == "grad_keys", device, index) for name, x in looping.items()]
        kernels.append(load_compaction(device, index))
    return kernels


def forward(problem: Problem, inputs: Inputs, device: Device) -> Outputs:
    q, heads = problem.q, problem.heads
    out = allocate_contiguous(problem.device, (q.batch, q.tokens, heads, problem.dim_v), problem.out_dtype)
    lse = _floats(problem, q.batch, heads, q.tokens)
    inputs = inputs._replace(query=readable(inputs.query), key=readable(inputs.key), value=readable(inputs.value))
    if problem.neighborhood:
        operands = map(rows_of, (inputs.query, inputs.key, inputs.value, out))
        _launch_on_grid("forward", problem, variant_of(problem, device, False, False), device, *operands, lse)
        return Outputs(out, lse)
    launch = _launch_of(problem, inputs, device)
    if not isinstance(launch, ForwardLaunch):
        launch.run(inputs, out, lse)
        return Outputs(out, lse)
    max_logits = _floats(problem, launch.splits * q.batch, heads, q.tokens) if problem.max_logit else None
    launch.run(inputs, out, lse, max_logits)
    return Outputs(out, lse, None if max_logits is None else max_logits.amax((0, 2)))


def bind(problem: Problem, inputs: Inputs, device: Device) -> Launch | None:
    needs_no_copy = not problem.neighborhood and all(map(is_aligned, inputs[:3]))  # type: ignore[arg-type]
    return _launch_of(problem, inputs, device) if needs_no_copy else None


def _launch_of(problem: Problem, inputs: Inputs, device: Device) -> Launch:
    variant = variant_of(problem, device, mask_is_aligned(inputs.mask), False)
    return (short.ShortLaunch if variant.short_tile else ForwardLaunch)(problem, inputs, variant, device)


class ForwardLaunch(Launch):
    def __init__(self, problem: Problem, inputs: Inputs, variant: Variant, device: Device) -> None:
        name, q, heads, index = _forward_kernel(problem), problem.q, problem.heads, problem.device.index
        self._problem, self._call = problem, CallArguments(problem, inputs, variant)
        self._gpu, self._kernel = index, load(name, variant, device, index)
        group, rows, keys = heads // problem.heads_kv, self._kernel.tiles.queries, problem.kv.longest
        if problem.key_indices:  # a tile has the heads of one token
            group, rows = ceil_div(group, rows), 1
        programs = map_programs(problem, q, group, rows, keys)
        wanted_programs = 0 if problem.batch_invariant else _wanted_programs(name, device)
        self._programs = _split(
            programs, problem, problem.key_indices.size if problem.key_indices else keys, wanted_programs
        )
        self.splits, self._has_aligned_mask = self._programs.splits, variant.mask == "aligned"
        self._finder = (
            Finder(problem, variant, device, self._kernel.tiles, programs, False) if variant.skips_tiles else None
        )
        self._merge = load_merge(problem.out_dtype, problem.dim_v, device, index) if self.splits > 1 else None
        self._strides = [row_strides(x) for x in (inputs.query, inputs.key, inputs.value)]
        self._rows = q.batch * heads * q.tokens
        self._out_strides, self._part_strides = (
            contiguous_strides(q.tokens, heads, problem.dim_v, size) for size in (problem.out_dtype.itemsize, 4)
        )

    def run(self, tensors: Sequence[Any], out: Tensor, lse: Tensor | None, max_logits: Tensor | None = None) -> bool:
        if not can_launch(self._gpu, tensors, self._has_aligned_mask):
            return False
        (query, key, value), (q_strides, k_strides, v_strides) = tensors[:3], self._strides
        problem, programs, splits = self._problem, self._programs, self.splits
        results = (out, *self._out_strides), NULL if lse is None else lse
        parts: tuple[Any, ...] = NO_ROWS, NULL
        if self._merge:
            sums, states = (
                _floats(problem, splits * self._rows * problem.dim_v),
                _floats(problem, 2 * splits * self._rows),
            )
            parts = (sums, *self._part_strides), states
        call = self._call(tensors)
        lists = key_lists(tensors[_KEY_INDICES]) if problem.key_indices else self._finder(call) if self._finder else ()
        self._kernel.launch(
            programs.lanes * programs.tiles, splits, call, programs, lists,
            (query, *q_strides), (key, *k_strides), (value, *v_strides), *results,
            NULL if max_logits is None else max_logits, *parts,
        )  # fmt: skip
        if self._merge:
            sizes = problem.q.batch, problem.q.tokens, problem.heads, splits
            self._merge.launch(self._rows, ceil_div(problem.dim_v, MERGED_COLUMNS.value), *results, *parts, *sizes)
        return True


def backward(
    problem: Problem, inputs: Inputs, outputs: Outputs, grad_out: Tensor, grad_lse: Tensor | None, device: Device
) -> Gradients:
    variant, lse = variant_of(problem, device, mask_is_aligned(inputs.mask), True), outputs.lse
    if variant.short_tile:
        return short.backward(problem, inputs, outputs, grad_out, grad_lse, variant, device)
    operands = (*map(input_rows, (inputs.query, inputs.key, inputs.value, grad_out)), new_statistics(lse))
    saved = input_rows(outputs.out), lse, NULL if grad_lse is None else grad_lse.contiguous()
    dq, dk, dv = (x.new_empty(x.shape) for x in (inputs.query, inputs.key, inputs.value))
    if problem.neighborhood:
        _launch_on_grid("grad_query", problem, variant, device, *operands, *saved, rows_of(dq))
        _launch_on_grid("grad_keys", problem, variant, device, *operands, rows_of(dk), rows_of(dv))
        return Gradients(dq, dk, dv)

    call, grad_sinks = CallArguments(problem, inputs, variant)(inputs), torch.empty_like(lse) if problem.sinks else None
    results = rows_of(dq), NULL if grad_sinks is None else grad_sinks
    launch_over_queries("grad_query", problem, variant, device, call, *operands, *saved, *results)
    grad_captures = zero_capture_gradients(problem, inputs)
    differentiate_keys(problem, call, operands, (dk, dv), grad_captures or (), variant, device)
    grad_mask = None
    if problem.mask_grad and inputs.mask is not None:
        grad_mask = mask_gradient(problem, inputs.mask, call, (*operands, ()), variant, device)
    return Gradients(dq, dk, dv, grad_mask, None if grad_sinks is None else grad_sinks.sum((0, 2)), grad_captures)


def new_statistics(lse: Tensor) -> Tensor:
    return lse.new_empty(lse.numel() + LARGEST_TILE, dtype=torch.int64)  # whole tiles of them are read


def launch_over_queries(
    name: str, problem: Problem, variant: Variant, device: Device, call: tuple, *arguments: object
) -> None:
    """A program for each tile of queries."""
    kernel, group = load(name, variant, device, problem.device.index), problem.heads // problem.heads_kv
    programs = map_programs(problem, problem.q, group, kernel.tiles.queries, problem.kv.longest * (1 + variant.higher))
    lists = Finder(problem, variant, device, kernel.tiles, programs, False)(call) if variant.skips_tiles else ()
    kernel.launch(programs.lanes * programs.tiles, 1, call, programs, lists, *arguments)


def differentiate_keys(
    problem: Problem,
    call: tuple,
    operands: tuple,
    grads: tuple[Tensor, Tensor],
    grad_captures: Sequence[Tensor | None],
    variant: Variant,
    device: Device,
) -> None:
    kernel, group = load("grad_keys", variant, device, problem.device.index), problem.heads // problem.heads_kv
    programs = map_programs(problem, problem.kv, 1, kernel.tiles.keys, problem.q.longest * group)
    programs = _split(programs, problem, problem.q.longest, _wanted_programs("grad_keys", device))
    splits = programs.splits
    parts = [_floats(problem, splits, *grad.shape) for grad in grads if splits > 1]
    part_rows = [rows_of(part.flatten(0, 1)) for part in parts] or [NO_ROWS, NO_ROWS]
    lists = Finder(problem, variant, device, kernel.tiles, programs, True)(call) if variant.skips_tiles else ()
    sums = tuple(NULL if x is None else x for x in grad_captures) if variant.capture_grad else ()
    results = *map(rows_of, grads), *part_rows, sums
    kernel.launch(programs.lanes * programs.tiles, splits, call, programs, lists, *operands, *results)
    for grad, part in zip(grads, parts, strict=False):
        grad.copy_(part.sum(0))


def mask_gradient(
    problem: Problem, mask: Tensor, call: tuple, operands: tuple, variant: Variant, device: Device
) -> Tensor:
    kernel = load("grad_mask", variant, device, problem.device.index)
    sequences, heads, rows, columns = mask.shape
    tiles = ceil_div(rows, kernel.tiles.queries) * ceil_div(columns, kernel.tiles.keys)
    if rows > 1 and columns > 1:
        grad = mask.new_empty(mask.shape)
        kernel.launch(sequences * heads * tiles, 1, call, *operands, grad, NULL, *mask.shape)
        return grad
    # So small a mask has too few tiles to fill a GPU, and there is room to keep its heads apart.
    sums = _floats(problem, sequences, problem.heads, rows, columns)
    kernel.launch(sequences * problem.heads * tiles, 1, call, *operands, NULL, sums, *sums.shape)
    return sums.sum_to_size(mask.shape).to(mask.dtype)


def _launch_on_grid(name: str, problem: Problem, variant: Variant, device: Device, *arguments: object) -> None:
    kernel = load(name, variant, device, problem.device.index)
    layout = lay_out(problem, kernel.tiles, holds_keys=name == "grad_keys")
    kernel.launch(layout.programs, 1, layout.grid, *arguments)


def _forward_kernel(problem: Problem) -> str:
    has_one_kernel = problem.neighborhood or problem.batch_invariant or problem.key_indices
    return "decode" if is_decode(problem) and not has_one_kernel else "forward"


def map_programs(problem: Problem, side: Side, rows_per_token: int, tile: int, rows_visited: int) -> ProgramMap:
    """For a kernel whose programs each hold a tile of `side`, and visit up to `rows_visited` of the other side."""
    rows, lanes = side.tokens * rows_per_token, side.batch * problem.heads_kv
    # See find_tile for the spare tiles of a packed side.
    tiles = rows // tile + problem.sequences + 2 if side.is_packed else ceil_div(rows, tile)
    lane_bytes = rows_visited * (problem.dim + problem.dim_v) * problem.key_dtype.itemsize
    together = max(1, min(lanes, L2_SHARE_BYTES // lane_bytes))
    return ProgramMap(lanes, tiles, together, 1, int(problem.shares_bias))


def _wanted_programs(kernel: str, device: Device) -> int:
    return PROGRAMS_PER_MULTIPROCESSOR[kernel] * multiprocessors(device)


def _split(programs: ProgramMap, problem: Problem, length: int, wanted_programs: int) -> ProgramMap:
    if UNBOUNDED not in (problem.left, problem.right):
        length = min(length, problem.left + problem.right + 1)
    splits = min(wanted_programs // (programs.lanes * programs.tiles), length // SHORTEST_SPLIT, MAX_SPLITS.value)
    return programs._replace(splits=splits) if splits > 1 else programs


def _floats(problem: Problem, *shape: int) -> Tensor:
    return allocate_contiguous(problem.device, shape, torch.float32)
