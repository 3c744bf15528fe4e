// The forward pass. Each consumer warpgroup has 64 rows of a tile, and loops over its blocks of keys.
//
// A step runs two MMAs, one block's scores and the previous block's share of the output, and then the softmax. One
// warpgroup's softmax runs under another's MMAs (ping-pong). The pipeline carries on into the next tile.
#include "common/dropout.cuh"
#include "common/queues.cuh"
#include "common/score.cuh"
#include "common/split_combine.cuh"
#include "sm90/forward/write.cuh"
#if BALANCES
#include "common/balance.cuh"
#endif
#if HAS_LISTS
#include "common/find_blocks.cuh"
#endif

static_assert(BLOCK_Q == 64 * CONSUMERS);
constexpr bool DEFERS_DESCALE = IS_FLOAT8 && !HAS_BIAS && !HAS_SOFTCAP;  // to the exponent
constexpr bool USES_PINGPONG = !IS_FLOAT8 && CONSUMERS < 4;              // other MMAs are too short to gain by it
// If one loop serves for both tiles and steps, the compiler puts the rare mend_block last, and a short call starts
// sooner from a cold L2. With more warpgroups, or batch invariance, that slows every tile.
constexpr bool MENDS_LAST = CONSUMERS == 2 && !IS_INVARIANT;

class Consumer : TileWriter {
  const int group;
  u32 step = 0;                                  // blocks scored or skipped, over all tiles
  Ring<STAGES>::Item current = 0, previous = 0;  // that step's block, and the one before
  Fragment<BLOCK_KV> scores;
  Packed<BLOCK_KV> weights;
  Softmax softmax;
  int query_slot;
  int key;  // the first of the block being scored
  BlockRange range;
  bool is_partial = true;  // a mask may hide something in that block
  float key_biases[ceil_div(BLOCK_KV, 32)];
  Visible visible;
  DistanceTerms<BLOCK_KV> distance_terms;
  Dropout dropout;

 public:
  DEVICE Consumer(const Params& p, Shared& shared, int warp) : TileWriter(p, shared, warp), group(warp / 4) {}

  DEVICE void run() {
    if (group == CONSUMERS - 1) pass_turn();
    bool has_begun = false;
    int blocks = shared.tiles.receive(0), from, to, done = 0;
    for (u32 n = 0; blocks >= 0;) {
      if (done == 0) {
        take_place(n);
        const Share& share = shared.tiles[n].shares[warp / 4];
        from = uniform(share.from), to = uniform(share.to), done = 1;
        if (from == to) {
          shared.query_ring.wait(n);
          softmax.clear(), out.clear();
        } else if (!has_begun) {
          skip_blocks(from);
          first_step(n, from);
        }
      }
      if (MENDS_LAST && done < to - from) {
        middle_steps(n, done, to - from);
        continue;
      }
      while (done < to - from) middle_steps(n, done, to - from);
      ended = softmax.totals();
      has_begun = TILE_STAGES > 1 && to == blocks && from < to && begins_at_once(n + 1);
      if (has_begun) joining_step(n + 1, has_output(to - from));
      else if (from < to) last_step(has_output(to - from));
      skip_blocks(min(blocks - to, 1));
      write_tile(n, to - from);
      skip_blocks(blocks - to - 1);
      ++n, done = 0;
      blocks = has_begun ? uniform(shared.tiles[n].blocks) : shared.tiles.receive(n);
    }
  }

 private:
  // Whether `out` holds a sum when the last of so many blocks is added to it.
  static DEVICE bool has_output(u32 done) { return IS_FLOAT8 ? done % STRETCH_BLOCKS != 1 : done > 1; }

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
    if (HAS_DROPOUT) dropout.drop(weights);
    shared.value_ring.wait(previous);
    order_gathers();
    start_output(accumulate);
    wait_mmas<0>(out, weights);
    shared.value_ring.release(previous);
  }

  DEVICE void run_mmas(u32 n, bool accumulate) {
    const auto values = previous;
    if (HAS_DROPOUT) dropout.drop(weights), weights.pin();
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
    if (!SENDS_BLOCKS) key = uniform(BlockRange::at(tile, block).token());
#if HAS_GRID
    visible.enter(p, tile, {row_of(0), row_of(1)});
#endif
    range.enter(tile, warp / 4);
    // The exponent's factor must stay positive, so a negative descale takes every block through the masking.
    softmax.unit = DEFERS_DESCALE ? fabsf(p.unit * tile.dot_descale) + 1e-30f : HAS_BIAS ? 1.f : p.unit;
    if (DEFERS_DESCALE && uniform(tile.dot_descale < 0)) range.mask_every_block();
    if (HAS_DROPOUT)
      dropout.enter(p, tile, {tile.first + token_of(0), tile.first + token_of(1)},
                    {head_of(tile, 0), head_of(tile, 1)});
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
    if ((HAS_MASK_MOD || HAS_GRID) && is_partial) visible.hide_rest(scores);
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
#elif HAS_GRID
    const Neighborhood::Block block = shared.blocks.receive(step);
    if ((is_partial = block.is_partial())) visible.set(p, block);
#endif
    if (shares_terms()) distance_terms.find(p, {tile.sequence, tile.head, tile.first + 16 * warp, key});
    if (HAS_DROPOUT) dropout.draw(p, key);
    if (MASK == KEY_MASK && (HAS_FLOAT_MASK || is_partial)) {
      UNROLL for (int i = 0; 32 * i < BLOCK_KV; ++i)
        key_biases[i] = key_bias(p, tile.sequence, tile.head, key + 32 * i + lane_id(), tile.kv.len);
    }
  }

  // With several heads in a tile, a warp's rows are not consecutive queries.
  DEVICE bool shares_terms() const { return ScoreMod::DISTANCE_TERMS > 0 && p.pack == 1; }

  DEVICE int diagonal_of(const Tile& tile, int half) const { return tile.first + token_of(half) + tile.shift - key; }

  // Calls `use` with each element's number and its entry of attn_mask as a bias, which it may leave out if that is 0.
  template <class Use>
  DEVICE void for_mask(bool is_needed, const Use& use) {
#if MASK_STAGES
    const MaskBlock& mask = shared.masks[shared.mask_ring.slot(step)];
    shared.mask_ring.wait(step);
    // Heads that share a mask may share a tile.
    if (sizeof(MaskElement) == 2) {
      const int row = 16 * warp + lane_id() % 16;
      UNROLL for (int k = 0; k < BLOCK_KV / 16; ++k) {
        u32 pairs[4];
        mask.read16_from(pairs, HAS_LISTS ? shape().token(row) : row, k);
        UNROLL for (int i = 0; i < 8; ++i) use(8 * k + i, as_bias(half_of<MaskElement>(pairs[i / 2], i % 2)));
      }
      scores.pin();
    } else if (is_needed) {
      UNROLL for (int i = 0; i < scores.SIZE; i += 2) {
        const int half = scores.half(i);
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
    const auto apply = [&](bool has_terms) {
      float unused_slope = 1;
      UNROLL for (int i = 0; i < scores.SIZE; ++i) {
        const float* terms = has_terms ? distance_terms.of_element(i) : nullptr;
        scores[i] = rows[scores.half(i)].after_bias(p, scores[i], scores.column(i), unused_slope, terms);
      }
    };
    if (shares_terms()) distance_terms.share(), apply(true);
    else apply(false);
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, 1) unattn_forward(const __grid_constant__ Params p) {
  extern __shared__ Shared memory[];
  Shared& shared = memory[0];
  const int warp = uniform(threadIdx.x / 32);
  if (is_producer()) {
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
