"""From dot products to scores, and in the backward pass to their gradients.

`head`, `token` and `key` broadcast to the tile, which may have queries or keys as its rows.
"""

import math

import triton
import triton.language as tl

from unattn.kernels.triton.arguments import Call
from unattn.kernels.triton.dropout import is_kept
from unattn.kernels.triton.sequences import Sequence, Span, is_shown, load_per_head

INF = tl.constexpr(math.inf)
LOG2_E = tl.constexpr(math.log2(math.e))
_HUGE_EXPONENT = tl.constexpr(2.0**26)
_FLOAT16_LIFT = tl.constexpr(13.0)  # rounding adds at most 2, and 2**16 overflows
_EXPONENT_BITS = tl.constexpr(0x7F800000)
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
) -> tl.tuple:
    """The scores, in units of `score_unit` and -inf where a full mask hides them, and their slope.

    The slope is the derivative by the scaled products. Every pass gets its scores here and nowhere else.
    """
    scores, slope = products, 1.0
    if V.softcap:
        scores, slope = _softcap(products, call, sequence, V)
    elif not V.defers_scale and not V.additive_mask:
        scores = products * sequence.scale
    if V.additive_mask:
        bias = _to_float32(_load_mask(call, sequence, head, token, key, V))
        scores = scores + bias if V.softcap else tl.fma(products, sequence.scale, bias)
    if V.alibi:
        scores = _alibi(scores, call, sequence, head, token, key)
    if not V.additive_mask and (V.mask == "aligned" or V.mask == "strided"):
        scores = tl.where(_load_mask(call, sequence, head, token, key, V) != 0, scores, -INF)
    return scores, slope


@triton.jit
def _softcap(products: tl.tensor, call: Call, sequence: Sequence, V: tl.constexpr) -> tl.tuple:
    squashed = _tanh(products * (sequence.scale / call.softcap), V.hardware_tanh)
    return squashed * call.softcap, tl.fma(-squashed, squashed, 1.0)


@triton.jit
def _alibi(
    scores: tl.tensor, call: Call, sequence: Sequence, head: tl.tensor, token: tl.tensor, key: tl.tensor
) -> tl.tensor:
    rate = load_per_head(call.slopes, sequence.number, head, 0.0)
    return scores - rate * tl.abs((key - (token + sequence.shift)).to(tl.float32))


@triton.jit
def is_visible(call: Call, sequence: Sequence, token: tl.tensor, key: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """By the lengths, the band and a bool mask over the keys. Only a tile on an edge needs to ask."""
    if key.shape[1] == 1:  # the bounds are worked out for the rows, of which a thread has few
        visible = _is_in_band(token, sequence.q, key, sequence.kv, -sequence.shift, call.right, call.left)
    else:
        visible = _is_in_band(key, sequence.kv, token, sequence.q, sequence.shift, call.left, call.right)
    if V.mask == "keys" and not V.additive_mask:
        visible &= is_shown(call, sequence, key, sequence.kv.length)
    return visible


@triton.jit
def _is_in_band(
    column: tl.tensor, columns: Span, row: tl.tensor, rows: Span, shift: tl.tensor, before: tl.tensor, after: tl.tensor
) -> tl.tensor:
    start = row + shift - before
    end = tl.minimum(row + shift + after + 1, columns.length)
    width = tl.where(row < rows.length, tl.maximum(end - start, 0), 0)
    return (column - start).to(tl.uint32) < width.to(tl.uint32)  # one comparison tests both ends


@triton.jit
def score_unit(sequence: Sequence, V: tl.constexpr) -> tl.tensor:
    return sequence.scale if V.defers_scale else 1.0


@triton.jit
def finite_or_zero(peak: tl.tensor) -> tl.tensor:
    """What to subtract from scores whose maximum is `peak`, without making -inf - -inf."""
    return tl.where(peak == -INF, 0.0, peak)


@triton.jit
def advance_softmax(
    scores: tl.tensor, peak: tl.tensor, total: tl.tensor, to_base_2: tl.tensor, dtype: tl.constexpr
) -> tl.tuple:
    """One tile of an online softmax: its weights for `dtype`, the earlier ones' decay, the peak and the total."""
    new_peak = tl.maximum(peak, tl.max(scores, 1))
    factor, offset, excess = _exponent_from(new_peak, to_base_2, dtype)
    weights = tl.exp2(tl.fma(scores, factor[:, None], -offset[:, None]))
    shift = excess - _exponent_from(peak, to_base_2, dtype)[2]
    decay = tl.exp2(tl.fma(peak - finite_or_zero(new_peak), to_base_2, shift))
    return weights, decay, new_peak, tl.fma(total, decay, tl.sum(weights, 1))


@triton.jit
def true_weight(peak: tl.tensor, to_base_2: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """What the weights of `advance_softmax` must be multiplied by, for the peak's to be exactly 1."""
    return tl.exp2(-_exponent_from(peak, to_base_2, dtype)[2])


@triton.jit
def _exponent_from(peak: tl.tensor, to_base_2: tl.tensor, dtype: tl.constexpr) -> tl.tuple:
    """An exponent is score * factor - offset, in one instruction. The offset's rounding leaves `excess` in each.

    Where that could overflow, float32 cannot tell scores apart anyway, and a power of two as the factor leaves none.
    float16 has only 14 doublings below 1, so there `excess` also lifts the weights clear of its subnormals.
    """
    base = finite_or_zero(peak)
    power_of_two = (to_base_2.to(tl.int32, bitcast=True) & _EXPONENT_BITS).to(tl.float32, bitcast=True)
    is_moderate = tl.abs(base * to_base_2) < _HUGE_EXPONENT
    factor = tl.where(is_moderate, to_base_2, power_of_two)
    offset = tl.fma(base, factor, tl.where(is_moderate, -_FLOAT16_LIFT, 0.0)) if dtype == tl.float16 else base * factor
    return factor, offset, tl.fma(base, factor, -offset)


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
    on_edge: tl.tensor,
    V: tl.constexpr,
) -> tl.tuple:
    """The values' weights (less dropout's scale), the scores' gradient, and their slope."""
    normaliser, delta = unpack_statistics(statistics)
    scores, slope = score(products, call, sequence, head, token, key, V)
    probabilities = redo_softmax(scores, normaliser, sequence.scale, V)
    weights = probabilities
    if V.dropout:
        kept = is_kept(call, sequence, seed, head, token, key)
        weights = tl.where(kept, probabilities, 0.0)
        grad_weights = tl.where(kept, grad_weights * call.keep_scale, 0.0)
    grad_scores = probabilities * (grad_weights - delta)
    if on_edge:  # last, since the statistics of a query past the end may be anything
        visible = is_visible(call, sequence, token, key, V)
        weights, grad_scores = tl.where(visible, weights, 0.0), tl.where(visible, grad_scores, 0.0)
    return weights, grad_scores, slope


@triton.jit
def _load_mask(
    call: Call, sequence: Sequence, head: tl.tensor, token: tl.tensor, key: tl.tensor, V: tl.constexpr
) -> tl.tensor:
    mask = call.mask
    row = mask.data + sequence.number.to(tl.int64) * mask.sequence_stride
    if V.mask == "keys":
        return tl.load(row + key.to(tl.int64) * mask.key_stride, key < sequence.kv.length, 0.0)
    else:
        token = tl.minimum(token, sequence.q.length - 1).to(tl.uint32)
        rows = row + head.to(tl.int64) * mask.head_stride + token.to(tl.int64) * mask.query_stride
        if V.mask == "aligned":  # a bound that is a multiple of the vector keeps the load vectorised
            return tl.load(rows + key, key < mask.columns, 0.0)
        else:
            return tl.load(rows + key.to(tl.int64) * mask.key_stride, key < sequence.kv.length, 0.0)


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
