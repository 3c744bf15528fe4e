"""What crosses from the host to a kernel, and the types that it is compiled for.

A field holds a torch tensor or a number on the host, its `Type` in a signature, and a Triton value in a kernel.
The host may pass a plain tuple for a named one. An absent tensor is NULL, which a kernel tests for at run time.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from unattn import _torch
from unattn.kernels.dropout import dropout_rate
from unattn.kernels.triton.functions import Functions
from unattn.kernels.triton.variant import VECTOR_BYTES, Variant
from unattn.problem import UNBOUNDED, Inputs, Problem
from unattn.rounding import round_up

LONGEST_LISTED_TILE = 128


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


class Capture(NamedTuple):
    pointer: Any
    lasts: Any  # the last index along each axis
    strides: Any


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
    captures: Any  # a Capture for each, or an empty tuple for one that is never read


class Tangents(NamedTuple):
    """A variant that is not for the higher passes has an empty tuple instead. The captures' are in the Call."""

    query: Any  # Rows, as are the next two
    key: Any
    value: Any
    mask: Any  # a Mask that is laid out as the Call's is
    sinks: Any  # PerHead
    statistics: Any  # for each query, the tangents of the LSE and of delta


class Lists(NamedTuple):
    """The tiles that each held tile visits. A variant that skips none has an empty tuple instead."""

    data: Any  # [batch rows or 1, KV heads or 1, tiles, 1 + capacity]; NULL if the finder did not run
    capacity: Any
    tiles: Any
    by_sequence: Any
    by_head: Any


class KeyLists(NamedTuple):
    """The call's key_indices."""

    data: Any  # [batch rows, tokens, heads, size]
    heads: Any
    size: Any
    padded_size: Any  # to whole tiles of any kernel


class ProgramMap(NamedTuple):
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
    """What a neighborhood's kernels need in place of a Call and a ProgramMap."""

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
_LISTS = Lists(Type(torch.int32), _INT, _INT, _INT, _INT)
NULL = 0
NO_ROWS = Rows(NULL, 0, 0, 0)


def parameter_types(variant: Variant) -> dict[str, Any]:
    """The type of every kernel parameter, by its name."""
    floats, ints = Type(torch.float32), Type(torch.int32)
    side, per_head = Side(ints, ints, _INT, _INT), PerHead(floats, _LONG, _LONG)
    mask = Mask(Type(variant.mask_dtype), _LONG, _LONG, _LONG, _LONG, _INT)
    if variant.mask == "aligned":
        data, stride = Type(variant.mask_dtype, VECTOR_BYTES), Type("i64", VECTOR_BYTES // variant.mask_dtype.itemsize)
        mask = Mask(data, stride, stride, stride, _LONG, Type("i32", stride.multiple_of))
    captures = capture_types(variant.functions) if variant.functions else ()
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
        captures=captures,
    )
    axis = GridAxis._make([_INT] * len(GridAxis._fields))
    qkv = [_rows_type(dtype) for dtype in (variant.query_dtype, variant.key_dtype, variant.value_dtype)]
    return {
        "call": call,
        "grid": Grid(axis, axis, axis, _INT, _INT, _INT, _FLOAT),
        "programs": ProgramMap._make([_INT] * len(ProgramMap._fields)),
        "lists": _LISTS if variant.skips_tiles else (),
        "key_lists": KeyLists(ints, _INT, _INT, _INT),
        **dict(zip(("query", "key", "value"), qkv, strict=True)),
        "tangents": Tangents._make([*qkv, mask, per_head, Type(torch.int64)]) if variant.higher else (),
        "t_out": _rows_type(variant.out_dtype),
        **output_types(variant.out_dtype),
        **dict.fromkeys(("grad_out", "grad_query", "grad_key", "grad_value"), _rows_type(variant.out_dtype)),
        **dict.fromkeys(("weights", "grad_products"), _rows_type(variant.out_dtype)),
        **dict.fromkeys(("split_grad_key", "split_grad_value", "sums"), _rows_type(torch.float32)),
        **dict.fromkeys(("max_logits", "t_lse", "grad_lse", "grad_sinks", "grad_mask_sums"), floats),
        "statistics": Type(torch.int64),
        "grad_mask": Type(variant.mask_dtype),
        "grad_captures": (floats,) * len(captures) if variant.capture_grad else (),
        **dict.fromkeys(("sequences", "rows", "columns", "first_slot"), _INT),
        "mask_strides": (_LONG,) * 4,
        "dim": Type("i32", 8),
        "factor": _FLOAT,
    }


def output_types(dtype: torch.dtype) -> dict[str, Any]:
    """The types that the merge of splits needs, which depend on no option."""
    return {
        "out": _rows_type(dtype),
        "split_out": _rows_type(torch.float32),
        **dict.fromkeys(("lse", "split_states"), Type(torch.float32)),
        **dict.fromkeys(("batch", "tokens", "heads", "splits"), _INT),
    }


def compaction_types() -> dict[str, Any]:
    return {"lists": _LISTS}


def capture_types(functions: Functions) -> tuple[Any, ...]:
    return tuple(_capture_type(*kind) if kind else () for kind in functions.captures)


def _capture_type(dtype: torch.dtype, axes: int) -> Capture:
    return Capture(Type(torch.uint8 if dtype == torch.bool else dtype), (_INT,) * axes, (_LONG,) * axes)


def _rows_type(dtype: torch.dtype) -> Rows:
    return Rows(*(Type(kind, VECTOR_BYTES) for kind in (dtype, "i64", "i32", "i32")))


class CallArguments:
    """Makes the Call for tensors that lie in memory as `inputs` do."""

    def __init__(self, problem: Problem, inputs: Inputs, variant: Variant) -> None:
        q, kv, table = problem.q, problem.kv, inputs.page_table
        drop_below, keep_scale = dropout_rate(problem.dropout_p)
        far = q.longest + kv.longest
        self._sides = (q.tokens, q.longest), (kv.longest if variant.page_size else kv.tokens, kv.longest)
        absent = PerHead(NULL, 0, 0)
        self._call = Call(
            q=None, kv=None, sequences=problem.sequences,
            heads_kv=problem.heads_kv, group=problem.heads // problem.heads_kv,
            left=far if problem.left == UNBOUNDED else problem.left,
            right=far if problem.right == UNBOUNDED else problem.right,
            bottom_right=int(problem.bottom_right), scale=float(problem.scale), softcap=float(problem.softcap),
            mask=Mask(NULL, 0, 0, 0, 0, 0),
            slopes=absent, sinks=absent, q_descale=absent, k_descale=absent, v_descale=absent,
            page_table=NULL, page_table_stride=0 if table is None else table.shape[1], pages=kv.batch,
            seed=NULL, drop_below=drop_below, keep_scale=keep_scale, captures=(),
        )  # fmt: skip
        # For each capture, what follows its address; or None if it is never read.
        self._captures = variant.functions and [
            kind and (tuple(size - 1 for size in tensor.shape), tensor.stride())
            for kind, tensor in zip(variant.functions.captures, inputs.captures or (), strict=True)
        ]
        # For each tensor that is given: its place in a Call, its index in Inputs, and what follows its address.
        self._given = [
            (place, index, _after_address(name, tensor))
            for name, place, index in _PLACES
            if (tensor := inputs[index]) is not None
        ]

    def __call__(self, tensors: Sequence[Any]) -> tuple[Any, ...]:
        call = list(self._call)
        q_offsets, q_lens, kv_offsets, kv_lens = (NULL if x is None else x for x in tensors[_LENGTHS])
        call[:2] = (q_offsets, q_lens, *self._sides[0]), (kv_offsets, kv_lens, *self._sides[1])
        for place, index, rest in self._given:
            call[place] = (tensors[index], *rest) if rest else tensors[index]
        if self._captures:
            call[-1] = tuple([(x, *rest) if rest else () for x, rest in zip(tensors[-1], self._captures, strict=True)])
        return tuple(call)


_LENGTHS = slice(Inputs._fields.index("q_offsets"), Inputs._fields.index("kv_lens") + 1)
_PLACES = [
    (name, Call._fields.index("slopes" if name == "alibi" else name), index)
    for index, name in enumerate(Inputs._fields[:-1])
    if index > 2 and name not in (*Inputs._fields[_LENGTHS], "key_indices")
]


def key_lists(indices: Any) -> KeyLists:
    heads, size = indices.shape[2:]
    return KeyLists(indices, heads, size, round_up(size, LONGEST_LISTED_TILE))


def with_layout(name: str, tensor: Tensor) -> tuple[Any, ...]:
    """As a Call holds the field of Inputs that has this name."""
    return tensor, *_after_address(name, tensor)


def _after_address(name: str, tensor: Tensor) -> tuple[int, ...]:
    if name == "mask":
        return *broadcast_strides(tensor), tensor.shape[3]
    return () if name in ("page_table", "seed") else (0, *tensor.stride())[-2:]


def is_aligned(tensor: Tensor) -> bool:
    """Whether every row of a 4-D tensor is contiguous and starts on a vector's boundary, as Rows needs."""
    return _has_aligned_rows(tensor) and max(row_strides(tensor)[1:]) < 2**31


def can_launch(gpu: int | None, tensors: Sequence[Any], has_aligned_mask: bool) -> bool:
    """Whether a kernel that was loaded on that GPU can take these fields of Inputs, whose strides it expects."""
    if gpu is not None and gpu != _torch.current_gpu():  # Triton launches on the current one
        return False
    addresses = tensors[0].data_ptr() | tensors[1].data_ptr() | tensors[2].data_ptr()
    return not (addresses | (tensors[3].data_ptr() if has_aligned_mask else 0)) % VECTOR_BYTES


def mask_is_aligned(mask: Tensor | None) -> bool:
    return mask is not None and _has_aligned_rows(mask) and mask.shape[3] * mask.itemsize % VECTOR_BYTES == 0


def readable(tensor: Tensor) -> Tensor:
    """Copies the rare tensor that Rows cannot describe, which spares every kernel a second variant."""
    if is_aligned(tensor):
        return tensor
    dim = tensor.shape[3]
    padding = -dim % (VECTOR_BYTES // tensor.itemsize)
    return tensor.new_empty((*tensor.shape[:3], dim + padding))[..., :dim].copy_(tensor)


def input_rows(tensor: Tensor) -> tuple[Any, ...]:
    return rows_of(readable(tensor))


def rows_of(tensor: Tensor) -> tuple[Any, ...]:
    return tensor, *row_strides(tensor)


def row_strides(tensor: Tensor) -> tuple[int, int, int]:
    (batch, token, head, _), size = broadcast_strides(tensor), tensor.itemsize
    return batch * size, token * size, head * size


def contiguous_strides(tokens: int, heads: int, dim: int, itemsize: int) -> tuple[int, int, int]:
    return tokens * heads * dim * itemsize, heads * dim * itemsize, dim * itemsize


def _has_aligned_rows(tensor: Tensor) -> bool:
    batch, token, head, element = broadcast_strides(tensor)
    return element == 1 and ((batch | token | head) * tensor.itemsize | tensor.data_ptr()) % VECTOR_BYTES == 0


def broadcast_strides(tensor: Tensor) -> tuple[int, int, int, int]:
    """An axis of size 1 gets stride 0, so that it broadcasts and is never misaligned."""
    (a, b, c, d), (first, second, third, fourth) = tensor.shape, tensor.stride()
    return first * (a > 1), second * (b > 1), third * (c > 1), fourth * (d > 1)
