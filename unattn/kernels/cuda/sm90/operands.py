"""Describes a call's tensors to the kernels and to TMA, and copies those that TMA cannot address."""

import ctypes
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from unattn.device import contiguous_memory
from unattn.kernels.cuda.driver import ALIGNMENT, map_layout
from unattn.kernels.cuda.sm90.aligned_rows import with_aligned_rows
from unattn.kernels.cuda.sm90.grid import GridBox
from unattn.kernels.cuda.sm90.params import (
    ADDRESS_WORDS,
    KV_SIZES,
    LONGEST,
    Q_SIZES,
    Capture,
    Params,
    TensorMap,
    TokenMap,
    divisor,
    params_with,
    token_map_words,
    words_of,
)
from unattn.kernels.cuda.source import Words
from unattn.mods.lower import MOST_AXES
from unattn.problem import Inputs, Problem

_PANEL_BYTES, _LARGEST_LAST_STRIDE = 128, 2**32
_QUERY, _KEY, _VALUE = map(token_map_words, ("query", "key", "value"))
_CLIPPED_AXIS, _SLIDING_AXIS = 2**30, 2**31
_WRAPPING_STRIDE = 2**64 // _CLIPPED_AXIS
_PER_HEAD = {"alibi": "slopes", "q_descale": "query_descale", "k_descale": "key_descale", "v_descale": "value_descale"}

Strides = tuple[int, ...]
# What a launch depends on besides its problem: the strides of each tensor in Inputs, then the page table's width.
# For the captures, it has each one's shape and strides.
Layout = tuple[Any, ...]


class Boxes(NamedTuple):
    """What one TMA copy brings."""

    queries: int | GridBox
    heads: int  # of the queries
    keys: int | GridBox
    mask_rows: int


def layout_of(inputs: Inputs) -> Layout:
    table = inputs.page_table
    captures = inputs.captures and tuple([(x.shape, x.stride()) for x in inputs.captures])
    return *[x if x is None else x.stride() for x in inputs[:-1]], captures, 0 if table is None else table.shape[1]


def describe_inputs(words: Words, problem: Problem, layout: Layout, boxes: Boxes) -> bool:
    """Sets all that Params says of the inputs but their addresses. False if one of them must be copied."""
    size, mask, kv, (mask_strides, sink_strides) = problem.key_dtype.itemsize, problem.mask, problem.kv, layout[3:5]
    if not describe_tokens(words, problem, problem.q.tokens, kv.tokens, layout[:3], boxes):
        return False
    p = Params.from_buffer(words)
    p.sequences = problem.sequences
    if kv.form == "paged":
        p.pages, p.table_width, p.box_tokens, p.page_tokens = kv.batch, layout[-1], boxes.keys, divisor(kv.tokens)
        p.kv.tokens, p.kv.limit = kv.tokens, min(kv.tokens * layout[-1], LONGEST - 1)
    if p.lists.tiles:  # which have no room for more
        p.q.limit, p.kv.limit = min(p.q.limit, problem.q.longest), min(p.kv.limit, kv.longest)
    if sink_strides is not None:
        p.sinks.head_stride = sink_strides[0]
    for field, name in _PER_HEAD.items() if problem.alibi or size == 1 else ():
        if (strides := layout[Inputs._fields.index(field)]) is not None:
            table = getattr(p, name)
            table.sequence_stride, table.head_stride = strides
    return mask is None or _describe_mask(p, problem, mask.shape, mask.dtype.itemsize, mask_strides, boxes.mask_rows)


def describe_tokens(
    words: Words, problem: Problem, q_tokens: int, kv_tokens: int, strides: Sequence[Strides], boxes: Boxes
) -> bool:
    """The part of `describe_inputs` that follows from the lengths and strides of query, key and value."""
    device, size, (q_strides, k_strides, v_strides) = problem.device.index, problem.dtype.itemsize, strides
    kv_shape, kv_size = (problem.kv.batch, kv_tokens, problem.heads_kv), problem.key_dtype.itemsize
    query = token_map(device, (problem.q.batch, q_tokens, problem.heads, problem.dim), q_strides, size, *boxes[:2])
    key = value = token_map(device, (*kv_shape, problem.dim), k_strides, kv_size, boxes.keys)
    if v_strides != k_strides or problem.dim_v != problem.dim:
        value = token_map(device, (*kv_shape, problem.dim_v), v_strides, kv_size, boxes.keys)
    if query is None or key is None or value is None:
        return False
    words[_QUERY], words[_KEY], words[_VALUE], words[Q_SIZES] = query, key, value, q_tokens << 32 | q_tokens
    if problem.kv.form != "paged":
        words[KV_SIZES] = kv_tokens << 32 | kv_tokens
    return True


def describe_grad_out(words: Words, problem: Problem, strides: Strides, boxes: Boxes) -> bool:
    """All but its address. False if it must be copied."""
    shape = (problem.q.batch, problem.q.tokens, problem.heads, problem.dim_v)
    found = token_map(problem.device.index, shape, strides, problem.dtype.itemsize, *boxes[:2])
    if found is not None:
        words[token_map_words("grad_out")], Params.from_buffer(words).grad_out_strides = found, strides[:3]
    return found is not None


def describe_captures(words: Words, problem: Problem, layout: Layout, backward: bool) -> list[int] | None:
    """Returns the words that take their addresses, and then their gradients'. None if one must be copied."""
    mods, tensors = problem.mods, layout[-2]
    if mods is None or tensors is None:
        return []
    in_bytes = [
        (shape, [x * dtype.itemsize for x in strides])
        for (shape, strides), dtype in zip(tensors, mods.capture_dtypes, strict=True)
    ]
    for shape, _ in (tensors[number] for number in sorted(mods.differentiated) if backward):
        in_bytes.append((shape, [4 * x for x in contiguous_memory(shape)[1]]))
    kind = params_with(len(in_bytes))
    for capture, (shape, strides) in zip(kind.from_buffer(words).captures, in_bytes, strict=True):
        if not 0 < len(shape) <= MOST_AXES:  # one with more is there only because it was traced, and is not read
            continue
        if strides[-1] >= _LARGEST_LAST_STRIDE and shape[-1] > 1:
            return None
        capture.strides[: len(shape) - 1], capture.last_stride = strides[:-1], strides[-1]
        capture.lasts[: len(shape)] = [min(size, 2**31 - 1) - 1 for size in shape]
    return [(kind.captures.offset + number * ctypes.sizeof(Capture)) // 8 for number in range(len(in_bytes))]


@functools.lru_cache(maxsize=256)
def address_places(is_given: tuple[bool, ...]) -> list[tuple[int, int]]:
    """For each of the inputs that is given, a word of Params that takes its address, and its index in Inputs."""
    given = [(index, name) for index, name in enumerate(Inputs._fields[:-1]) if is_given[index]]
    return [(word, index) for index, name in given for word in ADDRESS_WORDS[name]]


def token_map(
    device: int, shape: Sequence[int], strides: Strides, itemsize: int, box_tokens: int | GridBox, box_heads: int = 1
) -> Words | None:
    """The TokenMap of a [batch, tokens, heads, dim] tensor, less its address; or None if it must be copied."""
    (batch, tokens, heads, dim), (row_stride, token_stride, head_stride, last_stride) = shape, strides
    if last_stride != 1 or (batch > 1 and not row_stride):
        return None
    # The stride of an axis of size 1 can be anything.
    row_stride, unit = row_stride if batch > 1 else 0, ALIGNMENT // itemsize
    token_stride, head_stride = token_stride if tokens > 1 else row_stride or unit, head_stride if heads > 1 else unit
    if isinstance(box_tokens, GridBox):
        steps = row_stride * itemsize, token_stride * itemsize, head_stride * itemsize
        return _grid_map(device, (batch, heads, dim), steps, itemsize, box_tokens)
    found = _token_map(device, heads, dim, row_stride, token_stride, head_stride, itemsize, box_tokens, box_heads)
    return found[0] if found and (batch - 1) * found[1] + tokens * found[2] < _SLIDING_AXIS else None


def made_addressable(inputs: Inputs) -> Inputs:
    query, key, value = map(addressable, (inputs.query, inputs.key, inputs.value))
    mask = inputs.mask
    if mask is not None and mask.shape[2] > 1:
        distinct = mask[tuple(slice(1 if stride == 0 else None) for stride in mask.stride()[:2])]
        if mask.data_ptr() % ALIGNMENT or not _mask_steps(distinct.shape, distinct.stride(), mask.itemsize):
            mask = with_aligned_rows(distinct).expand(mask.shape)
    captures = inputs.captures and tuple(
        x.contiguous() if x.ndim and x.stride(-1) * x.itemsize >= _LARGEST_LAST_STRIDE else x for x in inputs.captures
    )
    return inputs._replace(query=query, key=key, value=value, mask=mask, captures=captures)


def addressable(tensor: Tensor) -> Tensor:
    is_addressable = token_map(tensor.device.index, tensor.shape, tensor.stride(), tensor.itemsize, 8) is not None
    return (
        tensor
        if is_addressable and tensor.data_ptr() % ALIGNMENT == 0
        else tensor.clone(memory_format=torch.contiguous_format)
    )


@functools.lru_cache(maxsize=1024)
def _token_map(
    device: int, heads: int, dim: int, row_stride: int, token_stride: int, head_stride: int, itemsize: int,
    box_tokens: int, box_heads: int,
) -> tuple[Words, int, int] | None:  # fmt: skip
    """With its two steps, as `clipped_corner` in csrc/ reads it. No length is in it, so one map serves them all."""
    row_stride, token_stride, head_stride = row_stride * itemsize, token_stride * itemsize, head_stride * itemsize
    if (row_stride | token_stride | head_stride) % ALIGNMENT or not (
        0 < token_stride < _WRAPPING_STRIDE and head_stride
    ):
        return None
    slide = math.gcd(row_stride, token_stride)
    if max(row_stride, token_stride) // slide >= _SLIDING_AXIS or slide >= _LARGEST_LAST_STRIDE:
        return None
    sizes = (dim, heads, _CLIPPED_AXIS, _SLIDING_AXIS, _CLIPPED_AXIS + 1)
    axis_strides = (head_stride, token_stride, slide, _WRAPPING_STRIDE - token_stride)
    layout = map_layout(device, itemsize, sizes, axis_strides, (_PANEL_BYTES // itemsize, box_heads, box_tokens, 1, 1))
    steps = row_stride // slide, token_stride // slide
    return words_of(TokenMap(TensorMap.from_buffer_copy(layout), *steps, slide, head_stride)), *steps


def _grid_map(device: int, shape: Sequence[int], strides: Strides, itemsize: int, box: GridBox) -> Words | None:
    """As `grid_corner` in csrc/ reads it. `strides` are in bytes."""
    (batch, heads, dim), (row_stride, token_stride, head_stride) = shape, strides
    if (row_stride | token_stride | head_stride) % ALIGNMENT or not (token_stride and head_stride):
        return None
    slide = math.gcd(row_stride, head_stride)
    if (batch - 1) * row_stride + heads * head_stride >= _SLIDING_AXIS * slide:
        return None
    lengths, _, _, dilations, _ = zip(*reversed(box.axes), strict=True)
    sides = (side * dilation for side, dilation in zip(reversed(box.sides), dilations, strict=True))
    layout = map_layout(
        device, itemsize, (dim, *lengths, _SLIDING_AXIS),
        (*(token_stride * math.prod(lengths[:axis]) for axis in range(len(lengths))), slide),
        (_PANEL_BYTES // itemsize, *sides, 1), (1, *dilations, 1),
    )  # fmt: skip
    return words_of(TokenMap(TensorMap.from_buffer_copy(layout), row_stride // slide, head_step=head_stride // slide))


def _describe_mask(p: Any, problem: Problem, shape: Sequence[int], itemsize: int, strides: Strides, rows: int) -> bool:
    sequence_stride, head_stride, _, key_stride = (
        0 if size == 1 else x for size, x in zip(shape, strides, strict=True)
    )
    _, _, queries, keys = shape
    if queries == 1:
        p.mask_strides = sequence_stride, head_stride, key_stride
        p.kv.limit = min(p.kv.limit, keys) if key_stride else p.kv.limit
        return True
    sequences, heads = shape[0] if sequence_stride else 1, shape[1] if head_stride else 1
    steps = _mask_steps((sequences, heads, queries, keys), strides, itemsize)
    if steps:
        sizes, box = (keys, queries, heads, sequences, 1), (_PANEL_BYTES // itemsize, rows, 1, 1, 1)
        layout = map_layout(problem.device.index, itemsize, sizes, (*reversed(steps), ALIGNMENT), box)
        p.mask, p.mask_strides = TensorMap.from_buffer_copy(layout), (sequences > 1, heads > 1, 1)
        p.q.limit, p.kv.limit = min(p.q.limit, queries), min(p.kv.limit, keys)  # for reads that TMA does not clip
        p.lists.mask_strides = steps[0] * (sequences > 1), steps[1] * (heads > 1), steps[2]
    return bool(steps)


def _mask_steps(shape: Sequence[int], strides: Strides, itemsize: int) -> list[int]:
    """A full mask's first three strides in bytes, or nothing if it must be copied."""
    steps = [ALIGNMENT if size == 1 else stride * itemsize for size, stride in zip(shape[:3], strides, strict=False)]
    return steps if strides[3] == 1 and all(step > 0 and step % ALIGNMENT == 0 for step in steps) else []
