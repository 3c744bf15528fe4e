// The forward pass. Each consumer warpgroup has 64 rows of a tile, and walks over its blocks of keys.
//
// A step runs two products, one block's scores and the previous block's share of the output, and then the softmax.
// One warpgroup's softmax runs under another's products. A walk carries on into the next tile.
#include "combine.cuh"
#include "forward_loads.cuh"
#include "softmax.cuh"
#include "store.cuh"

static_assert(BLOCK_Q == 64 * CONSUMERS);
constexpr bool DEFERS_DESCALE = IS_FLOAT8 && !HAS_BIAS && !HAS_SOFTCAP;  // to the exponent
constexpr bool TAKES_TURNS = !IS_FLOAT8 && CONSUMERS < 4;              // other products are too short to gain by it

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
  int key, clear_begin, clear_end;  // the block being scored, and its tile's range that needs no masking
  float key_biases[ceil_div(BLOCK_KV, 32)];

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
      for (int walked = 1; walked < to - from;) middle_steps(n, walked, to - from);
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
  static DEVICE bool has_output(u32 walked) { return IS_FLOAT8 ? walked % STRETCH_BLOCKS != 1 : walked > 1; }

  // Four warpgroups do not take turns, and reverse their order in every other tile. So those that a short sequence
  // or a causal mask leaves idle get on with the next.
  DEVICE int place_in(u32 n) const { return CONSUMERS == 4 ? own_warp ^ n % 2 * 12 : own_warp; }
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

  // A warp's branches and waits come between its softmax and its next products, where nothing hides them. So it
  // takes steps with a single vote after each, until something calls for more care.
  DEVICE void middle_steps(u32 n, int& walked, int blocks) {
    shared.value_ring.wait(previous), shared.key_ring.wait(current);
    float sum_before[2];
    bool is_sound, goes_on;
    do {
      run_products(n, has_output(walked));
      sum_before[0] = softmax.sum[0], sum_before[1] = softmax.sum[1];
      softmax.note_peaks(scores);
      is_sound = !(ends_stretch(walked++) | softmax.is_wary);
      if (__builtin_expect(!is_sound, false)) break;
      goes_on = (walked < blocks) & shared.value_ring.holds(previous) & shared.key_ring.holds(current);
      is_sound = softmax.try_block(p, scores, weights, counts);
    } while (__all_sync(ALL_LANES, is_sound & goes_on));
    if (ends_stretch(walked - 1)) start_stretch(n, walked - 1);
    else if (!__all_sync(ALL_LANES, is_sound)) softmax.redo_block(p, scores, weights, sum_before, out, counts);
  }

  static DEVICE bool ends_stretch(u32 walked) { return IS_FLOAT8 && walked % STRETCH_BLOCKS == 0; }

  DEVICE void start_stretch(u32 n, int walked) {
#if IS_FLOAT8
    Mass masses[2];
    float factor[2], share[2];
    finish_rows(shared.tiles[n], softmax.totals(), walked, masses, factor, share);
    shared.carries[warp].add(out, masses, factor, share, walked == STRETCH_BLOCKS);
    softmax.first_block<false>(p, scores, weights, counts);
#endif
  }

  // Ends the walk of the previous tile, and begins that of tile n.
  DEVICE void joining_step(u32 n, bool accumulate) {
    enter_tile(n, 0);
    shared.value_ring.wait(previous), shared.key_ring.wait(current);
    run_products(n, accumulate);
    softmax.first_block<true>(p, scores, weights, counts);
  }

  DEVICE void last_step(bool accumulate) {
    shared.value_ring.wait(previous);
    start_output(accumulate);
    wait_products<0>(out, weights);
    shared.value_ring.release(previous);
  }

  DEVICE void run_products(u32 n, bool accumulate) {
    const auto values = previous;
    start_scores(n);
    start_output(accumulate);
    pass_turn();
    finish_scores<1>(n);
    wait_products<0>(out, weights);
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
    if (TAKES_TURNS) named_barrier_wait(1 + group, 256);
  }
  DEVICE void pass_turn() {
    if (TAKES_TURNS) named_barrier_arrive(group == CONSUMERS - 1 ? 1 : 2 + group, 256);
  }

  DEVICE void enter_tile(u32 n, int block) {
    const Tile& tile = shared.tiles[n];
    take_place(n);
    key = uniform(tile.begin) + block * BLOCK_KV;
    clear_begin = uniform(tile.shares[warp / 4].clear_begin), clear_end = uniform(tile.shares[warp / 4].clear_end);
    // The exponent's factor must stay positive, so a negative descale takes every block through the masking.
    softmax.unit = DEFERS_DESCALE ? fabsf(p.unit * tile.dot_descale) + 1e-30f : HAS_BIAS ? 1.f : p.unit;
    if (DEFERS_DESCALE && uniform(tile.dot_descale < 0)) clear_end = 0;
    query_slot = uniform(shared.query_ring.slot(n));
    shared.query_ring.wait(n);
  }

  DEVICE void start_scores(u32 n) {
    if (MASK == KEY_MASK) {
      const Tile& tile = shared.tiles[n];
      UNROLL for (int i = 0; 32 * i < BLOCK_KV; ++i)
        key_biases[i] = key_bias(p, tile.sequence, tile.head, key + 32 * i + lane_id(), tile.kv.len);
    }
    wait_for_turn();
    start_dots(scores, shared.queries[query_slot], warp / 4 * 64, shared.keys[current.slot]);
  }

  DEVICE void start_output(bool accumulate) {
    const auto& values = shared.values[previous.slot];
#if IS_FLOAT8
    out.pin();
    start_dots(out, weights, values, accumulate);
#else
    start_product(out, weights, values, accumulate);
#endif
  }

  DEVICE void scale_scores(float factor) {
    UNROLL for (int i = 0; i < scores.SIZE; ++i) scores[i] *= factor;
  }

  template <int Pending>
  DEVICE void finish_scores(u32 n) {
    wait_products<Pending>(scores);
    shared.key_ring.release(current);
    const Tile& tile = shared.tiles[n];
    if (IS_FLOAT8 && !DEFERS_DESCALE) scale_scores(tile.dot_descale);
    if (HAS_SOFTCAP) {
      UNROLL for (int i = 0; i < scores.SIZE; ++i) scores[i] = fast_tanh(scores[i] * p.scale_over_cap);
    }
    if (HAS_BIAS) add_biases(tile);
    if (key < clear_begin || key + BLOCK_KV > clear_end) {
      if (DEFERS_DESCALE && uniform(tile.dot_descale < 0)) scale_scores(-1);
      UNROLL for (int half = 0; half < 2; ++half) {
        const int diagonal = diagonal_of(tile, half);
        hide_outside(scores, half, diagonal - p.left, min(diagonal + p.right + 1, tile.kv.len - key));
      }
    }
    key += BLOCK_KV, advance();
  }

  DEVICE int row_of(int half) const { return 16 * warp + row_in_warp(half); }
  DEVICE Shape shape() const { return {p.heads, p.dim_v, p.pack, p.pack_reciprocal}; }
  DEVICE int token_of(int half) const { return shape().token(row_of(half)); }
  DEVICE int head_of(const Tile& tile, int half) const { return tile.head + shape().head(row_of(half)); }
  DEVICE int diagonal_of(const Tile& tile, int half) const { return tile.first + token_of(half) + tile.shift - key; }

  DEVICE void add_biases(const Tile& tile) {
#if MASK_STAGES
    struct alignas(2 * sizeof(MaskElement)) Pair {
      MaskElement at[2];
    };
    const MaskBlock& mask = shared.masks[shared.mask_ring.slot(step)];
    shared.mask_ring.wait(step);
    UNROLL for (int i = 0; i < scores.SIZE; i += 2) {
      const Pair pair = mask.template pair<Pair>(16 * warp + 8 * scores.half(i), scores.column(i));
      UNROLL for (int j = 0; j < 2; ++j) scores[i + j] = fmaf(scores[i + j], p.unit, as_bias(pair.at[j]));
    }
    scores.pin();
    __syncwarp();
    shared.mask_ring.release(step);
#else
    scale_scores(p.unit);
#endif
    if (MASK == KEY_MASK) {
      UNROLL for (int word = 0; 32 * word < BLOCK_KV; ++word) {
        if (!__any_sync(ALL_LANES, key_biases[word] != 0)) continue;
        UNROLL for (int i = 16 * word; i < 16 * word + 16 && i < scores.SIZE; ++i) {
          if (scores.half(i)) continue;
          const float bias = __shfl_sync(ALL_LANES, key_biases[word], scores.column(i) % 32 + first_column());
          scores[i] += bias, scores[i + 2] += bias;
        }
      }
    }
    if (HAS_ALIBI) {
      Alibi alibi[2];
      UNROLL for (int half = 0; half < 2; ++half)
        alibi[half].set(p, tile.sequence, head_of(tile, half), diagonal_of(tile, half));
      UNROLL for (int i = 0; i < scores.SIZE; ++i)
        scores[i] = alibi[scores.half(i)].add_to(scores[i], scores.column(i));
    }
  }

  // As RowTotals::finish, over the blocks walked.
  DEVICE void finish_rows(const Tile& tile, const RowTotals& totals, int walked, Mass (&masses)[2], float (&factor)[2],
                          float (&share)[2]) {
    masses[0] = masses[1] = {-INF, 1};
    if (p.sinks && tile.split == 0 && tile.cut.part != CLOSING)
      masses[0].top = p.sinks[head_of(tile, 0)], masses[1].top = p.sinks[head_of(tile, 1)];
#if IS_FLOAT8
    if (walked > STRETCH_BLOCKS) shared.carries[warp].read(masses);
#endif
    totals.finish(p, masses, factor, share);
  }

  DEVICE void write_tile(u32 n, int walked) {
    const Tile& tile = shared.tiles[n];
    const Rows rows = tile.rows;
    const bool opens = tile.cut.is(p, OPENING), closes = tile.cut.is(p, CLOSING);
    take_place(n);
    if (closes) tile.cut.wait_for_opening(p);
    if (uniform(16 * warp < rows.written)) {
      Mass masses[2];
      float factor[2], share[2];
      finish_rows(tile, ended, walked, masses, factor, share);
#if IS_FLOAT8
      if (walked > STRETCH_BLOCKS) shared.carries[warp].merge_into(out, factor, share), factor[0] = factor[1] = 1;
      factor[0] *= tile.value_descale, factor[1] *= tile.value_descale;
#endif
      Staging& own_queries = *reinterpret_cast<Staging*>(shared.queries[shared.query_ring.slot(n)].row(16 * warp));
      if (closes) merge_opening(tile, rows, masses, factor, own_queries);
      write_statistics(tile, rows, masses, opens);
      if (p.splits > 1) store_float_rows<false>(p.partial_out, shape(), rows, 16 * warp, out, factor);
      else store_rows(p.out, shape(), rows, 16 * warp, out, factor, own_queries);
    }
    if (opens) tile.cut.announce_opening(p);
    shared.tiles.release(n);
    shared.query_ring.release(n);
  }

  DEVICE Mass* opening_mass(const Tile& tile, int row) const { return p.masses + tile.cut.number * BLOCK_Q + row; }

  DEVICE void merge_opening(const Tile& tile, const Rows& rows, Mass (&masses)[2], float (&factor)[2],
                            Staging& staging) {
    float share[2];
    UNROLL for (int half = 0; half < 2; ++half) {
      float2 opened = {-INF, 0};
      if (row_of(half) < rows.live) opened = __ldcg(reinterpret_cast<float2*>(opening_mass(tile, row_of(half))));
      float scale;
      factor[half] *= masses[half].total;
      masses[half].add({opened.x, opened.y}, scale, share[half]);
      factor[half] *= scale;
    }
    add_stored_rows(p.out, shape(), rows, 16 * warp, out, factor, share, staging);
  }

  // Of the four lanes that share two rows, the first speaks for one and the second for the other.
  DEVICE void write_statistics(const Tile& tile, const Rows& rows, const Mass (&masses)[2], bool opens) {
    const int half = lane_id() % 2, row = row_of(half);
    const bool speaks = lane_id() % 4 < 2;
    if ((p.lse || p.masses) && speaks && row < rows.written) {
      const Mass own = row >= rows.live ? Mass{-INF, 0} : half ? masses[1] : masses[0];
      if (opens) *opening_mass(tile, row) = own;
      else if (p.splits > 1) p.masses[rows.origin + shape().rows_before(row)] = own;
      else if (p.lse) p.lse[tile.lse_origin + i64(shape().head(row)) * p.q.tokens + shape().token(row)] = own.lse();
    }
    if (HAS_MAX_LOGIT) {
      const float peaks[2] = {max_lanes<4>(ended.peak[0]), max_lanes<4>(ended.peak[1])};
      const float peak = RowTotals::natural(p, half ? peaks[1] : peaks[0]);
      float* const highest = p.max_logit + head_of(tile, half);
      if (speaks && row < rows.live && peak > __ldcg(highest)) atomic_max(highest, peak);
    }
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, 1) unattn_forward(const __grid_constant__ Params p) {
  extern __shared__ Shared memory[];
  Shared& shared = memory[0];
  const int warp = uniform(threadIdx.x / 32);
  allow_next_kernel();
  if (warp < 4) {
    shrink_registers<PRODUCER_REGISTERS>();
    if (warp > 0) wait_for_init();
    if (warp == 0) schedule_and_load_queries(p, shared);
    if (warp == 1) load_keys_and_values(p, shared);
#if IS_FLOAT8
    if (warp >= 2) transpose_all_values(shared, warp - 2);
#endif
  } else {
    if (threadIdx.x == 128) shared.init(), fence_async_proxy();
    if (threadIdx.x == 160) prefetch_map(p.query.map), prefetch_map(p.key.map), prefetch_map(p.value.map);
    wait_for_init();
    grow_registers<CONSUMER_REGISTERS>();
    Consumer(p, shared, warp - 4).run();
  }
}
