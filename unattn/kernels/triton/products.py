"""Matrix products, and those of float32 on the tensor cores."""

import triton
import triton.language as tl


@triton.jit
def multiply(
    a: tl.tensor, b: tl.tensor, addend: tl.tensor, TRANSPOSE_B: tl.constexpr, SPLIT: tl.constexpr
) -> tl.tensor:
    """a @ b + addend, which may be None. With SPLIT, both are float32 and go in as three bfloat16 terms each."""
    if SPLIT:
        a_high, a_middle, a_low = _split(a)
        b_high, b_middle, b_low = _split(b)
        if TRANSPOSE_B:  # after the split, which the tile's other product can then share
            b_high, b_middle, b_low = tl.trans(b_high), tl.trans(b_middle), tl.trans(b_low)
        # The three products that are left out come to less than a rounding. Tensor cores truncate their sums, so the
        # small ones go first, and the addend stays out.
        small = tl.dot(a_middle, b_middle, tl.dot(a_low, b_high, tl.dot(a_high, b_low)))
        product = tl.dot(a_high, b_high, tl.dot(a_middle, b_high, tl.dot(a_high, b_middle, small)))
        return product if addend is None else product + addend
    else:
        return tl.dot(a, tl.trans(b) if TRANSPOSE_B else b, addend, input_precision="ieee")


@triton.jit
def _split(x: tl.tensor) -> tl.tuple:
    """Their sum is exactly x, down to 2**-110. The first is truncated, since rounding could overflow it."""
    high = (x.to(tl.uint32, bitcast=True) >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True)
    rest = x - high.to(tl.float32)
    middle = rest.to(tl.bfloat16)
    return high, middle, (rest - middle.to(tl.float32)).to(tl.bfloat16)
