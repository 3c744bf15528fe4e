"""The functions that printed score and mask functions call. All but the `fast_*` are as precise as torch's."""

import math
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

_TWO_LOG2_E = tl.constexpr(2 * math.log2(math.e))


def _from_libdevice(name: str, in_torch: Callable[..., torch.Tensor]) -> Any:
    """Triton's interpreter has no libdevice, so torch stands in for it there."""
    if not triton.knobs.runtime.interpret:
        return getattr(libdevice, name)
    from triton.runtime.interpreter import TensorHandle

    def interpreted(*operands: tl.tensor) -> tl.tensor:
        operands = tl.broadcast(*operands) if len(operands) == 2 else operands
        result = in_torch(*(torch.tensor(x.handle.data, device="cpu") for x in operands))
        return tl.tensor(TensorHandle(result.numpy(), operands[0].dtype), operands[0].type)

    return interpreted


cos = _from_libdevice("cos", torch.cos)
erf = _from_libdevice("erf", torch.erf)
exp = _from_libdevice("exp", torch.exp)
exp2 = _from_libdevice("exp2", torch.exp2)
expm1 = _from_libdevice("expm1", torch.expm1)
log = _from_libdevice("log", torch.log)
log10 = _from_libdevice("log10", torch.log10)
log1p = _from_libdevice("log1p", torch.log1p)
log2 = _from_libdevice("log2", torch.log2)
power = _from_libdevice("pow", torch.pow)
sin = _from_libdevice("sin", torch.sin)
tanh = _from_libdevice("tanh", torch.tanh)
truncate = _from_libdevice("trunc", torch.trunc)
_fmod = _from_libdevice("fmod", torch.fmod)


@triton.jit
def gather(pointers: tl.tensor, IS_NVIDIA: tl.constexpr) -> tl.tensor:
    """Loads an element for each pair, in the thread that has its score.

    `tl.load` would pass them through shared memory in a layout of its own, and repeat the softmax in that layout.
    """
    if IS_NVIDIA:
        dtype: tl.constexpr = pointers.dtype.element_ty
        BITS: tl.constexpr = dtype.primitive_bitwidth
        bits = tl.inline_asm_elementwise(
            _load_instruction(BITS), "=l,l" if BITS == 64 else "=r,l", [pointers.to(tl.int64)],
            tl.int64 if BITS == 64 else tl.int32, is_pure=True, pack=1,
        )  # fmt: skip
        return bits.to(tl.core.get_int_dtype(BITS, True)).to(dtype, bitcast=True)
    else:
        return tl.load(pointers)


@triton.constexpr_function
def _load_instruction(bits: int) -> str:
    return f"ld.global.nc.u{bits} $0, [$1];"


@triton.jit
def minimum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.minimum(a, b, tl.PropagateNan.ALL)


@triton.jit
def maximum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b, tl.PropagateNan.ALL)


@triton.jit
def divide(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.div_rn(a, b) if a.dtype == tl.float32 else a / b


@triton.jit
def sqrt(x: tl.tensor) -> tl.tensor:
    return tl.sqrt_rn(x) if x.dtype == tl.float32 else tl.sqrt(x)


@triton.jit
def round_to_even(x: tl.tensor) -> tl.tensor:
    """AMD's libdevice has no rint in Triton 3.6, and none for float64 in 3.7."""
    whole = truncate(x)
    rest, is_odd = tl.abs(x - whole), truncate(whole * 0.5) * 2 != whole
    return tl.where((rest > 0.5) | ((rest == 0.5) & is_odd), tl.where(x < 0, whole - 1, whole + 1), whole)


@triton.jit
def _magnitude(x: tl.tensor) -> tl.tensor:
    """Triton finds runs of equal quotients as if no dividend were negative, so only magnitudes are divided."""
    return tl.abs(x).to(tl.uint64 if x.dtype == tl.int64 else tl.uint32)


@triton.jit
def truncate_divide(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    quotient = (_magnitude(a) // _magnitude(b)).to(a.dtype)
    return tl.where((a ^ b) < 0, -quotient, quotient)


@triton.jit
def c_remainder(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """It has the sign of `a`."""
    if a.dtype.is_floating():
        return _fmod(a, b)
    else:
        rest = (_magnitude(a) % _magnitude(b)).to(a.dtype)
        return tl.where(a < 0, -rest, rest)


@triton.jit
def _truncation_rounds_up(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return (c_remainder(a, b) != 0) & ((a ^ b) < 0)


@triton.jit
def floor_divide(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return truncate_divide(a, b) - _truncation_rounds_up(a, b).to(a.dtype)


@triton.jit
def modulo(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """It has the sign of `b`."""
    return c_remainder(a, b) + tl.where(_truncation_rounds_up(a, b), b, 0)


@triton.jit
def to_bfloat16(x: tl.tensor) -> tl.tensor:
    """Rounds to even by the bits, since the interpreter's own conversion truncates."""
    wide = x.to(tl.float32)
    bits = wide.to(tl.int32, bitcast=True)
    rounded = tl.where(wide == wide, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FC0)
    return rounded.to(tl.int16).to(tl.bfloat16, bitcast=True)


@triton.jit
def fast_tanh(x: tl.tensor, HARDWARE: tl.constexpr) -> tl.tensor:
    if HARDWARE:
        return tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, is_pure=True, pack=1)
    else:
        # The closed form cancels near zero, where the Taylor series is exact to float32.
        square = x * x
        series = tl.fma(tl.fma(tl.fma(square, 62 / 2835, -17 / 315), square, 2 / 15), square, -1 / 3)
        closed = 1 - 2 / (tl.exp2(x * _TWO_LOG2_E) + 1)
        return tl.where(square < 0.09, tl.fma(series * square, x, x), closed)


@triton.jit
def term_range(term: tl.tensor) -> tl.tuple:
    """The least and the greatest of each column, in float64. Both are NaN if any of it is."""
    if term.dtype.is_floating():
        term = term.to(tl.float64 if term.dtype == tl.float64 else tl.float32)
        poison = tl.sum(tl.where(term == term, 0.0, term), 0)
        return (tl.min(term, 0) + poison).to(tl.float64), (tl.max(term, 0) + poison).to(tl.float64)
    else:
        term = term.to(tl.int64 if term.dtype == tl.int64 else tl.int32)
        return tl.min(term, 0).to(tl.float64), tl.max(term, 0).to(tl.float64)
