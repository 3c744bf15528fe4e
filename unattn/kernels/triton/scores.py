"""From dot products to scores, and in the backward pass to their gradients.

`head`, `token` and `key` broadcast to the tile, which may have queries or keys as its rows.
"""

import math

import triton
import triton.language as tl

from unattn.kernels.triton.arguments import Call
from unattn.kernels.triton.dropout import is_kept
from unattn.kernels.triton.mod_operations import fast_tanh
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
    is_partial: tl.tensor,
    V: tl.constexpr,
    mask: tl.tensor = None,
) -> tl.tuple:
    """The scores in units of `score_unit`, what they were before score_mod, and the slope of the latter.

    The slope is the derivative by the scaled products. Every pass gets its scores here and nowhere else.
    A caller that already has the tile of the `mask` may give it.
    """
    scores, slope = products, 1.0
    if V.softcap:
        scores, slope = softcap(products, call, sequence, V)
    elif not V.defers_scale and not V.additive_mask:
        scores = products * sequence.scale
    if V.additive_mask:
        wanted = is_partial if V.searches_mask else None
        bias = to_float32(load_mask(call, sequence, head, token, key, wanted, V) if mask is None else mask)
        scores = scores + bias if V.softcap else tl.fma(products, sequence.scale, bias)
    if V.alibi:
        scores = _alibi(scores, call, sequence, head, token, key)
    modified = scores
    if V.score_mod:
        modified = V.functions.modify(scores, call.captures, sequence.number, head, token, key)
        modified = tl.broadcast_to(modified, scores.shape)
        if V.additive_mask:
            modified = tl.where(bias == -INF, -INF, modified)
    return modified, scores, slope


@triton.jit
def softcap(products: tl.tensor, call: Call, sequence: Sequence, V: tl.constexpr) -> tl.tuple:
    squashed = fast_tanh(products * (sequence.scale / call.softcap), V.hardware_tanh)
    return squashed * call.softcap, tl.fma(-squashed, squashed, 1.0)


@triton.jit
def _alibi(
    scores: tl.tensor, call: Call, sequence: Sequence, head: tl.tensor, token: tl.tensor, key: tl.tensor
) -> tl.tensor:
    rate = load_per_head(call.slopes, sequence.number, head, 0.0)
    return scores - rate * tl.abs((key - (token + sequence.shift)).to(tl.float32))


@triton.jit
def prefetch_mask(
    call: Call,
    sequence: Sequence,
    head: tl.tensor,
    token: tl.tensor,
    key: tl.tensor,
    is_partial: tl.tensor,
    V: tl.constexpr,
) -> tl.tensor:
    """What `is_visible` needs of a full bool mask. Triton pipelines no load that is inside a branch."""
    if V.mask != "none" and V.mask != "keys" and not V.additive_mask:
        return load_mask(call, sequence, head, token, key, is_partial, V)
    else:
        return 1


@triton.jit
def is_visible(
    call: Call,
    sequence: Sequence,
    head: tl.tensor,
    token: tl.tensor,
    key: tl.tensor,
    prefetched: tl.tensor,
    V: tl.constexpr,
) -> tl.tensor:
    """By the lengths, the band, a bool mask and mask_mod. Only a tile that is partial or on an edge needs to ask."""
    visible = is_in_reach(call, sequence, token, key)
    if V.mask != "none" and not V.additive_mask:
        visible &= is_shown(call, sequence, key, sequence.kv.length) if V.mask == "keys" else prefetched != 0
    if V.mask_mod:
        visible &= V.functions.is_visible(call.captures, sequence.number, head, token, key)
    return visible


@triton.jit
def is_in_reach(call: Call, sequence: Sequence, token: tl.tensor, key: tl.tensor) -> tl.tensor:
    """By the lengths and the band."""
    if key.shape[1] == 1:  # the bounds are worked out for the rows, of which a thread has few
        return is_in_band(token, sequence.q, key, sequence.kv, -sequence.shift, call.right, call.left)
    else:
        return is_in_band(key, sequence.kv, token, sequence.q, sequence.shift, call.left, call.right)


@triton.jit
def is_in_band(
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
    scores: tl.tensor,
    peak: tl.tensor,
    total: tl.tensor,
    to_base_2: tl.tensor,
    dtype: tl.constexpr,
    IN_HALVES: tl.constexpr = False,
) -> tl.tuple:
    """One tile of an online softmax: its weights for `dtype`, the earlier ones' decay, the peak and the total."""
    new_peak = tl.maximum(peak, tl.max(scores, 1))
    factor, offset, excess = _exponent_from(new_peak, to_base_2, dtype)
    weights = tl.exp2(tl.fma(scores, factor[:, None], -offset[:, None]))
    shift = excess - _exponent_from(peak, to_base_2, dtype)[2]
    decay = tl.exp2(tl.fma(peak - finite_or_zero(new_peak), to_base_2, shift))
    return weights, decay, new_peak, tl.fma(total, decay, _sum_in_halves(weights) if IN_HALVES else tl.sum(weights, 1))


@triton.jit
def _sum_in_halves(tile: tl.tensor) -> tl.tensor:
    """tl.sum adds in the order of the tile's layout, which the compiler may choose anew for each variant."""
    if tile.shape[1] == 2:
        return tl.sum(tile, 1)
    else:
        return _sum_in_halves(tl.sum(tl.reshape(tile, (tile.shape[0], 2, tile.shape[1] // 2)), 1))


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
    return pack_floats(normaliser, delta)


@triton.jit
def pack_floats(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return (high.to(tl.int32, bitcast=True).to(tl.int64) << 32) | low.to(tl.uint32, bitcast=True).to(tl.int64)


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
    is_tested: tl.tensor,
    V: tl.constexpr,
    grad_captures: tl.tuple = None,
    mask: tl.tensor = None,
) -> tl.tuple:
    """The values' weights (less dropout's scale), and the gradient and the slope of the scores before score_mod.

    Adds to `grad_captures`, if they are given.
    """
    normaliser, delta = unpack_statistics(statistics)
    prefetched = prefetch_mask(call, sequence, head, token, key, is_tested, V) if mask is None else mask
    scores, unmodified, slope = score(products, call, sequence, head, token, key, is_tested, V, mask)
    probabilities = redo_softmax(scores, normaliser, sequence.scale, V)
    weights = probabilities
    if V.dropout:
        kept = is_kept(call, sequence, seed, head, token, key)
        weights = tl.where(kept, probabilities, 0.0)
        grad_weights = tl.where(kept, grad_weights * call.keep_scale, 0.0)
    grad_scores = probabilities * (grad_weights - delta)
    if is_tested:  # last, since the statistics of a query past the end may be anything
        visible = is_visible(call, sequence, head, token, key, prefetched, V)
        weights, grad_scores = tl.where(visible, weights, 0.0), tl.where(visible, grad_scores, 0.0)
    if V.score_mod:
        pair = call.captures, sequence.number, head, token, key
        if grad_captures is not None:
            counted = tl.where(key < sequence.kv.length, grad_scores, 0.0)  # held keys past the end are not tested
            V.functions.add_gradients(grad_captures, counted, unmodified, *pair)
        grad_scores = V.functions.pull_back(grad_scores, unmodified, *pair)
    return weights, grad_scores, slope


@triton.jit
def load_mask(
    call: Call,
    sequence: Sequence,
    head: tl.tensor,
    token: tl.tensor,
    key: tl.tensor,
    wanted: tl.tensor,
    V: tl.constexpr,
) -> tl.tensor:
    """A tile that is not `wanted` is zero. None wants it."""
    mask = call.mask
    row = mask.data + sequence.number.to(tl.int64) * mask.sequence_stride
    if V.mask == "keys":
        return _load_before(row + key.to(tl.int64) * mask.key_stride, key, sequence.kv.length, wanted)
    else:
        token = tl.minimum(token, sequence.q.length - 1).to(tl.uint32)
        rows = row + head.to(tl.int64) * mask.head_stride + token.to(tl.int64) * mask.query_stride
        if V.mask == "aligned":  # a bound that is a multiple of the vector keeps the load vectorised
            return _load_before(rows + key, key, mask.columns, wanted)
        else:
            return _load_before(rows + key.to(tl.int64) * mask.key_stride, key, sequence.kv.length, wanted)


@triton.jit
def _load_before(pointers: tl.tensor, key: tl.tensor, end: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    return tl.load(pointers, key < end if wanted is None else (key < end) & wanted, 0.0)


@triton.jit
def to_float32(bias: tl.tensor) -> tl.tensor:
    if bias.dtype == tl.float64:  # whose finfo.min must stay finite
        bias = tl.where((bias < _LOWEST_FLOAT32) & (bias != -INF), _LOWEST_FLOAT32, bias)
    return bias.to(tl.float32)
