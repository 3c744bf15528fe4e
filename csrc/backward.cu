// The backward pass. Each consumer warpgroup has 64 keys of a tile, and walks over the blocks of queries that see
// them. Everything is transposed, keys by queries, so that P and dS stay in registers for their products:
//
//   P = exp(K Q^T - lse)      dV += P dO
//   dS = P (V dO^T - delta)   dK += dS Q     dQ += dS^T K, through shared memory, and added to a sum in L2
//
// Where dK and dV do not fit in registers together, the pass is compiled twice: for dV, and for dK and dQ.
#include "backward_loads.cuh"

static_assert(BLOCK_KV == 64 * CONSUMERS && CONSUMERS == 2);

// A step's dQ is cut into pieces of 64 x DQ_COLUMNS, which the warpgroups take in turn.
constexpr int PIECES_ACROSS = DIM / DQ_COLUMNS;
[[maybe_unused]] constexpr int PIECES = BLOCK_Q / 64 * PIECES_ACROSS;

class Consumer {
  const Params& p;
  Shared& shared;
  const int warp, group;
  u32 step = 0;  // over all tiles
  Fragment<DIM> dk;
  Fragment<DIM_V> dv;
  Packed<DIM> keys;  // if HOLDS_OPERANDS
  Packed<DIM_V> values;
  int clear_begin, clear_end;

 public:
  DEVICE Consumer(const Params& p, Shared& shared, int warp) : p(p), shared(shared), warp(warp), group(warp / 4) {}

  DEVICE void run() {
    wait_for_previous_kernel();
    for (u32 n = 0;; ++n) {
      const int blocks = shared.tiles.receive(n);
      if (blocks < 0) break;
      const Tile& tile = shared.tiles[n];
      clear_begin = uniform(tile.clear_begin), clear_end = uniform(tile.clear_end);
      dk.clear(), dv.clear();
      const u32 held = shared.key_ring.slot(n);
      shared.key_ring.wait(n);
#if HOLDS_OPERANDS
      shared.keys[held].read(keys, 16 * warp), shared.values[held].read(values, 16 * warp);
#endif
      for (Walk walk(p, tile, blocks); walk.steps > 0; walk.advance(p), ++step) take_step(tile, walk, held);
      write_tile(n);
    }
    if (STAGES_DQ) wait_for_sources();
  }

 private:
#if COMPUTES_DK
  DEVICE void take_step(const Tile& tile, const Walk& walk, u32 held) {
    const u32 slot = shared.query_ring.slot(step);
    Fragment<BLOCK_Q> scores, grad_weights;
    Packed<BLOCK_Q> weights, grad_scores;
    shared.query_ring.wait(step);
    if (HOLDS_OPERANDS) start_dots(scores, keys, shared.queries[slot]);
    else start_dots(scores, shared.keys[held], 64 * group, shared.queries[slot]);
    shared.grad_out_ring.wait(step);
    if (HOLDS_OPERANDS) start_dots(grad_weights, values, shared.grad_outs[slot]);
    else start_dots(grad_weights, shared.values[held], 64 * group, shared.grad_outs[slot]);

    wait_products<1>(scores);
    weigh(tile, walk, scores, weights);
    if (COMPUTES_DV && EARLY_DV) start_product(dv, weights, shared.grad_outs[slot], true);
    else if (DIM > 64) shared.anchor.after(HAS_SOFTCAP ? weights.digest() : scores.digest());
    wait_products<COMPUTES_DV && EARLY_DV>(grad_weights);
    if (!COMPUTES_DV) shared.grad_out_ring.release(step);
    UNROLL for (int k = 0; k < BLOCK_Q / 16; ++k) {
      float delta[8];
      Statistics::read(shared.statistics[slot].delta, k, delta);
      UNROLL for (int i = 0; i < 8; ++i) grad_weights[8 * k + i] = scores[8 * k + i] * (grad_weights[8 * k + i] - delta[i]);
    }
    grad_scores.set(grad_weights);
    if (!EARLY_DV && !HAS_SOFTCAP) weights.set(scores);  // rounded this late, they need no registers of their own
    if (COMPUTES_DV && !EARLY_DV) start_product(dv, weights, shared.grad_outs[slot], true);

    // No barrier guards this buffer: its readers, two steps ago, have since written their half of the other one,
    // and this warpgroup has either waited for that or was itself the reader.
    shared.grad_scores[step % 2].write(grad_scores, 16 * warp);
    fence_async_proxy();
    __syncwarp();
    shared.grad_scores_written[step % 2].arrive_as_warp();

    int piece = (group + step * PIECES) % 2;
    if (PIECES == 1 && piece == 1) {
      start_product(dk, grad_scores, shared.queries[slot], true);
      finish_dv<1>(weights);
      finish_dk<0>(grad_scores);
      return;
    }
    Fragment<DQ_COLUMNS> dq;
    if (DQ_FIRST) {
      start_dq(dq, piece, held);
      finish_dv<1>(weights);
      start_product(dk, grad_scores, shared.queries[slot], true);
      wait_products<1>(dq);
      add_dq(tile, walk, dq, piece);
      finish_dk<0>(grad_scores);
    } else {
      start_product(dk, grad_scores, shared.queries[slot], true);
      finish_dv<1>(weights);
      start_dq(dq, piece, held);
      finish_dk<1>(grad_scores);
      wait_products<0>(dq);
      add_dq(tile, walk, dq, piece);
    }
    if (PIECES > 2) {
      for (piece += 2; piece < PIECES; piece += 2) {
        start_dq(dq, piece, held);
        wait_products<0>(dq);
        add_dq(tile, walk, dq, piece);
      }
    }
  }

  template <int Pending>
  DEVICE void finish_dv(Packed<BLOCK_Q>& weights) {
    if (!COMPUTES_DV) return;
    wait_products<Pending>(dv, weights);
    shared.grad_out_ring.release(step);
  }

  template <int Pending>
  DEVICE void finish_dk(Packed<BLOCK_Q>& grad_scores) {
    wait_products<Pending>(dk, grad_scores);
    shared.query_ring.release(step);
  }

  DEVICE void start_dq(Fragment<DQ_COLUMNS>& dq, int piece, u32 held) {
    shared.grad_scores_written[step % 2].wait(step / 2);
    const int key_panel = piece % PIECES_ACROSS * (DQ_COLUMNS / 64);
    start_transposed_product(dq, shared.grad_scores[step % 2], piece / PIECES_ACROSS, shared.keys[held], key_panel);
  }

  DEVICE void add_dq(const Tile& tile, const Walk& walk, const Fragment<DQ_COLUMNS>& dq, int piece) {
    const int row = piece / PIECES_ACROSS * 64 + warp % 4 * 16;
    if (walk.query + row >= tile.q.len) return;
    float* sum = dq_sum_of(p, walk.slot(p, tile), walk.head(tile), row) + piece % PIECES_ACROSS * DQ_COLUMNS * 16;
#if STAGES_DQ
    float4* staging = reinterpret_cast<float4*>(free_staging());
    UNROLL for (int i = 0; i < dq.SIZE; i += 4) staging[8 * i + lane_id()] = {dq[i], dq[i + 1], dq[i + 2], dq[i + 3]};
    fence_async_proxy();
    __syncwarp();
    if (lane_id() == 0) add_floats(sum, staging, DQ_COLUMNS * 16 * sizeof(float));
#else
    UNROLL for (int i = 0; i < dq.SIZE; i += 4) atomic_add(sum + 32 * i + 4 * lane_id(), dq[i], dq[i + 1], dq[i + 2], dq[i + 3]);
#endif
  }
#else
  DEVICE void take_step(const Tile& tile, const Walk& walk, u32 held) {
    const u32 slot = shared.query_ring.slot(step);
    Fragment<BLOCK_Q> scores;
    Packed<BLOCK_Q> weights;
    shared.query_ring.wait(step);
    start_dots(scores, shared.keys[held], 64 * group, shared.queries[slot]);
    wait_products<0>(scores);
    weigh(tile, walk, scores, weights);
    shared.grad_out_ring.wait(step);
    start_product(dv, weights, shared.grad_outs[slot], true);
    shared.query_ring.release(step);
    wait_products<0>(dv, weights);
    shared.grad_out_ring.release(step);
  }
#endif

  // Turns dot products into the weights P. `scores` gets them too, times the derivative of any softcap.
  DEVICE void weigh(const Tile& tile, const Walk& walk, Fragment<BLOCK_Q>& scores, Packed<BLOCK_Q>& weights) {
    if (walk.query < clear_begin || walk.query + BLOCK_Q > clear_end) {
      UNROLL for (int half = 0; half < 2; ++half) {
        const int key = tile.first + row_of(half), diagonal = key - tile.shift - walk.query;
        hide_outside(scores, half, diagonal - p.right, key < tile.kv.len ? diagonal + p.left + 1 : 0);
      }
    }
    Alibi alibi[2];
    float key_biases[2] = {};
    UNROLL for (int half = 0; half < 2; ++half) {
      const int key = tile.first + row_of(half);
      if (HAS_ALIBI) alibi[half].set(p, tile.sequence, walk.head(tile), key - tile.shift - walk.query);
      if (MASK == KEY_MASK) key_biases[half] = key_bias(p, tile.sequence, walk.head(tile), key, tile.kv.len);
    }
#if MASK_STAGES
    const MaskBlock& mask = shared.masks[shared.mask_ring.slot(step)];
    shared.mask_ring.wait(step);
#endif
    UNROLL for (int k = 0; k < BLOCK_Q / 16; ++k) {
      float lse[8], weight[8];
      Statistics::read(shared.statistics[shared.query_ring.slot(step)].lse, k, lse);
      UNROLL for (int j = 0; j < 8; ++j) {
        const int i = 8 * k + j, half = scores.half(i), column = scores.column(i);
        const float x = HAS_SOFTCAP ? fast_tanh(scores[i] * p.scale_over_cap) : scores[i];
        float exponent = fmaf(x, p.exponent_scale, -lse[j]);
        if (HAS_BIAS) {
          float bias = key_biases[half];
#if MASK_STAGES
          bias = as_bias(mask.element(first_column() + column % 8, row_of(half), column / 8 * 8));
#endif
          float score = fmaf(x, p.unit, bias);
          if (HAS_ALIBI) score = alibi[half].add_to(score, column);
          exponent = (score - lse[j]) * LOG2E;
        }
        // Rounding in a huge LSE must not make a weight overflow.
        weight[j] = fast_exp2(CLAMPS ? at_most_zero(exponent) : exponent);
        // tanh has made a hidden score finite, and the mask may hold anything outside the sequences.
        if ((HAS_SOFTCAP || MASK == FULL_MASK) && scores[i] == -INF) weight[j] = 0;
        if (MASK == FULL_MASK && lse[j] == INF) weight[j] = 0;
        scores[i] = HAS_SOFTCAP ? weight[j] * fmaf(-x, x, 1.f) : weight[j];
      }
      if (!EARLY_DV && !HAS_SOFTCAP && COMPUTES_DK) continue;
      UNROLL for (int j = 0; j < 4; ++j) weights.at[4 * k + j] = pack(weight[2 * j], weight[2 * j + 1]);
    }
#if MASK_STAGES
    scores.pin();
    __syncwarp();
    shared.mask_ring.release(step);
#endif
  }

  DEVICE int row_of(int half) const { return 16 * warp + row_in_warp(half); }

#if STAGES_DQ
  DEVICE u8* free_staging() {
    wait_for_sources();
    __syncwarp();
    return shared.dq_staging[warp].bytes;
  }
#endif

  DEVICE void write_tile(u32 n) {
#if STAGES_DQ
    shared.key_ring.release(n);
    u8* staging = free_staging();
#elif COMPUTES_DK
    u8* staging = shared.values[shared.key_ring.slot(n)].row(16 * warp);
#else
    u8* staging = shared.keys[shared.key_ring.slot(n)].row(16 * warp);
#endif
    if (COMPUTES_DV) write_gradient(shared.tiles[n], p.dv, p.dim_v, dv, 1.f, staging);
    if (COMPUTES_DK) write_gradient(shared.tiles[n], p.dk, p.dim, dk, p.scale, staging);
    shared.tiles.release(n);
    if (!STAGES_DQ) shared.key_ring.release(n);
  }

  template <int N>
  DEVICE void write_gradient(const Tile& tile, void* tensor, int dim, const Fragment<N>& x, float factor, u8* staging) {
    const Rows rows = {(tile.kv.first(p.kv) + tile.first) * p.heads_kv + tile.head_kv, p.heads_kv, dim,
                       tile.kv.len - tile.first, tile.kv.span - tile.first};
    if (p.splits > 1 || p.pack * p.heads_kv < p.heads)
      store_float_rows<true>(static_cast<float*>(tensor), rows, 16 * warp, x, {factor, factor});
    else
      store_rows(static_cast<Element*>(tensor), rows, 16 * warp, x, {factor, factor}, *reinterpret_cast<Staging*>(staging));
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, 1) unattn_backward(const __grid_constant__ Params p) {
  extern __shared__ Shared memory[];
  Shared& shared = memory[0];
  const int warp = uniform(threadIdx.x / 32);
  if (threadIdx.x == 0) shared.init(), fence_async_proxy();
  if (threadIdx.x == 32) prefetch_map(p.query), prefetch_map(p.key), prefetch_map(p.value), prefetch_map(p.grad_out);
  __syncthreads();
  allow_next_kernel();
  if (warp < 4) {
    shrink_registers<PRODUCER_REGISTERS>();
    if (warp == 0) schedule_and_load_keys(p, shared);
    if (warp == 1) load_queries(p, shared);
  } else {
    grow_registers<CONSUMER_REGISTERS>();
    Consumer(p, shared, warp - 4).run();
  }
}
