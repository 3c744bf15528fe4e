"""The tangents of the gradients of query, key and value. Programs hold and visit tiles as the backward pass's do."""

import triton
import triton.language as tl

from unattn.kernels.triton.arguments import Call, Lists, ProgramMap, Rows, Tangents
from unattn.kernels.triton.backward_keys import WIDEST_IN_ONE_SWEEP, store_gradient
from unattn.kernels.triton.dropout import load_seed
from unattn.kernels.triton.higher.scores import differentiate_twice, products_and_tangents
from unattn.kernels.triton.lists import find_list, load_entry, read_entry, steps_of
from unattn.kernels.triton.rows import (
    add_weighted,
    all_products,
    key_columns,
    load_rows,
    scale_rows,
    store_rows,
    value_columns,
    zero_rows,
)
from unattn.kernels.triton.sequences import (
    find_tile,
    is_edge,
    keys_in_reach,
    load_keys,
    load_queries,
    open_sequence,
    positions_to_load,
    queries_in_reach,
    query_pointers,
    query_tile,
    statistic_index,
)


@triton.jit
def differentiate_query_twice(
    call: Call,
    programs: ProgramMap,
    lists: Lists,
    query: Rows,
    key: Rows,
    value: Rows,
    grad_out: Rows,
    statistics: tl.tensor,
    tangents: Tangents,
    grad_query: Rows,
    V: tl.constexpr,
    T: tl.constexpr,
) -> None:
    number, head_kv, tile = find_tile(call, call.q, programs, call.group, T.queries, LAST_FIRST=True)
    sequence = open_sequence(call, number, head_kv, V)
    if tile * T.queries >= sequence.q.room * call.group:
        return
    dtype: tl.constexpr = query.data.dtype.element_ty
    queries = query_tile(call, sequence, tile, T.queries)
    q = load_rows(query_pointers(query, sequence, queries), queries.live, key_columns(V), dtype)
    t_q = load_rows(query_pointers(tangents.query, sequence, queries), queries.live, key_columns(V), dtype)
    do = load_rows(query_pointers(grad_out, sequence, queries), queries.live, value_columns(V), dtype)
    index = statistic_index(call, sequence.q.batch, sequence.q.start + queries.token, queries.head)
    row_statistics = tl.load(statistics + index, queries.live, 0)[:, None]
    t_row_statistics = tl.load(tangents.statistics + index, queries.live, 0)[:, None]

    own = find_list(call, call.q, lists, number, head_kv, tile, call.group, T.queries, V)
    steps = steps_of(keys_in_reach(call, lists, sequence, tile, 1, V, T), lists, own, 1, V)
    seed = load_seed(call, V)
    t_dq = zero_rows(T.queries, key_columns(V))
    entry = load_entry(lists, own, steps.start, V)
    for step in range(steps.start, steps.end):
        visited, is_partial = read_entry(entry, step, V)
        entry = load_entry(lists, own, step + 1, V)
        position = visited * T.keys + tl.arange(0, T.keys)[None, :]
        loaded = positions_to_load(sequence.kv, visited * T.keys, T.keys)
        k = load_keys(key, call, sequence, loaded, dtype, key_columns(V))
        t_k = load_keys(tangents.key, call, sequence, loaded, dtype, key_columns(V))
        v = load_keys(value, call, sequence, loaded, dtype, value_columns(V))
        t_v = load_keys(tangents.value, call, sequence, loaded, dtype, value_columns(V))
        _t_weights, grad, t_grad, _t_grad_mask = differentiate_twice(
            products_and_tangents(q, t_q, k, t_k, V),
            (all_products(do, v, V.splits_float32), all_products(do, t_v, V.splits_float32)),
            (row_statistics, t_row_statistics), call, tangents, sequence, seed,
            queries.head[:, None], queries.token[:, None], position, is_partial | is_edge(steps, step), V,
        )  # fmt: skip
        t_dq = add_weighted(add_weighted(t_dq, t_grad, k, V.splits_float32), grad, t_k, V.splits_float32)

    pointers = query_pointers(grad_query, sequence, queries)
    store_rows(pointers, scale_rows(t_dq, sequence.scale), queries.owned, queries.live, key_columns(V))


@triton.jit
def differentiate_keys_twice(
    call: Call,
    programs: ProgramMap,
    lists: Lists,
    query: Rows,
    key: Rows,
    value: Rows,
    grad_out: Rows,
    statistics: tl.tensor,
    tangents: Tangents,
    grad_key: Rows,
    grad_value: Rows,
    split_grad_key: Rows,
    split_grad_value: Rows,
    grad_captures: tl.tuple,
    V: tl.constexpr,
    T: tl.constexpr,
) -> None:
    number, head_kv, tile = find_tile(call, call.kv, programs, 1, T.keys, LAST_FIRST=False)
    sequence = open_sequence(call, number, head_kv, V)
    if tile * T.keys >= sequence.kv.room:
        return
    dtype: tl.constexpr = query.data.dtype.element_ty
    position = tile * T.keys + tl.arange(0, T.keys)
    live = position < sequence.kv.length
    own = find_list(call, call.kv, lists, number, head_kv, tile, 1, T.keys, V)
    steps = steps_of(queries_in_reach(call, sequence, tile, programs.splits, V, T), lists, own, programs.splits, V)
    seed = load_seed(call, V)

    SWEEPS: tl.constexpr = 1 if V.dim + V.dim_v <= WIDEST_IN_ONE_SWEEP else 2
    for SWEEP in tl.static_range(SWEEPS):
        k = load_keys(key, call, sequence, position, dtype, key_columns(V), wanted=live)
        t_k = load_keys(tangents.key, call, sequence, position, dtype, key_columns(V), wanted=live)
        v = load_keys(value, call, sequence, position, dtype, value_columns(V), wanted=live)
        t_v = load_keys(tangents.value, call, sequence, position, dtype, value_columns(V), wanted=live)
        t_dk = zero_rows(T.keys, key_columns(V))
        t_dv = zero_rows(T.keys, value_columns(V))
        head, step = head_kv * call.group, steps.start
        entry = load_entry(lists, own, step, V)
        for _turn in range(call.group * (steps.end - steps.start)):
            visited, is_partial = read_entry(entry, step, V)
            row = tl.arange(0, T.queries)
            loaded = positions_to_load(sequence.q, visited * T.queries, T.queries)
            q = load_queries(query, sequence, loaded, head, key_columns(V))
            t_q = load_queries(tangents.query, sequence, loaded, head, key_columns(V))
            do = load_queries(grad_out, sequence, loaded, head, value_columns(V))
            index = statistic_index(call, sequence.q.batch, sequence.q.start + visited * T.queries, head)
            t_weights, grad, t_grad, _t_grad_mask = differentiate_twice(
                products_and_tangents(k, t_k, q, t_q, V),
                (all_products(v, do, V.splits_float32), all_products(t_v, do, V.splits_float32)),
                (tl.load(statistics + index + row)[None, :], tl.load(tangents.statistics + index + row)[None, :]),
                call, tangents, sequence, seed, head, visited * T.queries + row[None, :], position[:, None],
                is_partial | is_edge(steps, step), V, grad_captures if V.capture_grad and SWEEP == SWEEPS - 1 else None,
            )  # fmt: skip
            if SWEEP == 0:
                t_dv = add_weighted(t_dv, t_weights, do, V.splits_float32)
            if SWEEP == SWEEPS - 1:
                t_dk = add_weighted(add_weighted(t_dk, t_grad, q, V.splits_float32), grad, t_q, V.splits_float32)
            is_last = step + 1 == steps.end
            head, step = head + is_last.to(tl.int32), tl.where(is_last, steps.start, step + 1)
            entry = load_entry(lists, own, step, V)

        if SWEEP == 0:
            t_dv = scale_rows(t_dv, call.keep_scale)
            store_gradient(grad_value, split_grad_value, t_dv, call, programs, sequence, position, value_columns(V))
        if SWEEP == SWEEPS - 1:
            t_dk = scale_rows(t_dk, sequence.scale)
            store_gradient(grad_key, split_grad_key, t_dk, call, programs, sequence, position, key_columns(V))
