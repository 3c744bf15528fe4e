"""The tangent pass: an online softmax that also carries the tangents of the output and the LSE."""

import triton
import triton.language as tl

from unattn.kernels.triton.arguments import Call, Lists, ProgramMap, Rows, Tangents
from unattn.kernels.triton.dropout import is_kept, load_seed
from unattn.kernels.triton.higher.scores import products_and_tangents, score_tangents
from unattn.kernels.triton.lists import find_list, load_entry, read_entry, steps_of
from unattn.kernels.triton.rows import (
    add_scaled,
    add_weighted,
    key_columns,
    load_rows,
    paired_products,
    scale_rows,
    store_rows,
    value_columns,
    zero_rows,
)
from unattn.kernels.triton.scores import (
    INF,
    LOG2_E,
    advance_softmax,
    finite_or_zero,
    is_visible,
    pack_floats,
    pack_statistics,
    prefetch_mask,
    score,
    score_unit,
    true_weight,
)
from unattn.kernels.triton.sequences import (
    find_tile,
    is_edge,
    is_given,
    keys_in_reach,
    load_keys,
    load_per_head,
    open_sequence,
    positions_to_load,
    query_pointers,
    query_tile,
    statistic_index,
)


@triton.jit
def push_forward(
    call: Call,
    programs: ProgramMap,
    lists: Lists,
    query: Rows,
    key: Rows,
    value: Rows,
    grad_out: Rows,
    statistics: tl.tensor,
    tangents: Tangents,
    t_out: Rows,
    t_lse: tl.tensor,
    grad_lse: tl.tensor,
    grad_sinks: tl.tensor,
    V: tl.constexpr,
    T: tl.constexpr,
) -> None:
    """The gradients and the statistics are null unless the second-order pass follows."""
    number, head_kv, tile = find_tile(call, call.q, programs, call.group, T.queries, LAST_FIRST=True)
    sequence = open_sequence(call, number, head_kv, V)
    if tile * T.queries >= sequence.q.room * call.group:
        return
    dtype: tl.constexpr = query.data.dtype.element_ty
    queries = query_tile(call, sequence, tile, T.queries)
    head, token = queries.head[:, None], queries.token[:, None]
    q = load_rows(query_pointers(query, sequence, queries), queries.live, key_columns(V), dtype)
    t_q = load_rows(query_pointers(tangents.query, sequence, queries), queries.live, key_columns(V), dtype)
    own = find_list(call, call.q, lists, number, head_kv, tile, call.group, T.queries, V)
    steps = steps_of(keys_in_reach(call, lists, sequence, tile, 1, V, T), lists, own, 1, V)
    seed = load_seed(call, V)
    to_base_2 = tl.full((), LOG2_E, tl.float32) * score_unit(sequence, V)

    # The scores' tangents are centred on their mean so far before they are rounded. Subtracting t_lse * out at the
    # end would cancel all of a peaked row but the rounding.
    peak = tl.full((T.queries,), -INF, tl.float32)
    total = tl.full((T.queries,), 0.0, tl.float32)
    mean = tl.full((T.queries,), 0.0, tl.float32)
    sums, t_sums = zero_rows(T.queries, value_columns(V)), zero_rows(T.queries, value_columns(V))
    entry = load_entry(lists, own, steps.start, V)
    for step in range(steps.start, steps.end):
        visited, is_partial = read_entry(entry, step, V)
        entry = load_entry(lists, own, step + 1, V)
        position = visited * T.keys + tl.arange(0, T.keys)[None, :]
        loaded = positions_to_load(sequence.kv, visited * T.keys, T.keys)
        k = load_keys(key, call, sequence, loaded, dtype, key_columns(V))
        t_k = load_keys(tangents.key, call, sequence, loaded, dtype, key_columns(V))
        prefetched = prefetch_mask(call, sequence, head, token, position, is_partial, V)
        products, t_products = products_and_tangents(q, t_q, k, t_k, V)
        scores, unmodified, slope = score(products, call, sequence, head, token, position, is_partial, V)
        if is_partial | is_edge(steps, step):
            scores = tl.where(is_visible(call, sequence, head, token, position, prefetched, V), scores, -INF)
        # As for float32, since weights that were lifted for float16 would overflow it once they are multiplied.
        weights, decay, peak, new_total = advance_softmax(scores, peak, total, to_base_2, tl.float32)
        t_scores = score_tangents(
            t_products, unmodified, slope, weights, call, tangents, sequence, head, token, position, V
        )[0]
        new_mean = (mean * total * decay + tl.sum(weights * t_scores, 1)) / _or_one(new_total)
        if V.dropout:
            weights = tl.where(is_kept(call, sequence, seed, head, token, position), weights, 0.0)
        t_weights = weights * (t_scores - new_mean[:, None])
        sums = scale_rows(sums, decay[:, None])
        t_sums = add_scaled(scale_rows(t_sums, decay[:, None]), sums, (mean - new_mean)[:, None])
        v = load_keys(value, call, sequence, loaded, dtype, value_columns(V))
        t_v = load_keys(tangents.value, call, sequence, loaded, dtype, value_columns(V))
        t_sums = add_weighted(add_weighted(t_sums, t_weights, v, V.splits_float32), weights, t_v, V.splits_float32)
        sums = add_weighted(sums, weights, v, V.splits_float32)
        total, mean = new_total, new_mean

    # A sink is one more key, whose value is zero.
    correction = true_weight(peak, to_base_2, tl.float32)
    peak *= score_unit(sequence, V)
    sink = load_per_head(call.sinks, sequence.number, queries.head, -INF)
    t_sink = load_per_head(tangents.sinks, sequence.number, queries.head, 0.0)
    new_peak = tl.maximum(peak, sink)
    decay, sink_weight = tl.exp(peak - finite_or_zero(new_peak)) * correction, tl.exp(sink - finite_or_zero(new_peak))
    total = _or_one(total * decay + sink_weight)
    sink_weight /= total
    row_t_lse = tl.where(queries.live, mean + sink_weight * (t_sink - mean), 0.0)
    factor = (decay * call.keep_scale / total)[:, None]
    t_o = scale_rows(add_scaled(t_sums, sums, (mean - row_t_lse)[:, None]), factor)
    index = statistic_index(call, sequence.q.batch, sequence.q.start + queries.token, queries.head)
    tl.store(t_lse + index, row_t_lse, queries.owned)
    store_rows(query_pointers(t_out, sequence, queries), t_o, queries.owned, queries.live, value_columns(V))

    if is_given(statistics):
        has_terms = queries.live & (new_peak != -INF)
        do = load_rows(query_pointers(grad_out, sequence, queries), has_terms, value_columns(V), dtype)
        delta = paired_products(do, scale_rows(sums, factor))
        delta = tl.where(has_terms, delta - tl.load(grad_lse + index, has_terms & is_given(grad_lse), 0.0), 0.0)
        t_delta = tl.where(has_terms, paired_products(do, t_o), 0.0)
        tl.store(statistics + index, pack_statistics(new_peak + tl.log(total), delta, V), queries.live)
        tl.store(tangents.statistics + index, pack_floats(row_t_lse, t_delta), queries.live)
        share = tl.where(has_terms, -sink_weight * ((t_sink - row_t_lse) * delta + t_delta), 0.0)
        tl.store(grad_sinks + index, share, queries.owned & is_given(grad_sinks))


@triton.jit
def _or_one(total: tl.tensor) -> tl.tensor:
    return tl.where(total == 0, 1.0, total)
