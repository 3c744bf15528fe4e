"""Tiles of rows of any head dim.

Triton's shapes are powers of two, so a tile is a tuple of one or two parts: 192 is 128 + 64, and 72 is 64 + 16.
"""

import dataclasses

import triton
import triton.language as tl

from unattn.kernels.triton.arguments import Rows
from unattn.kernels.triton.products import multiply
from unattn.kernels.triton.variant import Variant


@dataclasses.dataclass(frozen=True)
class Columns:
    dim: int
    first: int  # the widths of the parts
    second: int  # or 0


@triton.constexpr_function
def key_columns(variant: Variant) -> Columns:
    return _columns(variant.dim, variant.splits_float32)


@triton.constexpr_function
def value_columns(variant: Variant) -> Columns:
    return _columns(variant.dim_v, variant.splits_float32)


@triton.constexpr_function
def _columns(dim: int, is_split: bool) -> Columns:
    """The terms of a split part under 64 columns would have another swizzle, and meet miscompilation.py."""
    whole = max(16, 1 << (dim - 1).bit_length())
    rest = max(64 if is_split else 16, 1 << (dim - whole // 2 - 1).bit_length())
    return Columns(dim, whole // 2, rest) if rest < whole // 2 else Columns(dim, whole, 0)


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
    first = _widen(_load_part(pointers, wanted, 0, COLUMNS.first, COLUMNS.dim), dtype)
    if COLUMNS.second == 0:
        return (first,)
    else:
        return first, _widen(_load_part(pointers, wanted, COLUMNS.first, COLUMNS.second, COLUMNS.dim), dtype)


@triton.jit
def _load_part(
    pointers: tl.tensor, wanted: tl.tensor, START: tl.constexpr, WIDTH: tl.constexpr, DIM: tl.constexpr
) -> tl.tensor:
    column = START + tl.arange(0, WIDTH)[None, :]
    if wanted is not None:
        return tl.load(pointers[:, None] + column, wanted[:, None] & (column < DIM), 0.0)
    elif START + WIDTH > DIM:
        return tl.load(pointers[:, None] + column, column < DIM, 0.0)
    else:
        return tl.load(pointers[:, None] + column)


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
        column = part * COLUMNS.first + tl.arange(0, tile[part].shape[1])[None, :]
        kept = tile[part] if live is None else tl.where(live[:, None], tile[part], 0.0)
        is_written = owned[:, None] & (column < COLUMNS.dim)
        tl.store(pointers[:, None] + column, kept.to(pointers.dtype.element_ty), is_written)


@triton.jit
def zero_rows(ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tuple:
    first = tl.full((ROWS, COLUMNS.first), 0.0, tl.float32)
    if COLUMNS.second == 0:
        return (first,)
    else:
        return first, tl.full((ROWS, COLUMNS.second), 0.0, tl.float32)


@triton.jit
def scale_rows(tile: tl.tuple, factor: tl.tensor) -> tl.tuple:
    if len(tile) == 1:
        return (tile[0] * factor,)
    else:
        return tile[0] * factor, tile[1] * factor


@triton.jit
def add_scaled(sums: tl.tuple, tile: tl.tuple, factor: tl.tensor) -> tl.tuple:
    """sums + tile * factor"""
    if len(tile) == 1:
        return (tl.fma(tile[0], factor, sums[0]),)
    else:
        return tl.fma(tile[0], factor, sums[0]), tl.fma(tile[1], factor, sums[1])


@triton.jit
def all_products(a: tl.tuple, b: tl.tuple, SPLIT: tl.constexpr = False, addend: tl.tensor = None) -> tl.tensor:
    """a @ b.T + addend"""
    products = multiply(a[0], b[0], addend, True, SPLIT)
    if len(a) == 2:
        products = multiply(a[1], b[1], products, True, SPLIT)
    return products


@triton.jit
def paired_products(a: tl.tuple, b: tl.tuple) -> tl.tensor:
    """The diagonal of a @ b.T"""
    products = tl.sum(a[0].to(tl.float32) * b[0].to(tl.float32), 1)
    if len(a) == 2:
        products += tl.sum(a[1].to(tl.float32) * b[1].to(tl.float32), 1)
    return products


@triton.jit
def add_weighted(sums: tl.tuple, weights: tl.tensor, tile: tl.tuple, SPLIT: tl.constexpr = False) -> tl.tuple:
    """sums + weights @ tile"""
    narrowed = weights.to(tile[0].dtype)
    first = multiply(narrowed, tile[0], sums[0], False, SPLIT)
    if len(tile) == 1:
        return (first,)
    else:
        return first, multiply(narrowed, tile[1], sums[1], False, SPLIT)
