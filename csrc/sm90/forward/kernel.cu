// The forward pass. Each consumer warpgroup has 64 rows of a tile, and loops over its blocks of keys.
//
// A step runs two MMAs, one block's scores and the previous block's share of the output, and then the softmax. One
// warpgroup's softmax runs under another's MMAs (ping-pong). The pipeline carries on into the next tile.
#include "common/score.cuh"
#include "common/softmax.cuh"
#include "common/split_combine.cuh"
#include "sm90/forward/loads.cuh"
#if BALANCES
#include "common/balance.cuh"
#endif
#if HAS_LISTS
#include "common/find_blocks.cuh"
#endif

// A queue for each stream, for the host to pass as Params::queue. Here they need neither allocating nor zeroing.
extern "C" {
__device__ Queue unattn_queues[QUEUES];
}

static_assert(BLOCK_Q == 64 * CONSUMERS);
constexpr bool DEFERS_DESCALE = IS_FLOAT8 && !HAS_BIAS && !HAS_SOFTCAP;  // to the exponent
constexpr bool USES_PINGPONG = !IS_FLOAT8 && CONSUMERS < 4;              // other MMAs are too short to gain by it

class Consumer {
  const Params& p;
  Shared& shared;
  const int own_warp, group;
  int warp;        // its place in the tile at hand
  bool counts[2];  // whether a query is ever loaded into each of this thread's rows
  u32 step = 0;          // blocks scored or skipped, over all tiles
  Ring<STAGES>::Item current = 0, previous = 0;  // that step's block, and the one before
  Fragment<BLOCK_KV> scores;
  Packed<BLOCK_KV> weights;
  Fragment<DIM_V> out;
  Softmax softmax;
  RowTotals ended;  // of the tile being written
  int query_slot;
  int key;  // the first of the block being scored
  BlockRange range;
  bool is_partial = true;  // a mask may hide something in that block
  float key_biases[ceil_div(BLOCK_KV, 32)];
  VisibleBits visible;

 public:
  DEVICE Consumer(const Params& p, Shared& shared, int warp) : p(p), shared(shared), own_warp(warp), group(warp / 4) {}

  DEVICE void run() {
    if (group == CONSUMERS - 1) pass_turn();
    bool has_begun = false;
    int blocks = shared.tiles.receive(0);
    for (u32 n = 0; blocks >= 0; ++n) {
      take_place(n);
      const Share& share = shared.tiles[n].shares[warp / 4];
      const int from = uniform(share.from), to = uniform(share.to);
      if (from == to) {
        shared.query_ring.wait(n);
        softmax.clear(), out.clear();
      } else if (!has_begun) {
        skip_blocks(from);
        first_step(n, from);
      }
      for (int done = 1; done < to - from;) middle_steps(n, done, to - from);
      ended = softmax.totals();

      has_begun = TILE_STAGES > 1 && to == blocks && from < to && begins_at_once(n + 1);
      if (has_begun) joining_step(n + 1, has_output(to - from));
      else if (from < to) last_step(has_output(to - from));
      skip_blocks(min(blocks - to, 1));
      write_tile(n, to - from);
      skip_blocks(blocks - to - 1);
      blocks = has_begun ? uniform(shared.tiles[n + 1].blocks) : shared.tiles.receive(n + 1);
    }
  }

 private:
  // Whether `out` holds a sum when the last of so many blocks is added to it.
  static DEVICE bool has_output(u32 done) { return IS_FLOAT8 ? done % STRETCH_BLOCKS != 1 : done > 1; }

  // Four warpgroups use no ping-pong, and reverse their order in every other tile. So those that a short sequence
  // or a causal mask leaves idle get on with the next. Splits that are folded must stay with their threads.
  DEVICE int place_in(u32 n) const { return CONSUMERS == 4 && !FOLDS_SPLITS ? own_warp ^ n % 2 * 12 : own_warp; }
  DEVICE void take_place(u32 n) {
    warp = place_in(n);
    UNROLL for (int half = 0; half < 2; ++half) counts[half] = row_of(half) < p.tile_tokens * p.pack;
  }

  DEVICE bool begins_at_once(u32 n) {
    const Share& share = shared.tiles[n].shares[place_in(n) / 4];
    return shared.tiles.receive(n) > 0 && uniform(share.from == 0 && share.to > 0);
  }

  DEVICE void first_step(u32 n, int block) {
    enter_tile(n, block);
    shared.key_ring.wait(current);
    start_scores(n);
    pass_turn();
    finish_scores<0>(n);
    softmax.first_block<true>(p, scores, weights, counts);
  }

  // A warp's branches and waits come between its softmax and its next MMAs, where nothing hides them. So it
  // takes steps with a single vote after each, until something calls for more care.
  DEVICE void middle_steps(u32 n, int& done, int blocks) {
    shared.value_ring.wait(previous), shared.key_ring.wait(current);
    float sum_before[2];
    bool is_sound, goes_on;
    do {
      run_mmas(n, has_output(done));
      sum_before[0] = softmax.sum[0], sum_before[1] = softmax.sum[1];
      softmax.note_peaks(scores);
      is_sound = !(ends_stretch(done++) | softmax.is_wary);
      if (__builtin_expect(!is_sound, false)) break;
      goes_on = (done < blocks) & shared.value_ring.holds(previous) & shared.key_ring.holds(current);
      is_sound = softmax.try_block(p, scores, weights);
    } while (__all_sync(ALL_LANES, is_sound & goes_on));
    if (ends_stretch(done - 1)) start_stretch(n, done - 1);
    else if (!__all_sync(ALL_LANES, is_sound)) softmax.mend_block(p, scores, weights, sum_before, out, counts);
  }

  static DEVICE bool ends_stretch(u32 done) { return IS_FLOAT8 && done % STRETCH_BLOCKS == 0; }

  DEVICE void start_stretch(u32 n, int done) {
#if IS_FLOAT8
    SoftmaxState states[2];
    float factor[2], share[2];
    finish_rows(shared.tiles[n], softmax.totals(), done, states, factor, share);
    shared.carries[warp].add(out, states, factor, share, done == STRETCH_BLOCKS);
    softmax.first_block<false>(p, scores, weights, counts);
#endif
  }

  // Ends the mainloop of the previous tile, and begins that of tile n.
  DEVICE void joining_step(u32 n, bool accumulate) {
    enter_tile(n, 0);
    shared.value_ring.wait(previous), shared.key_ring.wait(current);
    run_mmas(n, accumulate);
    softmax.first_block<true>(p, scores, weights, counts);
  }

  DEVICE void last_step(bool accumulate) {
    shared.value_ring.wait(previous);
    order_gathers();
    start_output(accumulate);
    wait_mmas<0>(out, weights);
    shared.value_ring.release(previous);
  }

  DEVICE void run_mmas(u32 n, bool accumulate) {
    const auto values = previous;
    start_scores(n);
    start_output(accumulate);
    pass_turn();
    finish_scores<1>(n);
    wait_mmas<0>(out, weights);
    shared.value_ring.release(values);
  }

  // Blocks that only other warpgroups can see.
  DEVICE void skip_blocks(int count) {
    _Pragma("unroll 1") for (; count > 0; --count, advance()) {
      wait_for_turn();
      pass_turn();
      shared.key_ring.wait(current), shared.key_ring.release(current);
#if MASK_STAGES
      shared.mask_ring.wait(step), shared.mask_ring.release(step);
#endif
      shared.value_ring.wait(current), shared.value_ring.release(current);
    }
  }

  DEVICE void advance() { ++step, previous = current, current.advance(); }

  DEVICE void wait_for_turn() {
    if (USES_PINGPONG) named_barrier_wait(1 + group, 256);
  }
  DEVICE void pass_turn() {
    if (USES_PINGPONG) named_barrier_arrive(group == CONSUMERS - 1 ? 1 : 2 + group, 256);
  }

  DEVICE void enter_tile(u32 n, int block) {
    const Tile& tile = shared.tiles[n];
    take_place(n);
    if (!HAS_LISTS) key = uniform(BlockRange::at(tile, block).token());
    range.enter(tile, warp / 4);
    // The exponent's factor must stay positive, so a negative descale takes every block through the masking.
    softmax.unit = DEFERS_DESCALE ? fabsf(p.unit * tile.dot_descale) + 1e-30f : HAS_BIAS ? 1.f : p.unit;
    if (DEFERS_DESCALE && uniform(tile.dot_descale < 0)) range.mask_every_block();
    query_slot = uniform(shared.query_ring.slot(n));
    shared.query_ring.wait(n);
  }

  // The tensor cores read what TMA wrote without a fence, but not what cp.async did.
  static DEVICE void order_gathers() {
    if (GATHERS && !WIDENS) fence_async_proxy();
  }

  DEVICE void start_scores(u32 n) {
    order_gathers();
    wait_for_turn();
    start_dots(scores, shared.queries[query_slot], warp / 4 * 64, shared.keys[current.slot]);
  }

  DEVICE void start_output(bool accumulate) {
    const auto& values = shared.values[previous.slot];
#if IS_FLOAT8
    out.pin();
    start_dots(out, weights, values, accumulate);
#else
    start_mma(out, weights, values, accumulate);
#endif
  }

  DEVICE void scale_scores(float factor) {
    UNROLL for (int i = 0; i < scores.SIZE; ++i) scores[i] *= factor;
  }

  template <int Pending>
  DEVICE void finish_scores(u32 n) {
    const Tile& tile = shared.tiles[n];
    prepare_masks(tile);
    wait_mmas<Pending>(scores);
    shared.key_ring.release(current);
    if (WIDENS || (IS_FLOAT8 && !DEFERS_DESCALE)) scale_scores(tile.dot_descale);
    float unused_slope = 1;
    UNROLL for (int i = 0; i < scores.SIZE; ++i) scores[i] = Score::before_bias(p, scores[i], unused_slope);
    if (HAS_BIAS) add_biases(tile);
    if (range.needs_mask(key)) {
      if (DEFERS_DESCALE && uniform(tile.dot_descale < 0)) scale_scores(-1);
      UNROLL for (int half = 0; half < 2; ++half) {
        const int diagonal = diagonal_of(tile, half);
        hide_outside(scores, half, diagonal - p.left, min(diagonal + p.right + 1, tile.kv.len - key));
      }
    }
    if (HAS_BOOL_MASK) hide_masked();
    if (HAS_MASK_MOD && is_partial) visible.hide_rest(scores);
    key += BLOCK_KV, advance();
  }

  // While the MMAs run.
  DEVICE void prepare_masks(const Tile& tile) {
#if HAS_LISTS
    const Entry entry = shared.blocks.receive(step);
    const int place = uniform(warp / 4);
    key = entry.token(), is_partial = entry.is_partial(place);
    // A mask that varies with the head has one head in a tile.
    if (HAS_MASK_MOD && is_partial)
      visible.set(p, tile.sequence, tile.head, {tile.first + token_of(0), tile.first + token_of(1)}, key,
                  entry.is_seen(place));
#endif
    if (MASK == KEY_MASK && (HAS_FLOAT_MASK || is_partial)) {
      UNROLL for (int i = 0; 32 * i < BLOCK_KV; ++i)
        key_biases[i] = key_bias(p, tile.sequence, tile.head, key + 32 * i + lane_id(), tile.kv.len);
    }
  }

  DEVICE int row_of(int half) const { return 16 * warp + row_in_warp(half); }
  DEVICE Shape shape() const { return {p.heads, p.dim_v, p.pack, p.pack_reciprocal}; }
  DEVICE int token_of(int half) const { return shape().token(row_of(half)); }
  DEVICE int head_of(const Tile& tile, int half) const { return tile.head + shape().head(row_of(half)); }
  DEVICE int diagonal_of(const Tile& tile, int half) const { return tile.first + token_of(half) + tile.shift - key; }

  // Calls `use` with each element's number and its entry of attn_mask as a bias, which it may leave out if that is 0.
  template <class Use>
  DEVICE void for_mask(bool is_needed, const Use& use) {
#if MASK_STAGES
    const MaskBlock& mask = shared.masks[shared.mask_ring.slot(step)];
    shared.mask_ring.wait(step);
    if (is_needed) {
      UNROLL for (int i = 0; i < scores.SIZE; i += 2) {
        const int half = scores.half(i);
        // Heads that share a mask may share a tile.
        const MaskBlock::Two two = HAS_LISTS ? mask.two(token_of(half), scores.column(i), 0)
                                             : mask.two(row_in_warp(0), scores.column(i), 16 * warp + 8 * half);
        use(i, as_bias(two.at[0])), use(i + 1, as_bias(two.at[1]));
      }
      scores.pin();
    }
    __syncwarp();
    shared.mask_ring.release(step);
#else
    UNROLL for (int word = 0; 32 * word < BLOCK_KV; ++word) {
      if (!is_needed || !__any_sync(ALL_LANES, key_biases[word] != 0)) continue;
      UNROLL for (int i = 16 * word; i < 16 * word + 16 && i < scores.SIZE; ++i) {
        if (scores.half(i)) continue;
        const float bias = __shfl_sync(ALL_LANES, key_biases[word], scores.column(i) % 32 + first_column());
        use(i, bias), use(i + 2, bias);
      }
    }
#endif
  }

  DEVICE void hide_masked() {
    for_mask(is_partial, [&](int i, float bias) { scores[i] = bias == 0 ? scores[i] : -INF; });
  }

  DEVICE void add_biases(const Tile& tile) {
    if (HAS_FLOAT_MASK && MASK == FULL_MASK && !IS_INVARIANT) {  // one query's mask is a key mask
      for_mask(true, [&](int i, float bias) { scores[i] = fmaf(scores[i], p.unit, bias); });
    } else {
      scale_scores(p.unit);
      if (HAS_FLOAT_MASK) for_mask(true, [&](int i, float bias) { scores[i] += bias; });
    }
    Score rows[2];
    UNROLL for (int half = 0; half < 2; ++half)
      rows[half].set(p, {tile.sequence, head_of(tile, half), tile.first + token_of(half), key, tile.shift});
    float unused_slope = 1;
    UNROLL for (int i = 0; i < scores.SIZE; ++i)
      scores[i] = rows[scores.half(i)].after_bias(p, scores[i], scores.column(i), unused_slope);
  }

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

  DEVICE bool writes_partial(const Tile& tile) const {
#if BALANCES
    if (uniform(tile.partial >= 0)) return true;
#endif
    return p.splits > 1;
  }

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
      constexpr bool is_ready = true;
      float share[2];
      finish_rows(tile, ended, done, states, factor, share);
#if IS_FLOAT8
      if (done > STRETCH_BLOCKS) shared.carries[warp].merge_into(out, factor, share), factor[0] = factor[1] = 1;
#endif
      if (IS_FLOAT8 || WIDENS) factor[0] *= tile.value_descale, factor[1] *= tile.value_descale;
#endif
      Staging& own_queries = *reinterpret_cast<Staging*>(shared.queries[shared.query_ring.slot(n)].row(16 * warp));
      if (is_second_part) merge_first_part(tile, rows, states, factor, own_queries);
      if (HAS_MAX_LOGIT) raise_max_logit(tile, rows);
      if (is_ready) {
        const bool is_partial_result = writes_partial(tile);
        write_statistics(tile, rows, states, is_first_part, is_partial_result);
        if (is_partial_result) store_float_rows<false>(p.partial_out, shape(), rows, 16 * warp, out, factor);
        else store_rows(p.out, shape(), rows, 16 * warp, out, factor, own_queries);
      }
    }
    if (is_first_part) tile.stream_k.announce_first_part(p);
    shared.tiles.release(n);
    shared.query_ring.release(n);
  }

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

extern "C" __global__ void __launch_bounds__(THREADS, 1) unattn_forward(const __grid_constant__ Params p) {
  extern __shared__ Shared memory[];
  Shared& shared = memory[0];
  const int warp = uniform(threadIdx.x / 32);
  if (warp < 4) {
    shrink_registers<PRODUCER_REGISTERS>();
    if (warp > 0) wait_for_init();
    if (warp == 0) schedule_and_load_queries(p, shared);
    if (warp >= 1 && warp <= LOADING_WARPS) load_keys_and_values(p, shared, LOADING_WARPS > 1 ? warp - 1 : 0);
#if IS_FLOAT8
    if (warp >= 2) transpose_all_values(shared, warp - 2);
#elif WIDENS
  } else if (warp >= 4 + CONSUMER_WARPS) {
    shrink_registers<PRODUCER_REGISTERS>();
    wait_for_init();
    widen_keys_and_values(shared);
#endif
  } else {
    if (threadIdx.x == 128) shared.init(), fence_async_proxy();
    if (threadIdx.x == 160) prefetch_map(p.query.map), prefetch_map(p.key.map), prefetch_map(p.value.map);
    wait_for_init();
    grow_registers<CONSUMER_REGISTERS>();
    Consumer(p, shared, warp - 4).run();
  }
}
