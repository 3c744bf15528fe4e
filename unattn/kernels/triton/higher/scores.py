"""The tangents of a tile of scores and of their gradients."""

import triton
import triton.language as tl

from unattn.kernels.triton.arguments import Call, Tangents
from unattn.kernels.triton.dropout import is_kept
from unattn.kernels.triton.rows import all_products
from unattn.kernels.triton.scores import (
    is_visible,
    load_mask,
    prefetch_mask,
    redo_softmax,
    score,
    softcap,
    to_float32,
    unpack_statistics,
)
from unattn.kernels.triton.sequences import Sequence, is_given


@triton.jit
def products_and_tangents(a: tl.tuple, t_a: tl.tuple, b: tl.tuple, t_b: tl.tuple, V: tl.constexpr) -> tl.tuple:
    """a @ b.T, and its tangent."""
    return all_products(a, b, V.splits_float32), all_products(
        t_a, b, V.splits_float32, all_products(a, t_b, V.splits_float32)
    )


@triton.jit
def score_tangents(
    t_products: tl.tensor,
    unmodified: tl.tensor,
    slope: tl.tensor,
    weights: tl.tensor,
    call: Call,
    tangents: Tangents,
    sequence: Sequence,
    head: tl.tensor,
    token: tl.tensor,
    key: tl.tensor,
    V: tl.constexpr,
) -> tl.tuple:
    """Of the scores, and of what they were before score_mod."""
    t_unmodified = t_products * sequence.scale
    if V.softcap:
        t_unmodified *= slope
    if V.mask_grad:
        t_unmodified += to_float32(load_mask(tangents, sequence, head, token, key, is_given(tangents.mask.data), V))
    t_scores = t_unmodified
    if V.score_mod:
        t_scores = V.functions.push_forward(t_unmodified, unmodified, call.captures, sequence.number, head, token, key)
    if V.mask_grad or V.score_mod:  # the tangent of a hidden score may be anything
        t_scores = tl.where(weights == 0, 0.0, t_scores)
    return t_scores, t_unmodified


@triton.jit
def differentiate_twice(
    products: tl.tuple,
    grad_weights: tl.tuple,
    statistics: tl.tuple,
    call: Call,
    tangents: Tangents,
    sequence: Sequence,
    seed: tl.tensor,
    head: tl.tensor,
    token: tl.tensor,
    key: tl.tensor,
    is_tested: tl.tensor,
    V: tl.constexpr,
    grad_captures: tl.tuple = None,
) -> tl.tuple:
    """The first three are each a value and its tangent. Adds to `grad_captures`, if they are given.

    Returns the tangent of the values' weights (less dropout's scale), the gradient of the scaled products, its tangent,
    and the tangent of the mask's gradient.
    """
    normaliser, delta = unpack_statistics(statistics[0])
    t_lse, t_delta = unpack_statistics(statistics[1])
    prefetched = prefetch_mask(call, sequence, head, token, key, is_tested, V)
    scores, unmodified, slope = score(products[0], call, sequence, head, token, key, is_tested, V)
    probabilities = redo_softmax(scores, normaliser, sequence.scale, V)
    t_scores, t_unmodified = score_tangents(
        products[1], unmodified, slope, probabilities, call, tangents, sequence, head, token, key, V
    )
    t_probabilities = probabilities * (t_scores - t_lse)
    t_weights = t_probabilities
    grad_probabilities, t_grad_probabilities = grad_weights
    if V.dropout:
        kept = is_kept(call, sequence, seed, head, token, key)
        t_weights = tl.where(kept, t_probabilities, 0.0)
        grad_probabilities = tl.where(kept, grad_probabilities * call.keep_scale, 0.0)
        t_grad_probabilities = tl.where(kept, t_grad_probabilities * call.keep_scale, 0.0)
    grad = probabilities * (grad_probabilities - delta)
    t_grad = tl.fma(t_probabilities, grad_probabilities - delta, probabilities * (t_grad_probabilities - t_delta))
    if is_tested:  # last, since the statistics of a query past the end may be anything
        visible = is_visible(call, sequence, head, token, key, prefetched, V)
        t_weights = tl.where(visible, t_weights, 0.0)
        grad, t_grad = tl.where(visible, grad, 0.0), tl.where(visible, t_grad, 0.0)
    if V.score_mod:
        counts = (((grad != 0) | (t_grad != 0)) & (key < sequence.kv.length)).to(tl.float32)
        pair = unmodified, call.captures, sequence.number, head, token, key
        if grad_captures is not None:
            V.functions.add_gradients(grad_captures, counts, grad, t_grad, t_unmodified, *pair)
        t_grad = V.functions.pull_back_tangent(counts, grad, t_grad, t_unmodified, *pair)
        grad = V.functions.pull_back(grad, *pair)
    t_grad_mask = t_grad
    if V.softcap:
        squashed = softcap(products[0], call, sequence, V)[0] / call.softcap
        t_grad = tl.fma(grad * squashed, products[1] * (-2 * sequence.scale / call.softcap), t_grad) * slope
        grad *= slope
    return t_weights, grad, t_grad, t_grad_mask
