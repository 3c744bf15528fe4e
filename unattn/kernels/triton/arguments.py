"""What crosses from the host to a kernel, and the types that it is compiled for.

A field holds a torch tensor or a number on the host, its `Type` in a signature, and a Triton value in a kernel.
An absent tensor is a null pointer, which a kernel tests at run time.
"""

import dataclasses
from typing import Any, NamedTuple

import torch
from torch import Tensor

from unattn.kernels.triton.variant import VECTOR_BYTES, Variant
from unattn.problem import UNBOUNDED, Inputs, Problem

DROPOUT_BITS = 24


class Rows(NamedTuple):
    """A [batch, tokens, heads, dim] tensor whose rows are contiguous and start on a vector's boundary.

    Strides are in bytes, and the last two have 32 bits, so that a row's address is one widening multiply-add for each.
    """

    data: Any
    batch_stride: Any
    token_stride: Any
    head_stride: Any


class PerHead(NamedTuple):
    data: Any
    sequence_stride: Any
    head_stride: Any


class Mask(NamedTuple):
    data: Any
    sequence_stride: Any
    head_stride: Any
    query_stride: Any
    key_stride: Any
    columns: Any


class Side(NamedTuple):
    offsets: Any
    lens: Any
    tokens: Any
    longest: Any


class Call(NamedTuple):
    """What every kernel needs to find a sequence and score it."""

    q: Any  # Side
    kv: Any
    sequences: Any
    heads_kv: Any
    group: Any  # query heads for each KV head
    left: Any  # never UNBOUNDED, just far
    right: Any
    bottom_right: Any
    scale: Any
    softcap: Any
    mask: Any  # Mask
    slopes: Any  # PerHead, as are the next four
    sinks: Any
    q_descale: Any
    k_descale: Any
    v_descale: Any
    page_table: Any
    page_table_stride: Any
    pages: Any
    seed: Any
    drop_below: Any  # out of 2 ** DROPOUT_BITS
    keep_scale: Any


class Schedule(NamedTuple):
    """How programs map to tiles. A lane is one KV head of one batch row."""

    lanes: Any
    tiles: Any  # in each lane
    together: Any  # lanes that advance side by side
    splits: Any  # programs that share one tile's loop
    batch_innermost: Any  # neighbouring lanes have one head, and share its mask through L2


class GridAxis(NamedTuple):
    """An Axis, with the sides along it of the box that a program holds and of those that it visits."""

    length: Any
    window: Any
    stride: Any
    dilation: Any
    causal: Any
    lag: Any
    held_bits: Any  # a side is 2 ** bits
    visited_bits: Any


class Grid(NamedTuple):
    """What a neighborhood's kernels need in place of a Call and a Schedule."""

    outer: Any  # GridAxis, as are the next two
    middle: Any
    inner: Any
    heads: Any
    group: Any
    head_bits: Any  # a tile of queries has 2 ** head_bits rows for each token
    scale: Any


@dataclasses.dataclass(frozen=True)
class Type:
    kind: torch.dtype | str  # what a pointer points to, or Triton's name for a scalar
    multiple_of: int = 1  # for a pointer, in bytes


_INT, _LONG, _FLOAT = Type("i32"), Type("i64"), Type("fp32")
_DTYPES_OF_NULL = (torch.int32, torch.int64, torch.uint8, torch.float32)
NULL = {dtype: torch.empty(0, dtype=dtype, device="cpu") for dtype in _DTYPES_OF_NULL}
NO_FLOATS = NULL[torch.float32]
NO_ROWS = Rows(NO_FLOATS, 0, 0, 0)
_NO_MASK = Mask(NULL[torch.uint8], 0, 0, 0, 0, 0)
_NOT_PER_HEAD = PerHead(NO_FLOATS, 0, 0)


def parameter_types(variant: Variant) -> dict[str, Any]:
    """The type of every kernel parameter, by its name."""
    floats, ints = Type(torch.float32), Type(torch.int32)
    side, per_head = Side(ints, ints, _INT, _INT), PerHead(floats, _LONG, _LONG)
    mask = Mask(Type(variant.mask_dtype), _LONG, _LONG, _LONG, _LONG, _INT)
    if variant.mask == "aligned":
        data, stride = Type(variant.mask_dtype, VECTOR_BYTES), Type("i64", VECTOR_BYTES // variant.mask_dtype.itemsize)
        mask = Mask(data, stride, stride, stride, _LONG, Type("i32", stride.multiple_of))
    call = Call(
        **dict.fromkeys(("q", "kv"), side),
        **dict.fromkeys(("sequences", "heads_kv", "group", "left", "right", "bottom_right"), _INT),
        **dict.fromkeys(("scale", "softcap", "keep_scale"), _FLOAT),
        **dict.fromkeys(("slopes", "sinks", "q_descale", "k_descale", "v_descale"), per_head),
        mask=mask,
        page_table=ints,
        page_table_stride=_LONG,
        pages=_INT,
        seed=Type(torch.int64),
        drop_below=_INT,
    )
    axis = GridAxis._make([_INT] * len(GridAxis._fields))
    return {
        "call": call,
        "grid": Grid(axis, axis, axis, _INT, _INT, _INT, _FLOAT),
        "schedule": Schedule._make([_INT] * len(Schedule._fields)),
        "query": _rows_type(variant.query_dtype),
        "key": _rows_type(variant.key_dtype),
        "value": _rows_type(variant.value_dtype),
        **output_types(variant.out_dtype),
        **dict.fromkeys(("grad_out", "grad_query", "grad_key", "grad_value"), _rows_type(variant.out_dtype)),
        **dict.fromkeys(("split_grad_key", "split_grad_value"), _rows_type(torch.float32)),
        **dict.fromkeys(("max_logits", "grad_lse", "grad_sinks", "grad_mask_sums"), floats),
        "statistics": Type(torch.int64),
        "grad_mask": Type(variant.mask_dtype),
        **dict.fromkeys(("sequences", "rows", "columns"), _INT),
    }


def output_types(dtype: torch.dtype) -> dict[str, Any]:
    """The types that the merge of splits needs, which depend on no option."""
    return {
        "out": _rows_type(dtype),
        "split_out": _rows_type(torch.float32),
        **dict.fromkeys(("lse", "split_peaks", "split_totals"), Type(torch.float32)),
        **dict.fromkeys(("batch", "tokens", "heads", "splits"), _INT),
    }


def _rows_type(dtype: torch.dtype) -> Rows:
    return Rows(*(Type(kind, VECTOR_BYTES) for kind in (dtype, "i64", "i32", "i32")))


def is_aligned(tensor: Tensor) -> bool:
    """Whether every row of a 4-D tensor is contiguous and starts on a vector's boundary."""
    batch, token, head, element = _strides(tensor)
    return element == 1 and ((batch | token | head) * tensor.itemsize | tensor.data_ptr()) % VECTOR_BYTES == 0


def mask_is_aligned(mask: Tensor | None) -> bool:
    return mask is not None and is_aligned(mask) and mask.shape[3] * mask.itemsize % VECTOR_BYTES == 0


def input_rows(tensor: Tensor, dtype: torch.dtype) -> Rows:
    """Copies the rare tensor that Rows cannot describe, which spares every kernel a second variant."""
    if tensor.dtype != dtype:
        tensor = tensor.view(dtype)
    if not is_aligned(tensor) or max(_strides(tensor)[1:]) * tensor.itemsize >= 2**31:
        dim = tensor.shape[3]
        padding = -dim % (VECTOR_BYTES // tensor.itemsize)
        tensor = tensor.new_empty((*tensor.shape[:3], dim + padding))[..., :dim].copy_(tensor)
    return rows_of(tensor)


def rows_of(tensor: Tensor) -> Rows:
    batch, token, head, _ = _strides(tensor)
    size = tensor.itemsize
    return Rows(tensor, batch * size, token * size, head * size)


def call_of(problem: Problem, inputs: Inputs, variant: Variant) -> Call:
    q, kv, mask, table, dropout_p = problem.q, problem.kv, inputs.mask, inputs.page_table, problem.dropout_p
    far = q.longest + kv.longest
    kv_tokens = kv.longest if variant.page_size else kv.tokens
    return Call(
        Side(_ints(inputs.q_offsets), _ints(inputs.q_lens), q.tokens, q.longest),
        Side(_ints(inputs.kv_offsets), _ints(inputs.kv_lens), kv_tokens, kv.longest),
        problem.sequences,
        problem.heads_kv,
        problem.heads // problem.heads_kv,
        far if problem.left == UNBOUNDED else problem.left,
        far if problem.right == UNBOUNDED else problem.right,
        int(problem.bottom_right),
        float(problem.scale),
        float(problem.softcap),
        _NO_MASK if mask is None else Mask._make((mask.view(variant.mask_dtype), *_strides(mask), mask.shape[3])),
        _per_head(inputs.alibi),
        _NOT_PER_HEAD if inputs.sinks is None else PerHead(inputs.sinks, 0, inputs.sinks.stride(0)),
        _per_head(inputs.q_descale),
        _per_head(inputs.k_descale),
        _per_head(inputs.v_descale),
        _ints(table),
        0 if table is None else table.shape[1],
        kv.batch,
        NULL[torch.int64] if inputs.seed is None else inputs.seed,
        round(dropout_p * 2**DROPOUT_BITS),
        1 / (1 - dropout_p) if dropout_p < 1 else 0.0,
    )


def _strides(tensor: Tensor) -> list[int]:
    """An axis of size 1 gets stride 0, so that it broadcasts and is never misaligned."""
    return [stride if size > 1 else 0 for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]


def _ints(tensor: Tensor | None) -> Tensor:
    return NULL[torch.int32] if tensor is None else tensor


def _per_head(tensor: Tensor | None) -> PerHead:
    return _NOT_PER_HEAD if tensor is None else PerHead(tensor, *tensor.stride())
