"""Appends to a KV cache in one launch. A program takes one token, and a few heads of its key, value or query."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from unattn.device import Device, describe_device
from unattn.kernels.append import TENSORS, Append
from unattn.kernels.triton.arguments import NULL, Type
from unattn.kernels.triton.loader import Compiled, _build
from unattn.kernels.triton.variant import VECTOR_BYTES
from unattn.rounding import ceil_div, next_power_of_two

_VECTOR = 8  # elements
_BLOCK_ELEMENTS = 1024
_PROBES = tl.constexpr(128)  # offsets that one round of the search compares
_TENSOR_NAMES = (*Append._fields[:TENSORS], "rotated")
_HEADS_NAMES = (*_TENSOR_NAMES[:5], "rotated")


class Heads(NamedTuple):
    """A [batch, tokens, heads, dim] tensor. Strides are in elements."""

    data: Any
    batch_stride: Any
    token_stride: Any
    head_stride: Any
    dim_stride: Any


class Table(NamedTuple):
    """A tensor with at most two axes, which broadcasts to two."""

    data: Any
    row_stride: Any
    column_stride: Any


class Sizes(NamedTuple):
    sequences: Any
    row_tokens: Any  # new ones in each batch row
    heads: Any
    heads_kv: Any
    pages: Any
    page_size: Any
    room: Any
    positions: Any  # of the rotary tables


@dataclasses.dataclass(frozen=True)
class Variant:
    dim: int
    dim_v: int  # 0 without values
    pairs: int  # 0 without rotary tables
    rotary_offset: int
    interleaved: bool
    is_packed: bool
    is_paged: bool
    has_k_descale: bool
    has_v_descale: bool
    block_heads: int
    is_aligned: bool  # every head is contiguous, and starts on a vector's boundary
    is_early: bool  # a programmatic dependent launch


class AppendLaunch:
    """Knows everything about an append but its addresses and its descale numbers."""

    def __init__(self, call: Append, device: Device | None = None) -> None:
        key, query, index = call.key, call.query if call.rotates_query else None, call.key.device.index
        device = device or describe_device(key.device)
        dim, dim_v = key.shape[-1], 0 if call.value is None else call.value.shape[-1]
        heads, heads_kv = 0 if query is None else query.shape[-2], key.shape[-2]
        block_heads = max(1, _BLOCK_ELEMENTS // next_power_of_two(max(dim, dim_v)))
        tensors: dict[str, Any] = dict(zip(_TENSOR_NAMES, (*call[:TENSORS], None), strict=True))
        tensors |= {"query": query, "rotated": None if query is None else torch.empty(query.shape, device="meta")}
        strides = {name: _strides(x, 4 if name in _HEADS_NAMES else 2) for name, x in tensors.items()}
        tensors["rotated"] = query
        dtypes = tuple(torch.float32 if x is None else _as_declared(name, x.dtype) for name, x in tensors.items())
        positions, pairs = (0, 0) if call.cos is None else call.cos.shape
        variant = Variant(
            dim, dim_v, pairs, call.rotary_offset, call.interleaved, call.offsets is not None,
            call.page_table is not None, call.k_descale is not None, call.v_descale is not None, block_heads,
            is_aligned=False, is_early=device.capability >= 90,
        )  # fmt: skip
        given = [name for name in _HEADS_NAMES if tensors[name] is not None]
        self._can_align = all(strides[name][3] == 1 and math.gcd(*strides[name][:3]) % _VECTOR == 0 for name in given)
        self._rows = [_TENSOR_NAMES.index(name) for name in given]
        self._given = [(place, strides[name]) for place, (name, x) in enumerate(tensors.items()) if x is not None]
        pages, page_size = call.key_cache.shape[:2]
        sizes = Sizes(len(call.lens), key.shape[-3], heads, heads_kv, pages, page_size, call.room, positions)
        self._arguments = [*((NULL, *each) for each in strides.values()), tuple(sizes)]
        blocks = ceil_div(heads_kv, block_heads) * (2 if dim_v else 1) + ceil_div(heads, block_heads)
        self._grid = key.shape[:-2].numel(), blocks
        self.kernel = functools.cache(
            lambda is_aligned: _load(dataclasses.replace(variant, is_aligned=is_aligned), dtypes, device, index)
        )

    def is_aligned(self, tensors: tuple[Any, ...]) -> bool:
        addresses = 0
        for place in self._rows:
            addresses |= tensors[place].data_ptr()
        return self._can_align and addresses % VECTOR_BYTES == 0

    def run(self, call: Append, rotated: Tensor | None) -> None:
        """On the current GPU. `rotated` is contiguous."""
        tensors, arguments = (*call[:TENSORS], rotated), self._arguments.copy()
        for place, strides in self._given:
            arguments[place] = (tensors[place], *strides)
        self.kernel(self.is_aligned(tensors)).launch(*self._grid, *arguments, call.k_factor, call.v_factor)


def _strides(tensor: Tensor | None, axes: int) -> tuple[int, ...]:
    """An axis that is absent or of size 1 gets stride 0, so that it broadcasts and is never misaligned."""
    own = (
        () if tensor is None else [step * (size > 1) for size, step in zip(tensor.shape, tensor.stride(), strict=True)]
    )
    return (*[0] * (axes - len(own)), *own)


def _as_declared(name: str, dtype: torch.dtype) -> torch.dtype:
    """The kernel writes float8 as bits, since Triton cannot convert to it on every GPU. `_store` tells which it is."""
    is_written = name in ("key_cache", "value_cache", "rotated")
    return torch.uint8 if is_written and dtype == torch.float8_e4m3fn else dtype


@functools.cache
def _load(variant: Variant, dtypes: tuple[torch.dtype, ...], device: Device, index: int | None) -> Compiled:
    long = Type("i64")
    boundary, stride = (VECTOR_BYTES, Type("i64", _VECTOR)) if variant.is_aligned else (1, long)
    types: dict[str, Any] = {
        name: Heads(Type(dtype, boundary), stride, stride, stride, long)
        if name in _HEADS_NAMES
        else Table(Type(dtype), long, long)
        for name, dtype in zip(_TENSOR_NAMES, dtypes, strict=True)
    }
    types |= {"sizes": Sizes._make([long] * len(Sizes._fields)), "k_factor": Type("fp32"), "v_factor": Type("fp32")}
    options = {"num_warps": 2, "launch_pdl": True} if variant.is_early else {"num_warps": 2}
    return _build(append_tokens, types, (variant,), device, options)


@triton.jit
def append_tokens(
    key_cache: Heads, value_cache: Heads, key: Heads, value: Heads, query: Heads, lens: Table, offsets: Table,
    page_table: Table, cos: Table, sin: Table, k_descale: Table, v_descale: Table, rotated: Heads, sizes: Sizes,
    k_factor: tl.tensor, v_factor: tl.tensor, V: tl.constexpr,
) -> None:  # fmt: skip
    if V.is_early:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()
    token = tl.program_id(0).to(tl.int64)
    row, column = token // sizes.row_tokens, token % sizes.row_tokens
    sequence, index, is_live = row, column, column >= 0
    if V.is_packed:
        sequence, index, is_live = _find_sequence(offsets, token, sizes.sequences)
    start = _entry(lens, 0, sequence).to(tl.int64)
    position = start + index
    is_live = is_live & (start >= 0) & (position >= 0)
    if V.pairs > 0:
        is_live = is_live & (position < sizes.positions)

    block, kv_blocks = tl.program_id(1).to(tl.int64), (sizes.heads_kv + V.block_heads - 1) // V.block_heads
    first_query_block = kv_blocks * (2 if V.dim_v > 0 else 1)
    lane = tl.arange(0, V.block_heads)[:, None]
    if block < first_query_block:
        head = block % kv_blocks * V.block_heads + lane
        exists, has_place = head < sizes.heads_kv, is_live & (position < sizes.room)
        page, slot = sequence, position
        if V.is_paged:
            entry = page_table.data + sequence * page_table.row_stride
            page = tl.load(entry + position // sizes.page_size * page_table.column_stride, has_place, 0).to(tl.int64)
            slot = position % sizes.page_size
        is_stored = exists & has_place & (page >= 0) & (page < sizes.pages)
        if block < kv_blocks:
            divisor = _divisor(k_descale, k_factor, sequence, head, exists, V.has_k_descale)
            keys = _head(key, row, column, head), _head(key_cache, page, slot, head)
            _move(*keys, exists, is_stored, divisor, cos, sin, position, is_live, V.dim, V.pairs, V)
        elif V.dim_v > 0:
            divisor = _divisor(v_descale, v_factor, sequence, head, exists, V.has_v_descale)
            values = _head(value, row, column, head), _head(value_cache, page, slot, head)
            _move(*values, exists, is_stored, divisor, cos, sin, position, is_live, V.dim_v, 0, V)
    elif V.pairs > 0:
        head = (block - first_query_block) * V.block_heads + lane
        exists = head < sizes.heads
        queries = _head(query, row, column, head), _head(rotated, row, column, head)
        _move(*queries, exists, exists, 1.0, cos, sin, position, is_live, V.dim, V.pairs, V)


@triton.jit
def _entry(table: Table, row: tl.tensor, column: tl.tensor) -> tl.tensor:
    return tl.load(table.data + row * table.row_stride + column * table.column_stride)


@triton.jit
def _find_sequence(offsets: Table, token: tl.tensor, sequences: tl.tensor) -> tl.tuple:
    """A wide search, since each round waits for memory. It ends on some sequence whatever the offsets hold."""
    first, count = token * 0, sequences + token * 0
    while count > 1:
        step = (count + _PROBES - 1) // _PROBES
        probe = tl.arange(0, _PROBES) * step
        starts = tl.load(offsets.data + (first + probe) * offsets.column_stride, probe < count, 0)
        skipped = tl.max(tl.where((probe < count) & (starts <= token), probe, 0))
        first, count = first + skipped, tl.minimum(step, count - skipped)
    begin, end = _entry(offsets, 0, first).to(tl.int64), _entry(offsets, 0, first + 1).to(tl.int64)
    return first, token - begin, (begin <= token) & (token < end)


@triton.jit
def _divisor(
    descale: Table, factor: tl.tensor, sequence: tl.tensor, head: tl.tensor, exists: tl.tensor, IS_GIVEN: tl.constexpr
) -> tl.tensor:
    if IS_GIVEN:
        return _entry(descale, sequence, tl.where(exists, head, 0)).to(tl.float32)
    else:
        return tl.full(head.shape, factor, tl.float32)


@triton.jit
def _head(tensor: Heads, row: tl.tensor, token: tl.tensor, head: tl.tensor) -> tl.tuple:
    """Where those heads start, and the step along them."""
    start = tensor.data + row * tensor.batch_stride + token * tensor.token_stride + head * tensor.head_stride
    return start, tensor.dim_stride


@triton.jit
def _move(
    source: tl.tuple, target: tl.tuple, exists: tl.tensor, is_stored: tl.tensor, divisor: tl.tensor, cos: Table,
    sin: Table, position: tl.tensor, is_turned: tl.tensor, DIM: tl.constexpr, PAIRS: tl.constexpr, V: tl.constexpr,
) -> None:  # fmt: skip
    """Copies heads, and rotates PAIRS pairs of their dims. All loads come first, so that they wait together."""
    START: tl.constexpr = V.rotary_offset
    if DIM > 2 * PAIRS:
        dim = tl.arange(0, triton.next_power_of_2(DIM))[None, :]
        is_plain = dim < DIM
        if PAIRS > 0:
            is_plain = is_plain & ((dim < START) | (dim >= START + 2 * PAIRS))
        plain = _load_dims(source, dim, exists & is_plain, V)
    if PAIRS > 0:
        BLOCK: tl.constexpr = triton.next_power_of_2(PAIRS)
        pair, both = tl.arange(0, BLOCK)[None, :], tl.arange(0, 2 * BLOCK)[None, :]
        if V.interleaved:
            pairs = _load_dims(source, START + both, exists & (both < 2 * PAIRS), V)
            x, y = tl.split(tl.reshape(pairs, (V.block_heads, BLOCK, 2)))
        else:
            x = _load_dims(source, START + pair, exists & (pair < PAIRS), V)
            y = _load_dims(source, START + PAIRS + pair, exists & (pair < PAIRS), V)
        has_angle = is_turned & (pair < PAIRS)
        c = tl.load(cos.data + position * cos.row_stride + pair * cos.column_stride, has_angle, 0.0).to(x.dtype)
        s = tl.load(sin.data + position * sin.row_stride + pair * sin.column_stride, has_angle, 0.0).to(x.dtype)
        x, y = tl.where(is_turned, x * c - y * s, x), tl.where(is_turned, x * s + y * c, y)
        if V.interleaved:
            _store(target, START + both, tl.interleave(x, y), is_stored & (both < 2 * PAIRS), divisor, V)
        else:
            _store(target, START + pair, x, is_stored & (pair < PAIRS), divisor, V)
            _store(target, START + PAIRS + pair, y, is_stored & (pair < PAIRS), divisor, V)
    if DIM > 2 * PAIRS:
        _store(target, dim, plain, is_stored & is_plain, divisor, V)


@triton.jit
def _load_dims(heads: tl.tuple, dim: tl.tensor, mask: tl.tensor, V: tl.constexpr) -> tl.tensor:
    given = tl.load(heads[0] + (dim if V.is_aligned else dim * heads[1]), mask, 0.0)
    return given.to(tl.float64 if given.dtype == tl.float64 else tl.float32)


@triton.jit
def _store(heads: tl.tuple, dim: tl.tensor, x: tl.tensor, mask: tl.tensor, divisor: tl.tensor, V: tl.constexpr) -> None:
    dtype: tl.constexpr = heads[0].dtype.element_ty
    pointers = heads[0] + (dim if V.is_aligned else dim * heads[1])
    if dtype == tl.uint8:
        tl.store(pointers, _encode(tl.div_rn(x.to(tl.float32), divisor), 3, 7, 448.0), mask)
    elif dtype == tl.float8e5:
        tl.store(pointers, _encode(tl.div_rn(x.to(tl.float32), divisor), 2, 15, 57344.0).to(dtype, bitcast=True), mask)
    else:
        tl.store(pointers, x.to(dtype), mask)


@triton.jit
def _encode(x: tl.tensor, MANTISSA: tl.constexpr, BIAS: tl.constexpr, TOP: tl.constexpr) -> tl.tensor:
    """A float8's bits: saturated, and rounded to the nearest with ties to even."""
    DROPPED: tl.constexpr = 23 - MANTISSA
    size = tl.minimum(tl.abs(x), TOP)
    bits = size.to(tl.int32, bitcast=True)
    normal = (bits - ((127 - BIAS) << 23) + ((1 << DROPPED - 1) - 1) + (bits >> DROPPED & 1)) >> DROPPED
    # Added to this power of two, a number is rounded to the subnormals' step, and the low bits count the steps.
    subnormal = (size + 2.0 ** (DROPPED + 1 - BIAS)).to(tl.int32, bitcast=True) & 0xFF
    magnitude = tl.where(x != x, 0x7F, tl.where(size < 2.0 ** (1 - BIAS), subnormal, normal))
    return (magnitude | (x.to(tl.int32, bitcast=True) >> 24 & 0x80)).to(tl.uint8)
