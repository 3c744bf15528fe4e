// The backward pass. Each consumer warpgroup has 64 keys of a tile, and loops over the blocks of queries that see
// them. Everything is transposed, keys by queries, so that P and dS stay in registers for their MMAs:
//
//   P = exp(K Q^T - lse)      dV += P dO
//   dS = P (V dO^T - delta)   dK += dS Q     dQ += dS^T K, through shared memory, and added to a sum in L2
//
// dQ needs both warpgroups' dS, so it runs a step late, and neither has to wait for the other.
// Where dK and dV do not fit in registers together, the pass is compiled twice: for dK and dQ, and for dV.
#include "common/dropout.cuh"
#include "sm90/backward/capture_gradients.cuh"
#include "sm90/backward/loads.cuh"
#include "sm90/backward/mask_gradient.cuh"
#if HAS_LISTS
#include "common/find_blocks.cuh"
#endif

static_assert(BLOCK_KV == 64 * CONSUMERS && CONSUMERS == 2);

class Consumer {
  const Params& p;
  Shared& shared;
  const int warp, group;
  u32 step = 0;  // over all tiles
  Fragment<DIM> dk;
  Fragment<DIM_V> dv;
  Packed<DIM> keys;  // if HOLDS_OPERANDS
  Packed<DIM_V> values;
  BlockRange range;
  int q_len;
  Visible visible;
  DistanceTerms<BLOCK_Q> distance_terms;
  Fragment<BLOCK_Q> by_load[ScoreMod::LOADS + 1];  // the weights times the score's derivative by each learned load
  CaptureGradients capture_gradients;
  Fragment<BLOCK_Q> by_mask;  // likewise by attn_mask
  Dropout dropout;
  StatisticsMma statistics_mma;

 public:
  DEVICE Consumer(const Params& p, Shared& shared, int warp) : p(p), shared(shared), warp(warp), group(warp / 4) {}

  DEVICE void run() {
    wait_for_statistics();
    if (!COMPUTES_DV) allow_next_kernel();
    for (u32 n = 0;; ++n) {
      const int blocks = shared.tiles.receive(n);
      if (blocks < 0) break;
      const Tile& tile = shared.tiles[n];
      range.enter(tile, group);
#if HAS_GRID
      q_len = OUTSIDE, visible.enter(p, tile, {row_of(0), row_of(1)});
#else
      q_len = uniform(tile.q.len);
#endif
      dk.clear(), dv.clear();
      if (HAS_DROPOUT) dropout.enter(p, tile, {tile.first + row_of(0), tile.first + row_of(1)});
      const u32 held = shared.key_ring.slot(n);
      shared.key_ring.wait(n);
#if HOLDS_OPERANDS
      shared.keys[held].read(keys, 16 * warp), shared.values[held].read(values, 16 * warp);
#endif
      bool owes_dq = false;
      for (QueryLoop loop(p, tile, blocks); loop.steps > 0; loop.advance(p), ++step, owes_dq = true)
        take_step(tile, loop, owes_dq, held);
#if COMPUTES_DK
      if (blocks > 0) add_pieces(tile, first_piece(group, step - 1), held);
#endif
      write_tile(n);
    }
    capture_gradients.flush();
    if (!COMPUTES_DK) wait_for_previous_kernel();  // what follows waits only for this one
  }

 private:
  // Beside the widest dK and dV there is room for one block of floats. So P is rounded before dP is begun.
  static constexpr bool SPARES_REGISTERS = COMPUTES_DK && COMPUTES_DV && DIM + DIM_V > 256;
  static_assert(!SPARES_REGISTERS || !(Score::HAS_SLOPE || HAS_DROPOUT));
  // With one buffer, the queries are taken up last and let go first, so that other MMAs hide the next ones' load.
  static constexpr bool SPARES_QUERIES = STAGES == 1 && !SPARES_REGISTERS;
  static constexpr bool OVERLAPS_SOFTMAX = !SPARES_REGISTERS && !SPARES_QUERIES;  // with the MMA for dP
  static constexpr bool DEFERS_DV = COMPUTES_DV && !SPARES_REGISTERS;             // until dK is begun

  static_assert(!FOLDS_STATISTICS || !(HAS_BIAS || HAS_SOFTCAP || HAS_DROPOUT || SPARES_QUERIES));

  // Statistics are read well ahead of their use, because MMAs leave little of shared memory's bandwidth.
  // There are registers for this many groups of 16 queries.
  static constexpr int EARLY_READS = SPARES_REGISTERS ? 1 : 4;
  static constexpr bool CAPS_BEFORE_MASK = HAS_MASK_GRAD && HAS_SOFTCAP;
  static constexpr bool READS_MASK_TRANSPOSED = sizeof(MaskElement) == 2;

  DEVICE void start_scores(Fragment<BLOCK_Q>& scores, Fragment<BLOCK_Q>& lse, u32 slot, u32 held) {
    UNROLL for (int k = 0; k < EARLY_READS; ++k) Statistics::read(shared.statistics[slot].lse, k, lse.at + 8 * k);
    const auto less_lse = statistics_mma.subtracting(scores, shared.statistics[slot].lse);
    if (HOLDS_OPERANDS) start_dots(scores, keys, shared.queries[slot], false, less_lse);
    else start_dots(scores, shared.keys[held], 64 * group, shared.queries[slot], less_lse);
  }

#if COMPUTES_DK
  DEVICE void take_step(const Tile& tile, QueryLoop& loop, bool owes_dq, u32 held) {
    const u32 slot = shared.query_ring.slot(step);
    Fragment<BLOCK_Q> scores, lse, delta, grad_weights;
    Packed<BLOCK_Q> weights, grad_scores;
    const auto less_delta = statistics_mma.subtracting(grad_weights, shared.statistics[slot].delta);
    const auto start_grad_weights = [&] {
      shared.grad_out_ring.wait(step);
      if (HOLDS_OPERANDS) start_dots(grad_weights, values, shared.grad_outs[slot], false, less_delta);
      else start_dots(grad_weights, shared.values[held], 64 * group, shared.grad_outs[slot], less_delta);
    };
    if (SPARES_QUERIES) start_grad_weights();
    shared.query_ring.wait(step);
    start_scores(scores, lse, slot, held);
    if (OVERLAPS_SOFTMAX) start_grad_weights();

    prepare_masks(tile, loop);
    wait_mmas<OVERLAPS_SOFTMAX>(scores);
    weigh(tile, loop, scores, lse, weights);
    if (SPARES_REGISTERS) {
      weights.set(scores), shared.anchor.after(weights.digest());
      start_grad_weights();
      start_mma(dv, weights, shared.grad_outs[slot], true);
    }
    UNROLL for (int k = 0; k < EARLY_READS; ++k) Statistics::read(shared.statistics[slot].delta, k, delta.at + 8 * k);
    if (OVERLAPS_SOFTMAX && (DIM_V > 64 || FOLDS_STATISTICS)) shared.anchor.after(Score::HAS_SLOPE ? weights.digest() : scores.digest());
    wait_mmas<0>(grad_weights);
    if (SPARES_REGISTERS) dv.pin(), weights.pin(), weights.get(scores);
    if (!DEFERS_DV) shared.grad_out_ring.release(step);
    UNROLL for (int k = 0; k < BLOCK_Q / 16; ++k) {
      UNROLL for (int i = 8 * k; i < 8 * k + 8; ++i) {
        const float kept = !HAS_DROPOUT || dropout.keeps(i) ? grad_weights[i] : 0;
        const float centred = HAS_DROPOUT ? fmaf(kept, p.dropout.keep_scale, -delta[i]) : kept - delta[i];
        if (HAS_MASK_GRAD) by_mask[i] = (CAPS_BEFORE_MASK ? by_mask[i] : scores[i]) * centred;
        grad_weights[i] = scores[i] * centred;
        UNROLL for (int load = 0; load != ScoreMod::LOADS; ++load) by_load[load][i] *= centred;
      }
      if (const int later = k + EARLY_READS; later < BLOCK_Q / 16)
        Statistics::read(shared.statistics[slot].delta, later, delta.at + 8 * later);
    }
    grad_scores.set(grad_weights);
    if (!Score::HAS_SLOPE && !SPARES_REGISTERS) weights.set(scores);
    if (HAS_DROPOUT && COMPUTES_DV) dropout.drop(weights);
    Barrier& written = shared.grad_score_ring.acquire(step);
    shared.grad_scores[step % 2].write(grad_scores, 16 * warp);

    const auto start_dv_and_dk = [&] {
      if (DEFERS_DV) start_mma(dv, weights, shared.grad_outs[slot], true);
      start_mma(dk, grad_scores, shared.queries[slot], true);
      fence_async_proxy();
      __syncwarp();
      written.arrive_as_warp();
      const Pair corner = {tile.sequence, loop.head(tile), loop.query + first_column(), tile.first + row_of(0)};
      UNROLL for (int load = 0; load != ScoreMod::LOADS; ++load)
        capture_gradients.add(p, load, by_load[load], corner, diagonals_of(tile, loop));
      if (HAS_MASK_GRAD) write_mask_gradient(p, by_mask, corner);
    };
    const int piece = first_piece(group, step - 1);
    Fragment<DQ_COLUMNS> dq;
    if (owes_dq && piece < PIECES) {
      if (SPARES_QUERIES) start_dv_and_dk(), start_dq(dq, piece, held);
      const DqStep dq_step = shared.dq.wait(step - 1);
      if (SPARES_QUERIES) finish_dv_and_dk<1>(weights, grad_scores);
      else start_dq(dq, piece, held), start_dv_and_dk();
      wait_mmas<SPARES_QUERIES ? 0 : 1 + DEFERS_DV>(dq);
      add_dq(tile, dq_step, dq, piece, held);
      if (!SPARES_QUERIES) finish_dv_and_dk<0>(weights, grad_scores);
      if (PIECES > 2) add_pieces(tile, piece + 2, held);
    } else {
      start_dv_and_dk();
      finish_dv_and_dk<0>(weights, grad_scores);
    }
  }

  template <int Pending>
  DEVICE void finish_dv_and_dk(Packed<BLOCK_Q>& weights, Packed<BLOCK_Q>& grad_scores) {
    if (DEFERS_DV) wait_mmas<Pending>(dv, weights, dk, grad_scores), shared.grad_out_ring.release(step);
    else wait_mmas<Pending>(dk, grad_scores);
    shared.query_ring.release(step);
  }

  // This warpgroup's pieces of the previous step's dQ, from `piece` on.
  DEVICE void add_pieces(const Tile& tile, int piece, u32 held) {
    _Pragma("unroll 1") for (; piece < PIECES; piece += 2) {
      Fragment<DQ_COLUMNS> dq;
      start_dq(dq, piece, held);
      const DqStep dq_step = shared.dq.wait(step - 1);
      wait_mmas<0>(dq);
      add_dq(tile, dq_step, dq, piece, held);
    }
  }

  DEVICE void start_dq(Fragment<DQ_COLUMNS>& dq, int piece, u32 held) {
    shared.grad_score_ring.wait(step - 1);
    const int key_panel = piece % PIECES_ACROSS * (DQ_COLUMNS / 64);
    const GradScoreBlock& grad_scores = shared.grad_scores[(step - 1) % 2];
    start_transposed_mma(dq, grad_scores, piece / PIECES_ACROSS, shared.keys[held], key_panel);
  }

  DEVICE void add_dq(const Tile& tile, const DqStep& dq_step, Fragment<DQ_COLUMNS>& dq, int piece, u32 held) {
    if (piece + 2 >= PIECES) shared.grad_score_ring.release(step - 1);
    shared.dq.deliver(p, step - 1, dq_step, tile.q, q_len, piece, warp % 4, dq, staging(held));
  }
#else
  DEVICE void take_step(const Tile& tile, QueryLoop& loop, bool, u32 held) {
    const u32 slot = shared.query_ring.slot(step);
    Fragment<BLOCK_Q> scores, lse;
    Packed<BLOCK_Q> weights;
    shared.query_ring.wait(step);
    start_scores(scores, lse, slot, held);
    shared.grad_out_ring.wait(step);
    prepare_masks(tile, loop);
    wait_mmas<0>(scores);
    weigh(tile, loop, scores, lse, weights);
    weights.set(scores);
    if (HAS_DROPOUT) dropout.drop(weights);
    start_mma(dv, weights, shared.grad_outs[slot], true);
    shared.query_ring.release(step);
    wait_mmas<0>(dv, weights);
    shared.grad_out_ring.release(step);
  }
#endif

  // While the MMAs run.
  DEVICE void prepare_masks(const Tile& tile, QueryLoop& loop) {
#if HAS_LISTS
    const Entry entry = shared.blocks.receive(step);
    loop.query = entry.token(), loop.is_partial = entry.is_partial(group);
    if (HAS_MASK_MOD && loop.is_partial) {
      const int keys[2] = {tile.first + row_of(0), tile.first + row_of(1)};
      visible.set(p, tile.sequence, loop.head(tile), keys, loop.query, entry.is_seen(group));
    }
#elif HAS_GRID
    const Neighborhood::Block block = shared.blocks.receive(step);
    if ((loop.is_partial = block.is_partial())) visible.set(p, block);
#endif
    distance_terms.find(p, diagonals_of(tile, loop));
    if (HAS_DROPOUT) dropout.draw(p, loop.query, loop.head(tile));
  }

  // Turns dot products into the weights P. If the score has a slope, those go to `weights`, and `scores` gets
  // them times that slope.
  DEVICE void weigh(const Tile& tile, const QueryLoop& loop, Fragment<BLOCK_Q>& scores, Fragment<BLOCK_Q>& lse,
                    Packed<BLOCK_Q>& weights) {
    if (range.needs_mask(loop.query)) {
      UNROLL for (int half = 0; half < 2; ++half) {
        const int key = tile.first + row_of(half), diagonal = key - tile.shift - loop.query;
        hide_outside(scores, half, diagonal - p.right, key < tile.kv.len ? diagonal + p.left + 1 : 0);
      }
    }
    if ((HAS_MASK_MOD || HAS_GRID) && loop.is_partial) visible.hide_rest(scores);
    distance_terms.share();
    Score rows[2];
    [[maybe_unused]] float key_biases[2] = {};
    UNROLL for (int half = 0; half < 2; ++half) {
      const int key = tile.first + row_of(half);
      rows[half].set(p, {tile.sequence, loop.head(tile), key, loop.query, tile.shift});
      if (MASK == KEY_MASK && (HAS_FLOAT_MASK || loop.is_partial))
        key_biases[half] = key_bias(p, tile.sequence, loop.head(tile), key, tile.kv.len);
    }
#if MASK_STAGES
    const MaskBlock& mask = shared.masks[shared.mask_ring.slot(step)];
    shared.mask_ring.wait(step);
    Packed<BLOCK_Q> biases;
    if (READS_MASK_TRANSPOSED) mask.read_transposed(biases, 16 * warp);
#endif
    const auto bias_of = [&](int i) {
#if MASK_STAGES
      if (READS_MASK_TRANSPOSED) return as_bias(half_of<MaskElement>(biases.at[i / 2], i % 2));
      return as_bias(
          mask.element(first_column() + scores.column(i) % 8, row_of(scores.half(i)), scores.column(i) / 8 * 8));
#else
      return key_biases[scores.half(i)];
#endif
    };
    if (HAS_BOOL_MASK && loop.is_partial) {
      UNROLL for (int i = 0; i < scores.SIZE; ++i) scores[i] = bias_of(i) == 0 ? scores[i] : -INF;
    }
    UNROLL for (int k = 0; k < BLOCK_Q / 16; ++k) {
      float weight[8];
      UNROLL for (int j = 0; j < 8; ++j) {
        const int i = 8 * k + j;
        float slope = 1, partials[ScoreMod::LOADS + 1];
        const float x = Score::before_bias(p, scores[i], slope);
        float exponent = fmaf(x, p.exponent_scale, -lse[i]), slope_by_mask = 1;
        if (HAS_BIAS) {
          const float biased = HAS_FLOAT_MASK ? fmaf(x, p.unit, bias_of(i)) : x * p.unit;
          const auto score = [&](float& slope) {
            const float* terms = distance_terms.of_element(i);
            return rows[scores.half(i)].after_bias(p, biased, scores.column(i), slope, terms, partials);
          };
          exponent = (score(slope) - lse[i]) * LOG2E;
          if (CAPS_BEFORE_MASK) score(slope_by_mask);
        }
        // Rounding in a huge LSE must not make a weight overflow.
        weight[j] = fast_exp2(HAS_BIAS ? at_most_zero(exponent) : exponent);
        // A hidden score may have become finite, and a bias may be anything outside the sequences.
        constexpr bool MAY_BE_ANYTHING = HAS_SCORE_MOD || (HAS_FLOAT_MASK && MASK == FULL_MASK);
        if ((Score::HAS_SLOPE || MAY_BE_ANYTHING) && scores[i] == -INF) weight[j] = 0;
        if (MAY_BE_ANYTHING && lse[i] == INF) weight[j] = 0;
        const auto times_weight = [&](float x) { return HAS_SCORE_MOD && weight[j] == 0 ? 0 : weight[j] * x; };
        UNROLL for (int load = 0; load != ScoreMod::LOADS; ++load) by_load[load][i] = times_weight(partials[load]);
        if (CAPS_BEFORE_MASK) by_mask[i] = times_weight(slope_by_mask);
        scores[i] = Score::HAS_SLOPE && COMPUTES_DK ? times_weight(slope) : weight[j];
      }
      if (Score::HAS_SLOPE) {
        UNROLL for (int j = 0; j < 4; ++j) weights.at[4 * k + j] = pack(weight[2 * j], weight[2 * j + 1]);
      }
      if (const int later = k + EARLY_READS; later < BLOCK_Q / 16)
        Statistics::read(shared.statistics[shared.query_ring.slot(step)].lse, later, lse.at + 8 * later);
    }
#if MASK_STAGES
    scores.pin();
    __syncwarp();
    shared.mask_ring.release(step);
#endif
  }

  DEVICE int row_of(int half) const { return 16 * warp + row_in_warp(half); }
  DEVICE Diagonals diagonals_of(const Tile& tile, const QueryLoop& loop) const {
    return {tile.sequence, loop.head(tile), tile.first + 16 * warp, loop.query};
  }

  // Where there is no room for staging, a finished tile's own rows serve.
  DEVICE Staging& staging(u32 held) {
#if HAS_STAGING
    return shared.staging[warp];
#elif COMPUTES_DK
    return *reinterpret_cast<Staging*>(shared.values[held].row(16 * warp));
#else
    return *reinterpret_cast<Staging*>(shared.keys[held].row(16 * warp));
#endif
  }

  DEVICE void write_tile(u32 n) {
    if (HAS_STAGING) shared.key_ring.release(n);
    Staging& own = staging(shared.key_ring.slot(n));
    const Tile& tile = shared.tiles[n];
    if (tile.stream_k.is(p, SECOND_PART)) tile.stream_k.wait_for_first_part(p);
    if (COMPUTES_DV) write_gradient(tile, p.dv, p.dim_v, dv, HAS_DROPOUT ? p.dropout.keep_scale : 1.f, own);
    if (COMPUTES_DK) write_gradient(tile, p.dk, p.dim, dk, p.scale, own);
    if (tile.stream_k.is(p, FIRST_PART)) tile.stream_k.announce_first_part(p);
    shared.tiles.release(n);
    if (!HAS_STAGING) shared.key_ring.release(n);
  }

  template <int N>
  DEVICE void write_gradient(const Tile& tile, void* tensor, int dim, Fragment<N>& x, float scale, Staging& own) {
    const Shape shape = {p.heads_kv, dim};
    float factor[2] = {scale, scale};
#if HAS_GRID
    tile.box.store(p, static_cast<Element*>(tensor), shape, tile.rows.origin, 16 * warp, x, factor, own);
#else
    if (p.splits > 1 || p.pack * p.heads_kv < p.heads)
      return store_float_rows<true>(static_cast<float*>(tensor), shape, tile.rows, 16 * warp, x, factor);
    Element* const gradient = static_cast<Element*>(tensor);
    if (tile.stream_k.is(p, SECOND_PART))
      add_stored_rows(gradient, shape, tile.rows, 16 * warp, x, factor, {1, 1}, own);
    store_rows(gradient, shape, tile.rows, 16 * warp, x, factor, own);
#endif
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, 1) unattn_backward(const __grid_constant__ Params p) {
  extern __shared__ Shared memory[];
  Shared& shared = memory[0];
  const int warp = uniform(threadIdx.x / 32);
  if (COMPUTES_DV) allow_next_kernel();
  if (is_producer()) {
    shrink_registers<PRODUCER_REGISTERS>();
    if (warp > 0) wait_for_init();
    if (warp == 0) schedule_and_load_keys(p, shared);
    if (warp == 1) load_queries(p, shared);
    if (COMPUTES_DK && warp == 2) shared.dq.admit(p, shared.tiles);
    if (COMPUTES_DK && warp == 3) shared.dq.announce(p);
  } else {
    if (threadIdx.x == 128) shared.init(), fence_async_proxy();
    if (threadIdx.x == 160) prefetch_map(p.key.map), prefetch_map(p.value.map);
    if (threadIdx.x == 192) prefetch_map(p.query.map), prefetch_map(p.grad_out.map);
    wait_for_init();
    grow_registers<CONSUMER_REGISTERS>();
    Consumer(p, shared, warp - 4).run();
  }
}
