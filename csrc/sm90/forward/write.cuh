// A consumer warp's rows of a forward tile, and how their results are written once its mainloop has ended.
#pragma once
#include "common/softmax.cuh"
#include "sm90/forward/loads.cuh"

class TileWriter {
 protected:
  const Params& p;
  Shared& shared;
  const int own_warp;
  int warp;        // its place in the tile at hand
  bool counts[2];  // whether a query is ever loaded into each of this thread's rows
  Fragment<DIM_V> out;
  RowTotals ended;  // of the tile being written

  DEVICE TileWriter(const Params& p, Shared& shared, int warp) : p(p), shared(shared), own_warp(warp) {}

  // Four warpgroups use no ping-pong, and reverse their order in every other tile. So those that a short sequence
  // or a causal mask leaves idle get on with the next. Splits that are folded must stay with their threads.
  DEVICE int place_in(u32 n) const { return CONSUMERS == 4 && !FOLDS_SPLITS ? own_warp ^ n % 2 * 12 : own_warp; }
  DEVICE void take_place(u32 n) {
    warp = place_in(n);
    UNROLL for (int half = 0; half < 2; ++half) counts[half] = row_of(half) < p.tile_tokens * p.pack;
  }

  DEVICE int row_of(int half) const { return 16 * warp + row_in_warp(half); }
  DEVICE Shape shape() const { return {p.heads, p.dim_v, p.pack, p.pack_reciprocal}; }
  DEVICE int token_of(int half) const { return shape().token(row_of(half)); }
  DEVICE int head_of(const Tile& tile, int half) const { return tile.head + shape().head(row_of(half)); }

  // As RowTotals::finish, over the blocks done.
  DEVICE void finish_rows(const Tile& tile, const RowTotals& totals, int done, SoftmaxState (&states)[2],
                          float (&factor)[2], float (&share)[2]) {
    states[0] = states[1] = {-INF, 1};
    if (p.sinks.data && tile.split == 0 && tile.stream_k.part != SECOND_PART)
      states[0].top = load(p.sinks, 0, head_of(tile, 0)), states[1].top = load(p.sinks, 0, head_of(tile, 1));
#if IS_FLOAT8
    if (done > STRETCH_BLOCKS) shared.carries[warp].read(states);
#endif
    totals.finish(p, states, factor, share);
  }

  DEVICE void write_tile(u32 n, int done) {
    const Tile& tile = shared.tiles[n];
    const Rows rows = tile.rows;
    const bool is_first_part = tile.stream_k.is(p, FIRST_PART), is_second_part = tile.stream_k.is(p, SECOND_PART);
    take_place(n);
    if (is_second_part) tile.stream_k.wait_for_first_part(p);
    if (uniform(16 * warp < rows.written)) {
      SoftmaxState states[2];
      float factor[2];
#if IS_INVARIANT && BALANCES
      const bool is_ready = fold_rows(tile, states, factor);
#else
      [[maybe_unused]] constexpr bool is_ready = true;
      float share[2];
      finish_rows(tile, ended, done, states, factor, share);
#if IS_FLOAT8
      if (done > STRETCH_BLOCKS) shared.carries[warp].merge_into(out, factor, share), factor[0] = factor[1] = 1;
#endif
      if (IS_FLOAT8 || WIDENS) factor[0] *= tile.value_descale, factor[1] *= tile.value_descale;
      if (HAS_DROPOUT) factor[0] *= p.dropout.keep_scale, factor[1] *= p.dropout.keep_scale;
#endif
      Staging& own_queries = *reinterpret_cast<Staging*>(shared.queries[shared.query_ring.slot(n)].row(16 * warp));
      if (is_second_part) merge_first_part(tile, rows, states, factor, own_queries);
      if (HAS_MAX_LOGIT) raise_max_logit(tile, rows);
#if HAS_GRID
      write_box(tile, states, factor, own_queries);
#else
      if (is_ready) {
        const bool is_partial_result = writes_partial(tile);
        write_statistics(tile, rows, states, is_first_part, is_partial_result);
        if (is_partial_result) store_float_rows<false>(p.partial_out, shape(), rows, 16 * warp, out, factor);
        else store_rows(p.out, shape(), rows, 16 * warp, out, factor, own_queries);
      }
#endif
    }
    if (is_first_part) tile.stream_k.announce_first_part(p);
    shared.tiles.release(n);
    shared.query_ring.release(n);
  }

 private:
  DEVICE bool writes_partial(const Tile& tile) const {
#if BALANCES
    if (uniform(tile.partial >= 0)) return true;
#endif
    return p.splits > 1;
  }

#if HAS_GRID
  DEVICE void write_box(const Tile& tile, const SoftmaxState (&states)[2], const float (&factor)[2], Staging& staging) {
    const int half = lane_id() % 2, token = tile.box.token(p, row_of(half));
    if (p.lse && lane_id() % 4 < 2 && token != OUTSIDE) p.lse[tile.lse_origin + token] = (half ? states[1] : states[0]).lse();
    tile.box.store(p, p.out, shape(), tile.rows.origin, 16 * warp, out, factor, staging);
  }
#endif

#if IS_INVARIANT && BALANCES
  // Folds this split into those before it, as fold_parts does. False if more follow; the result then waits in this
  // thread's own place in p.carries.
  DEVICE bool fold_rows(const Tile& tile, SoftmaxState (&states)[2], float (&factor)[2]) {
    constexpr int WORDS = DIM_V / 8, LANES = 32;
    float4* const carry = p.carries + (blockIdx.x * CONSUMER_WARPS + warp) * (WORDS + 1) * LANES + lane_id();
    states[0] = ended.state(p, 0), states[1] = ended.state(p, 1);
    if (uniform(tile.is_continued)) {
      const float4 both = carry[WORDS * LANES];
      SoftmaxState earlier[2] = {{both.x, both.y}, {both.z, both.w}};
      const Fold folds[2] = {earlier[0].fold(states[0]), earlier[1].fold(states[1])};
      states[0] = earlier[0], states[1] = earlier[1];
      UNROLL for (int word = 0; word < WORDS; ++word) {
        const float4 x = carry[word * LANES];
        float* const own = out.at + 4 * word;
        own[0] = folds[0](x.x, own[0]), own[1] = folds[0](x.y, own[1]);
        own[2] = folds[1](x.z, own[2]), own[3] = folds[1](x.w, own[3]);
      }
    }
    if (uniform(tile.continues)) {
      carry[WORDS * LANES] = {states[0].top, states[0].total, states[1].top, states[1].total};
      UNROLL for (int word = 0; word < WORDS; ++word)
        carry[word * LANES] = {out[4 * word], out[4 * word + 1], out[4 * word + 2], out[4 * word + 3]};
      return false;
    }
    factor[0] = factor[1] = 1;
    if (writes_partial(tile)) return true;
    UNROLL for (int half = 0; half < 2; ++half) {
      factor[half] = RowTotals::normalise(states[half], p.sinks.data ? load(p.sinks, 0, head_of(tile, half)) : -INF);
      if (WIDENS) factor[half] *= tile.value_descale;
    }
    return true;
  }
#endif

  DEVICE SoftmaxState* first_part_state(const Tile& tile, int row) const {
    return p.softmax_states + tile.stream_k.number * BLOCK_Q + row;
  }

  DEVICE void merge_first_part(const Tile& tile, const Rows& rows, SoftmaxState (&states)[2], float (&factor)[2],
                               Staging& staging) {
    float share[2];
    UNROLL for (int half = 0; half < 2; ++half) {
      float2 earlier = {-INF, 0};
      if (row_of(half) < rows.live) earlier = __ldcg(reinterpret_cast<float2*>(first_part_state(tile, row_of(half))));
      float scale;
      factor[half] *= states[half].total;
      states[half].add({earlier.x, earlier.y}, scale, share[half]);
      factor[half] *= scale;
    }
    add_stored_rows(p.out, shape(), rows, 16 * warp, out, factor, share, staging);
  }

  // Of the four lanes that share two rows, the first speaks for one and the second for the other.
  DEVICE void write_statistics(const Tile& tile, const Rows& rows, const SoftmaxState (&states)[2],
                               bool is_first_part, bool is_partial_result) {
    const int half = lane_id() % 2, row = row_of(half);
    if ((p.lse || p.softmax_states) && lane_id() % 4 < 2 && row < rows.written) {
      const SoftmaxState own = row >= rows.live ? SoftmaxState{-INF, 0} : half ? states[1] : states[0];
      if (is_first_part) *first_part_state(tile, row) = own;
      else if (is_partial_result) p.softmax_states[rows.origin + shape().rows_before(row)] = own;
      else if (p.lse) p.lse[tile.lse_origin + i64(shape().head(row)) * p.q.tokens + shape().token(row)] = own.lse();
    }
  }

  DEVICE void raise_max_logit(const Tile& tile, const Rows& rows) {
    const int half = lane_id() % 2;
    const float peaks[2] = {max_lanes<4>(ended.peak[0]), max_lanes<4>(ended.peak[1])};
    const float peak = RowTotals::natural(p, half ? peaks[1] : peaks[0]);
    float* const highest = p.max_logit + head_of(tile, half);
    if (lane_id() % 4 < 2 && row_of(half) < rows.live && peak > __ldcg(highest)) atomic_max(highest, peak);
  }
};
