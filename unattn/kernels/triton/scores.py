"""From dot products to scores, and in the backward pass to their gradients.

`head`, `token` and `key` broadcast to the tile, which may have queries or keys as its rows.
"""

import math

import triton
import triton.language as tl

from unattn.kernels.triton.arguments import Call
from unattn.kernels.triton.dropout import is_kept
from unattn.kernels.triton.sequences import Sequence, is_shown, load_per_head

INF = tl.constexpr(math.inf)
LOG2_E = tl.constexpr(math.log2(math.e))
_LOWEST_FLOAT32 = tl.constexpr(-3.4e38)


@triton.jit
def score(
    products: tl.tensor,
    call: Call,
    sequence: Sequence,
    head: tl.tensor,
    token: tl.tensor,
    key: tl.tensor,
    V: tl.constexpr,
    EDGE: tl.constexpr,
) -> tl.tuple:
    """The scores, in units of `score_unit` and -inf where hidden, and the derivative of the softcap."""
    scores = products
    cap_slope = 1.0
    if V.softcap:
        squashed = _tanh(products * (sequence.scale / call.softcap), V.hardware_tanh)
        scores = squashed * call.softcap
        cap_slope = tl.fma(-squashed, squashed, 1.0)
    elif not V.defers_scale:
        scores = products * sequence.scale

    level = token + sequence.shift
    if V.alibi:
        slope = load_per_head(call.slopes, sequence.number, head, 0.0)
        scores -= slope * tl.abs((key - level).to(tl.float32))
    if V.additive_mask:
        scores += _to_float32(_load_mask(call, sequence, head, token, key, V))
    elif V.mask == "aligned" or V.mask == "strided":
        scores = tl.where(_load_mask(call, sequence, head, token, key, V) != 0, scores, -INF)

    if EDGE:
        start = level - call.left
        width = tl.maximum(tl.minimum(level + call.right + 1, sequence.kv.length) - start, 0)
        visible = (key - start).to(tl.uint32) < width.to(tl.uint32)  # one comparison tests both ends
        if V.mask == "keys" and not V.additive_mask:
            visible &= is_shown(call, sequence, key, sequence.kv.length)
        scores = tl.where(visible, scores, -INF)
    return scores, cap_slope


@triton.jit
def score_unit(sequence: Sequence, V: tl.constexpr) -> tl.tensor:
    return sequence.scale if V.defers_scale else 1.0


@triton.jit
def finite_or_zero(peak: tl.tensor) -> tl.tensor:
    """What to subtract from scores whose maximum is `peak`, without making -inf - -inf."""
    return tl.where(peak == -INF, 0.0, peak)


@triton.jit
def advance_softmax(scores: tl.tensor, peak: tl.tensor, total: tl.tensor, to_base_2: tl.tensor) -> tl.tuple:
    """One tile of an online softmax: its weights, the decay of the earlier ones, and the new peak and total."""
    new_peak = tl.maximum(peak, tl.max(scores, 1))
    base = finite_or_zero(new_peak)
    # Subtract, then scale: a fused multiply-add would leave a huge peak's rounding error in the exponent.
    weights = tl.exp2((scores - base[:, None]) * to_base_2)
    decay = tl.exp2((peak - base) * to_base_2)
    return weights, decay, new_peak, tl.fma(total, decay, tl.sum(weights, 1))


@triton.jit
def pack_statistics(lse: tl.tensor, delta: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """What `differentiate` needs of a query, in one int64 so that it takes one load. Zero is valid."""
    # Without a deferred scale, the LSE may be finfo.min, which would overflow in base 2.
    normaliser = finite_or_zero(lse) * (-LOG2_E if V.defers_scale else -1.0)
    return (delta.to(tl.int32, bitcast=True).to(tl.int64) << 32) | normaliser.to(tl.uint32, bitcast=True).to(tl.int64)


@triton.jit
def unpack_statistics(statistics: tl.tensor) -> tl.tuple:
    normaliser = statistics.to(tl.int32).to(tl.float32, bitcast=True)
    return normaliser, (statistics >> 32).to(tl.int32).to(tl.float32, bitcast=True)


@triton.jit
def redo_softmax(scores: tl.tensor, normaliser: tl.tensor, scale: tl.tensor, V: tl.constexpr) -> tl.tensor:
    exponent = tl.fma(scores, scale * LOG2_E, normaliser) if V.defers_scale else (scores + normaliser) * LOG2_E
    # The rounding of a huge LSE could otherwise overflow a probability.
    return tl.exp2(tl.minimum(exponent, 0.0, tl.PropagateNan.ALL))


@triton.jit
def differentiate(
    products: tl.tensor,
    grad_weights: tl.tensor,
    statistics: tl.tensor,
    call: Call,
    sequence: Sequence,
    seed: tl.tensor,
    head: tl.tensor,
    token: tl.tensor,
    key: tl.tensor,
    V: tl.constexpr,
    EDGE: tl.constexpr,
) -> tl.tuple:
    """The values' weights (less dropout's scale), the scores' gradient, and the derivative of the softcap."""
    normaliser, delta = unpack_statistics(statistics)
    scores, cap_slope = score(products, call, sequence, head, token, key, V, EDGE)
    probabilities = redo_softmax(scores, normaliser, sequence.scale, V)
    weights = probabilities
    if V.dropout:
        kept = is_kept(call, sequence, seed, head, token, key)
        weights = tl.where(kept, probabilities, 0.0)
        grad_weights = tl.where(kept, grad_weights * call.keep_scale, 0.0)
    return weights, probabilities * (grad_weights - delta), cap_slope


@triton.jit
def _load_mask(
    call: Call, sequence: Sequence, head: tl.tensor, token: tl.tensor, key: tl.tensor, V: tl.constexpr
) -> tl.tensor:
    mask = call.mask
    row = mask.data + sequence.number.to(tl.int64) * mask.sequence_stride
    if V.mask == "keys":
        return tl.load(row + key.to(tl.int64) * mask.key_stride, key < sequence.kv.length, 0.0)
    else:
        rows = row + head.to(tl.int64) * mask.head_stride + token.to(tl.int64) * mask.query_stride
        live = token < sequence.q.length
        if V.mask == "aligned":  # a bound that is a multiple of the vector keeps the load vectorised
            return tl.load(rows + key, live & (key < mask.columns), 0.0)
        else:
            return tl.load(rows + key.to(tl.int64) * mask.key_stride, live & (key < sequence.kv.length), 0.0)


@triton.jit
def _to_float32(bias: tl.tensor) -> tl.tensor:
    if bias.dtype == tl.float64:  # whose finfo.min must stay finite
        bias = tl.where((bias < _LOWEST_FLOAT32) & (bias != -INF), _LOWEST_FLOAT32, bias)
    return bias.to(tl.float32)


@triton.jit
def _tanh(x: tl.tensor, HARDWARE: tl.constexpr) -> tl.tensor:
    if HARDWARE:
        return tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, is_pure=True, pack=1)
    else:
        # The closed form cancels near zero, where the Taylor series is exact to float32.
        square = x * x
        series = tl.fma(tl.fma(tl.fma(square, 62 / 2835, -17 / 315), square, 2 / 15), square, -1 / 3)
        closed = 1 - 2 / (tl.exp2(x * (2 * LOG2_E)) + 1)
        return tl.where(square < 0.09, tl.fma(series * square, x, x), closed)
