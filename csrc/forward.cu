// The forward pass. Each consumer warpgroup has 64 rows of a tile, and walks over its blocks of keys.
//
// A step starts one block's scores and the previous block's product with the values, then does the softmax while
// they run. The walk carries on into the next tile, so the tensor cores have work while an output is written.
#include "combine.cuh"
#include "forward_loads.cuh"
#include "softmax.cuh"
#include "store.cuh"

static_assert(BLOCK_Q == 64 * CONSUMERS);

class Consumer {
  const Params& p;
  Shared& shared;
  const int warp, group;
  u32 step = 0;  // blocks whose scores are done, over all tiles
  Fragment<BLOCK_KV> scores;
  Packed<BLOCK_KV> weights;
  Fragment<DIM_V> out;
  Packed<DIM> queries;  // if HOLDS_OPERANDS
  Softmax softmax, ended;  // of the tile being walked, and of the one being written
  int query_slot;
  int key, clear_begin, clear_end;  // the block being scored, and its tile's range that needs no masking
  float key_biases[ceil_div(BLOCK_KV, 32)];

 public:
  DEVICE Consumer(const Params& p, Shared& shared, int warp) : p(p), shared(shared), warp(warp), group(warp / 4) {}

  DEVICE void run() {
    if (group == CONSUMERS - 1) pass_turn();
    bool has_begun = false;
    for (u32 n = 0;; ++n) {
      const int blocks = shared.tiles.receive(n);
      if (blocks < 0) return;
      if (blocks == 0) {
        shared.query_ring.wait(n);
        softmax.clear();
        out.clear();
      } else {
        if (!has_begun) first_step(n);
        for (int block = 1; block < blocks; ++block) middle_step(n, block > 1);
        has_begun = TILE_STAGES > 1 && shared.tiles.receive(n + 1) > 0;
        if (has_begun) joining_step(n, blocks > 1);
        else last_step(blocks > 1);
      }
      if (!has_begun) ended = softmax;
      write_tile(n);
    }
  }

 private:
  DEVICE void first_step(u32 n) {
    enter_tile(n);
    start_scores(n);
    pass_turn();
    finish_scores<0>(n);
    softmax.start(p, scores);
    softmax.exponentiate(p, scores);
    weights.set(scores);
  }

  DEVICE void middle_step(u32 n, bool accumulate) {
    start_scores(n);
    start_output(accumulate);
    pass_turn();
    finish_scores<1>(n);
    float factor[2];
    const bool raised = softmax.raise(p, scores, factor);
    finish_step();
    if (raised) {
      UNROLL for (int i = 0; i < out.SIZE; ++i) out[i] *= factor[out.half(i)];
    }
  }

  // Ends the walk of tile n and begins that of tile n + 1.
  DEVICE void joining_step(u32 n, bool accumulate) {
    enter_tile(n + 1);
    start_scores(n + 1);
    start_output(accumulate);
    pass_turn();
    ended = softmax;
    finish_scores<1>(n + 1);
    softmax.start(p, scores);
    finish_step();
  }

  DEVICE void last_step(bool accumulate) {
    start_output(accumulate);
    wait_products<0>(out, weights);
    shared.value_ring.release(step - 1);
  }

  // The new weights overwrite those that the running product reads, so it must end first. A short one has ended
  // by now, and waiting for it early lets the rounding of the weights hide among the exponentials.
  DEVICE void finish_step() {
    if (!SHORT_PRODUCT) {
      softmax.exponentiate(p, scores);
      shared.anchor.after(__float_as_uint(softmax.sum[0] + softmax.sum[1]));
    }
    wait_products<0>(out, weights);
    shared.value_ring.release(step - 2);
    if (SHORT_PRODUCT) softmax.exponentiate(p, scores);
    weights.set(scores);
  }

  // Warpgroups start their products in turn, so that one's softmax runs under another's products.
  DEVICE void wait_for_turn() {
    if (TAKES_TURNS) named_barrier_wait(1 + group, 256);
  }
  DEVICE void pass_turn() {
    if (TAKES_TURNS) named_barrier_arrive(group == CONSUMERS - 1 ? 1 : 2 + group, 256);
  }

  DEVICE void enter_tile(u32 n) {
    const Tile& tile = shared.tiles[n];
    key = uniform(tile.begin), clear_begin = uniform(tile.clear_begin), clear_end = uniform(tile.clear_end);
    query_slot = uniform(shared.query_ring.slot(n));
    shared.query_ring.wait(n);
    if (HOLDS_OPERANDS) shared.queries[query_slot].read(queries, 16 * warp);
  }

  DEVICE void start_scores(u32 n) {
    if (MASK == KEY_MASK) {
      const Tile& tile = shared.tiles[n];
      UNROLL for (int i = 0; 32 * i < BLOCK_KV; ++i)
        key_biases[i] = key_bias(p, tile.sequence, tile.head, key + 32 * i + lane_id(), tile.kv.len);
    }
    const KeyBlock& keys = shared.keys[shared.key_ring.slot(step)];
    shared.key_ring.wait(step);
    wait_for_turn();
    if (HOLDS_OPERANDS) start_dots(scores, queries, keys);
    else start_dots(scores, shared.queries[query_slot], 64 * group, keys);
  }

  DEVICE void start_output(bool accumulate) {
    shared.value_ring.wait(step - 1);
    start_product(out, weights, shared.values[shared.value_ring.slot(step - 1)], accumulate);
  }

  template <int Pending>
  DEVICE void finish_scores(u32 n) {
    wait_products<Pending>(scores);
    shared.key_ring.release(step);
    const Tile& tile = shared.tiles[n];
    if (HAS_SOFTCAP) {
      UNROLL for (int i = 0; i < scores.SIZE; ++i) scores[i] = fast_tanh(scores[i] * p.scale_over_cap);
    }
    if (HAS_BIAS) add_biases(tile);
    if (key < clear_begin || key + BLOCK_KV > clear_end) {
      UNROLL for (int half = 0; half < 2; ++half) {
        const int diagonal = diagonal_of(tile, half);
        hide_outside(scores, half, diagonal - p.left, min(diagonal + p.right + 1, tile.kv.len - key));
      }
    }
    key += BLOCK_KV, ++step;
  }

  DEVICE int row_of(int half) const { return 16 * warp + row_in_warp(half); }
  DEVICE int token_of(int half) const { return row_of(half) * p.pack_reciprocal >> 16; }
  DEVICE int head_of(const Tile& tile, int half) const { return tile.head + row_of(half) - token_of(half) * p.pack; }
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
    UNROLL for (int i = 0; i < scores.SIZE; ++i) scores[i] *= p.unit;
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
      UNROLL for (int i = 0; i < scores.SIZE; ++i) scores[i] = alibi[scores.half(i)].add_to(scores[i], scores.column(i));
    }
  }

  DEVICE void write_tile(u32 n) {
    const Tile& tile = shared.tiles[n];
    // Each split has a batch of its own in the partial results.
    const i64 batch_row = i64(tile.split) * p.batch + tile.q.row;
    const int first = tile.q.start + tile.first;
    const Rows rows = {(batch_row * p.q.tokens + first) * p.heads + tile.head,
                       p.heads,
                       p.dim_v,
                       clamp(tile.q.len - tile.first, 0, p.tile_tokens) * p.pack,
                       min(tile.q.span - tile.first, p.tile_tokens) * p.pack,
                       p.pack,
                       p.pack_reciprocal};
    float* const lses = p.splits > 1 ? p.partial_lse : p.lse;
    float factor[2];
    UNROLL for (int half = 0; half < 2; ++half) {
      const int head = head_of(tile, half);
      const bool is_live = row_of(half) < rows.live, speaks_for_row = first_column() == 0;
      const float lse = ended.finish(p, half, p.sinks && tile.split == 0 ? p.sinks[head] : -INF, factor[half]);
      if (lses && speaks_for_row && row_of(half) < rows.written)
        lses[(batch_row * p.heads + head) * p.q.tokens + first + token_of(half)] = is_live ? lse : -INF;
      if (HAS_MAX_LOGIT) {
        const float peak = Softmax::natural(p, max_lanes<4>(ended.peak[half]));
        if (is_live && speaks_for_row && peak > __ldcg(p.max_logit + head)) atomic_max(p.max_logit + head, peak);
      }
    }
    if (p.splits > 1) {
      store_float_rows<false>(p.partial_out, rows, 16 * warp, out, factor);
    } else {
      u8* own_queries = shared.queries[shared.query_ring.slot(n)].row(16 * warp);
      store_rows(p.out, rows, 16 * warp, out, factor, *reinterpret_cast<Staging*>(own_queries));
    }
    shared.tiles.release(n);
    shared.query_ring.release(n);
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, 1) unattn_forward(const __grid_constant__ Params p) {
  extern __shared__ Shared memory[];
  Shared& shared = memory[0];
  const int warp = uniform(threadIdx.x / 32);
  if (threadIdx.x == 0) shared.init(), fence_async_proxy();
  if (threadIdx.x == 32) prefetch_map(p.query), prefetch_map(p.key), prefetch_map(p.value);
  __syncthreads();
  allow_next_kernel();
  if (warp < 4) {
    shrink_registers<PRODUCER_REGISTERS>();
    if (warp == 0) schedule_and_load_queries(p, shared);
    if (warp == 1) load_keys_and_values(p, shared);
  } else {
    grow_registers<CONSUMER_REGISTERS>();
    Consumer(p, shared, warp - 4).run();
  }
}
