"""The forward pass: an online softmax over the tiles of a query's list."""

import triton
import triton.language as tl

from unattn.kernels.triton.arguments import Call, KeyLists, ProgramMap, Rows
from unattn.kernels.triton.dropout import is_kept, load_seed
from unattn.kernels.triton.forward import store_results
from unattn.kernels.triton.indexed.gather import head_tile, listed_keys, positions_to_score, steps_of_list
from unattn.kernels.triton.rows import (
    add_weighted,
    all_products,
    key_columns,
    load_rows,
    scale_rows,
    value_columns,
    zero_rows,
)
from unattn.kernels.triton.scores import INF, LOG2_E, advance_softmax, is_visible, prefetch_mask, score, score_unit
from unattn.kernels.triton.sequences import find_tile, load_keys, open_sequence, query_pointers


@triton.jit
def attend_listed(
    call: Call,
    programs: ProgramMap,
    key_lists: KeyLists,
    query: Rows,
    key: Rows,
    value: Rows,
    out: Rows,
    lse: tl.tensor,
    max_logits: tl.tensor,
    split_out: Rows,
    split_states: tl.tensor,
    V: tl.constexpr,
    T: tl.constexpr,
) -> None:
    """Its results are those of `attend`."""
    head_tiles = tl.cdiv(call.group, T.queries)
    number, head_kv, tile = find_tile(call, call.q, programs, head_tiles, 1, LAST_FIRST=False)
    sequence = open_sequence(call, number, head_kv, V)
    own_token = tile // head_tiles
    if own_token >= sequence.q.room:
        return
    dtype: tl.constexpr = out.data.dtype.element_ty
    value_dtype: tl.constexpr = tl.float16 if V.fp8 and dtype == tl.bfloat16 else dtype
    queries = head_tile(call, sequence, own_token, tile % head_tiles, T.queries)
    head, token = queries.head[:, None], queries.token[:, None]
    q = load_rows(query_pointers(query, sequence, queries), queries.live, key_columns(V), dtype)
    seed = load_seed(call, V)
    to_base_2 = tl.full((), LOG2_E, tl.float32) * score_unit(sequence, V)
    steps = steps_of_list(key_lists, sequence, own_token, T.keys)
    share = tl.cdiv(steps, programs.splits)

    peak = tl.full((T.queries,), -INF, tl.float32)
    total = tl.full((T.queries,), 0.0, tl.float32)
    sums = zero_rows(T.queries, value_columns(V))
    for step in range(tl.program_id(1) * share, tl.minimum(tl.program_id(1) * share + share, steps)):
        loaded, is_used = listed_keys(call, key_lists, sequence, own_token, step, T.keys)
        position = positions_to_score(sequence, loaded, is_used)
        k = load_keys(key, call, sequence, loaded, dtype, key_columns(V), V.page_size, is_used)
        prefetched = prefetch_mask(call, sequence, head, token, position, True, V)
        scores = score(all_products(q, k), call, sequence, head, token, position, True, V)[0]
        scores = tl.where(is_visible(call, sequence, head, token, position, prefetched, V), scores, -INF)
        weights, decay, peak, total = advance_softmax(scores, peak, total, to_base_2, value_dtype, V.batch_invariant)
        if V.dropout:
            weights = tl.where(is_kept(call, sequence, seed, head, token, position), weights, 0.0)
        v = load_keys(value, call, sequence, loaded, value_dtype, value_columns(V), V.page_size, is_used)
        sums = add_weighted(scale_rows(sums, decay[:, None]), weights, v)

    results = out, lse, max_logits, split_out, split_states
    store_results(results, sums, peak, total, to_base_2, value_dtype, call, programs, sequence, queries, V)
