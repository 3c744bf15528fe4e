"""Tiles of rows of any head dim.

Triton's shapes are powers of two, so a tile is a tuple of parts: 192 is 128 + 64, and 72 is 64 + 16.
"""

import dataclasses
import math

import triton
import triton.language as tl

from unattn.kernels.triton.arguments import Rows
from unattn.kernels.triton.products import multiply
from unattn.kernels.triton.variant import Variant

# Narrower parts of split float32 would have another swizzle, and meet miscompilation.py. Wider ones spill registers.
_SPLIT_WIDTH = 64
_MOST_HELD_PARTS = 4  # of that width, with which two programs fit a multiprocessor


@dataclasses.dataclass(frozen=True)
class Columns:
    dim: int
    parts: int
    width: int  # of each part but the last
    last_width: int
    is_lazy: bool = False  # each product loads a part when it comes to it, so that only one takes up room


@triton.constexpr_function
def key_columns(variant: Variant, lazily: bool = False) -> Columns:
    """Only split float32 is ever loaded `lazily`."""
    return _columns(variant.dim, variant.splits_float32, lazily)


@triton.constexpr_function
def value_columns(variant: Variant, lazily: bool = False) -> Columns:
    return _columns(variant.dim_v, variant.splits_float32, lazily)


@triton.constexpr_function
def held_value_columns(variant: Variant) -> Columns:
    """For the values or output gradients that a backward program uses at every step."""
    return value_columns(variant, key_columns(variant).parts + value_columns(variant).parts > _MOST_HELD_PARTS)


@triton.constexpr_function
def _columns(dim: int, is_split: bool, lazily: bool) -> Columns:
    if is_split and dim > _SPLIT_WIDTH:
        return Columns(dim, math.ceil(dim / _SPLIT_WIDTH), _SPLIT_WIDTH, _SPLIT_WIDTH, lazily)
    whole = max(16, 1 << (dim - 1).bit_length())
    rest = max(16, 1 << (dim - whole // 2 - 1).bit_length())
    return Columns(dim, 2, whole // 2, rest) if rest < whole // 2 and not is_split else Columns(dim, 1, whole, whole)


@triton.constexpr_function
def _width(columns: Columns, part: int) -> int:
    return columns.width if part + 1 < columns.parts else columns.last_width


@triton.jit
def row_pointers(rows: Rows, batch: tl.tensor, token: tl.tensor, head: tl.tensor) -> tl.tensor:
    first = rows.data.to(tl.pointer_type(tl.int8)) + batch.to(tl.int64) * rows.batch_stride
    pointers = first + _wide_product(head, rows.head_stride) + _wide_product(token, rows.token_stride)
    return pointers.to(rows.data.dtype)


@triton.jit
def _wide_product(index: tl.tensor, stride: tl.tensor) -> tl.tensor:
    """Only if both are unsigned does it compile to one instruction inside a loop."""
    return index.to(tl.uint32).to(tl.int64) * stride.to(tl.uint32).to(tl.int64)


@triton.jit
def load_rows(pointers: tl.tensor, wanted: tl.tensor, COLUMNS: tl.constexpr, dtype: tl.constexpr) -> tl.tuple:
    """Rows that are not `wanted` are zero. None wants them all."""
    tile: tl.tuple = ()
    for part in tl.static_range(tl.constexpr(COLUMNS.parts)):
        column = part * COLUMNS.width + tl.arange(0, _width(COLUMNS, part))[None, :]
        if wanted is not None:
            source: tl.tuple = pointers[:, None] + column, wanted[:, None] & (column < COLUMNS.dim)
        elif part * COLUMNS.width + _width(COLUMNS, part) > COLUMNS.dim:
            source = pointers[:, None] + column, column < COLUMNS.dim
        else:
            source = (pointers[:, None] + column,)
        tile += (source if COLUMNS.is_lazy else _widen(_load(source, False), dtype),)
    return tile


@triton.jit
def _load(source: tl.tuple, VOLATILE: tl.constexpr) -> tl.tensor:
    """`source` has the pointers, and their mask if they need one."""
    if len(source) == 2:
        return tl.load(source[0], source[1], 0.0, volatile=VOLATILE)
    else:
        return tl.load(source[0], volatile=VOLATILE)


@triton.jit
def _loaded(part: tl.tensor) -> tl.tensor:
    """A lazy part is its source. Its load is volatile, or the compiler would merge it with others and keep the part."""
    return part if isinstance(part, tl.tensor) else _widen(_load(part, True), tl.float32)


@triton.jit
def _widen(stored: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    if stored.dtype == tl.uint8:
        # e4m3's bits, moved into a float16, are its value over 256, subnormals included.
        bits = stored.to(tl.int32)
        moved = tl.where((bits & 0x7F) == 0x7F, 0x7FFF, ((bits & 0x80) << 8) | ((bits & 0x7F) << 7))
        return (moved.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * 256).to(dtype)
    elif stored.dtype.is_fp8() and dtype == tl.bfloat16:  # the direct conversion runs on a slow unit
        return stored.to(tl.float16).to(tl.float32).to(dtype)
    else:
        return stored.to(dtype)


@triton.jit
def store_rows(pointers: tl.tensor, tile: tl.tuple, owned: tl.tensor, live: tl.tensor, COLUMNS: tl.constexpr) -> None:
    """Writes the `owned` rows, as zeros unless they are `live`. None makes them all live."""
    for part in tl.static_range(len(tile)):
        column = part * COLUMNS.width + tl.arange(0, tile[part].shape[1])[None, :]
        kept = tile[part] if live is None else tl.where(live[:, None], tile[part], 0.0)
        is_written = owned[:, None] & (column < COLUMNS.dim)
        tl.store(pointers[:, None] + column, kept.to(pointers.dtype.element_ty), is_written)


@triton.jit
def zero_rows(ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tuple:
    tile: tl.tuple = ()
    for part in tl.static_range(tl.constexpr(COLUMNS.parts)):
        tile += (tl.full((ROWS, _width(COLUMNS, part)), 0.0, tl.float32),)
    return tile


@triton.jit
def scale_rows(tile: tl.tuple, factor: tl.tensor) -> tl.tuple:
    scaled: tl.tuple = ()
    for part in tl.static_range(len(tile)):
        scaled += (tile[part] * factor,)
    return scaled


@triton.jit
def add_scaled(sums: tl.tuple, tile: tl.tuple, factor: tl.tensor) -> tl.tuple:
    """sums + tile * factor"""
    added: tl.tuple = ()
    for part in tl.static_range(len(tile)):
        added += (tl.fma(tile[part], factor, sums[part]),)
    return added


@triton.jit
def all_products(a: tl.tuple, b: tl.tuple, SPLIT: tl.constexpr = False, addend: tl.tensor = None) -> tl.tensor:
    """a @ b.T + addend"""
    products = addend
    for part in tl.static_range(len(a)):
        products = multiply(_loaded(a[part]), _loaded(b[part]), products, True, SPLIT)
    return products


@triton.jit
def paired_products(a: tl.tuple, b: tl.tuple) -> tl.tensor:
    """The diagonal of a @ b.T"""
    products = tl.sum(_loaded(a[0]).to(tl.float32) * b[0].to(tl.float32), 1)
    for part in tl.static_range(1, len(a)):
        products += tl.sum(_loaded(a[part]).to(tl.float32) * b[part].to(tl.float32), 1)
    return products


@triton.jit
def add_weighted(sums: tl.tuple, weights: tl.tensor, tile: tl.tuple, SPLIT: tl.constexpr = False) -> tl.tuple:
    """sums + weights @ tile"""
    added: tl.tuple = ()
    for part in tl.static_range(len(tile)):
        factor = _loaded(tile[part])
        added += (multiply(weights.to(factor.dtype), factor, sums[part], False, SPLIT),)
    return added
