// Attention with wide heads, or over a list of keys.
//
// A sum of 64 x 512 floats takes half of a multiprocessor's registers. So a tile has only 64 rows: one warpgroup
// scores them and passes weights on through shared memory, and one or two others hold the sum, 256 columns each.
// The same pipeline makes each gradient, in a launch of its own:
//
//   RESULT   tile      scores   weights                      sum
//   OUT      queries   Q K^T    P = softmax                  P V
//   DV       keys      K Q^T    P = exp(score - lse)         P dO
//   DQ       queries   Q K^T    dS = P (dO V^T - delta)      dS K
//   DK       keys      K Q^T    dS = P (V dO^T - delta)      dS Q
#include "common/queues.cuh"
#include "common/split_combine.cuh"
#include "sm90/wide/weights.cuh"
#if BALANCES
#include "common/balance.cuh"
#endif
#if HAS_LISTS
#include "common/find_blocks.cuh"
#endif

constexpr int SCORER_REGISTERS = GATHERS ? 104 : 120;  // of four warpgroups, which begin with 128 each

// If so, the second summing warpgroup holds its MMAs back until the next block has been scored. They then run under
// that block's softmax.
DEVICE bool takes_turns(bool is_block_reused) { return RESULT == OUT && PARTS == 2 && !WIDENS && is_block_reused; }

class Scorer {
  const Params& p;
  Shared& shared;
  const int first_row;
  const bool is_block_reused;
  u32 blocks = 0, panels = 0, sent = 0, turns = 0;  // items of each ring so far
  Scores scores, slopes, grad_weights;

 public:
  DEVICE Scorer(const Params& p, Shared& shared, int warp)
      : p(p), shared(shared), first_row(16 * warp), is_block_reused(reuses_block(p)) {}

  DEVICE void run_tile(u32 n, const Tile& tile, int steps) {
    float factor[2] = {1, 1};
    QueryStatistics statistics;
    LazySoftmax softmax;
    softmax.clear();
    shared.own_ring.wait(n);
    if (steps == 0) shared.own_ring.release(n);
    for (int number = 0; number < steps; ++number) {
      const Step step(p, tile, number);
      const StepScores step_scores(p, tile, step, first_row);
      if (RESULT != OUT) statistics.load(p, tile, step, first_row);
      find_grad_weights();
      find_dots(shared.own[shared.own_ring.slot(n)], number > 0);
      if (number == steps - 1) shared.own_ring.release(n);
      step_scores.apply(scores, slopes);
      if (RESULT == OUT) softmax.weigh(p, scores, factor);
      else statistics.weigh(p, scores, slopes, grad_weights);
      send<true>(factor);
    }
    if (steps > 0) pass_turn();
#if !IS_BACKWARD
    if (RESULT == OUT) finish_rows(p, tile, first_row, softmax, factor), send<false>(factor);
#endif
  }

 private:
  DEVICE void find_dots(const Block& own, bool follows_step) {
    const u32 left = own.operand(), right = shared.blocks[blocks % STAGES].operand();
    UNROLL for (int part = 0; part < PARTS; ++part) {
      shared.wait_for_part(blocks, part);
      begin_mmas();
      UNROLL for (int k = 0; k < DIM / DEPTH; ++k)
        if (part_of(k / 4) == part) wgmma<false, false>(scores, left + Block::across(k), right + Block::across(k), k > 0);
      commit_mmas();
    }
    if (follows_step) pass_turn();
    if (PARTS > 1) {
      wait_mmas<1>();
      if (!is_block_reused) shared.part_rings[0].release(blocks);
    }
    wait_mmas<0>(scores);
    if (!is_block_reused) shared.part_rings[PARTS - 1].release(blocks);
    blocks += is_block_reused ? 1 : 2;
  }

  DEVICE void pass_turn() {
    if (takes_turns(is_block_reused)) shared.turn_ring.acquire(turns++).arrive_as_warp();
  }

  DEVICE void find_grad_weights() {
#if PANEL_STAGES
    UNROLL for (int panel = 0; panel < DIM_V / 64; ++panel, ++panels) {
      const u32 left = shared.own_factor.operand(0, panel), right = shared.panels[panels % PANEL_STAGES].operand();
      shared.panel_ring.wait(panels);
      begin_mmas();
      UNROLL for (int k = 0; k < 4; ++k)
        wgmma<false, false>(grad_weights, left + Panel::across(k), right + Panel::across(k), panel + k > 0);
      commit_mmas();
      wait_mmas<0>(grad_weights);
      shared.panel_ring.release(panels);
    }
#endif
  }

  template <bool WithWeights>
  DEVICE void send(const float (&factor)[2]) {
    Packed<64> weights;
    if (WithWeights) weights.set(scores);
    Barrier& written = shared.weight_ring.acquire(sent++);
    if (WithWeights) shared.weights.write(weights, first_row);
    if (RESULT == OUT && lane_id() % 4 < 2)
      shared.factors[first_row + row_in_warp(lane_id() % 2)] = lane_id() % 2 ? factor[1] : factor[0];
    __syncwarp();
    written.arrive_as_warp();
  }
};

class Summer {
  // ptxas fits each MMA into the registers that the kernel is launched with, so none is wider than 128 columns.
  static constexpr int SUMS = ceil_div(SUM_COLUMNS, 128), COLUMNS = SUM_COLUMNS / SUMS;
  const Params& p;
  Shared& shared;
  const int first_row, part;
  const bool is_block_reused;
  u32 blocks = 0, received = 0;
  Packed<64> weights;
  Fragment<COLUMNS> sums[SUMS];

 public:
  DEVICE Summer(const Params& p, Shared& shared, int warp)
      : p(p), shared(shared), first_row(warp % 4 * 16), part(warp / 4), is_block_reused(reuses_block(p)) {}

  DEVICE void run_tile(const Tile& tile, int steps) {
    float factor[2] = {NEEDS_GRAD_WEIGHTS ? p.scale : 1.f, NEEDS_GRAD_WEIGHTS ? p.scale : 1.f};
    UNROLL for (auto& sum : sums) sum.clear();
    for (int step = 0; step < steps; ++step, ++blocks) {
      if (!is_block_reused) shared.wait_for_part(++blocks, part);
      receive<true>(factor);
      if (RESULT == OUT && step > 0 && LazySoftmax::has_moved(factor)) rescale(factor);
      if (takes_turns(is_block_reused) && part == 1) shared.turn_ring.wait(blocks), shared.turn_ring.release(blocks);
      add_block();
      shared.part_rings[part].release(blocks);
    }
    if (RESULT == OUT) receive<false>(factor);
    if (first_row >= tile.rows.written) return;
    UNROLL for (int i = 0; i < SUMS; ++i) write(tile, sums[i], factor, part * SUM_COLUMNS + i * COLUMNS);
  }

 private:
  template <bool WithWeights>
  DEVICE void receive(float (&factor)[2]) {
    shared.weight_ring.wait(received);
    if (WithWeights) shared.weights.read(weights, first_row);
    if (RESULT == OUT) {
      UNROLL for (int half = 0; half < 2; ++half) factor[half] = shared.factors[first_row + row_in_warp(half)];
    }
    __syncwarp();
    shared.weight_ring.release(received++);
  }

  DEVICE void rescale(const float (&factor)[2]) {
    UNROLL for (auto& sum : sums) {
      UNROLL for (int i = 0; i < sum.SIZE; ++i) sum[i] *= factor[sum.half(i)];
    }
  }

  DEVICE void add_block() {
    const u32 block = shared.blocks[blocks % STAGES].operand(0, part * SUM_COLUMNS / 64);
    weights.pin();
    UNROLL for (auto& sum : sums) sum.pin();
    begin_mmas();
    UNROLL for (int i = 0; i < SUMS; ++i) {
      UNROLL for (int k = 0; k < 4; ++k)
        wgmma<true>(sums[i], weights.at + 4 * k, block + Block::across(i * COLUMNS / 16) + Block::down(k), true);
    }
    commit_mmas();
    wait_mmas<0>(weights);
    UNROLL for (auto& sum : sums) sum.pin();
  }

  DEVICE void write(const Tile& tile, const Fragment<COLUMNS>& sum, const float (&factor)[2], int column) {
    const Rows rows = tile.rows;
#if IS_BACKWARD
    const Shape shape = {p.heads_kv, RESULT == DK ? p.dim : p.dim_v};
    void* const tensor = RESULT == DK ? p.dk : p.dv;
    if (p.splits > 1 || p.pack * p.heads_kv < p.heads)
      return store_float_rows<true>(static_cast<float*>(tensor), shape, rows, first_row, sum, factor, column);
#else
    const Shape shape = shape_of(p, RESULT == DQ ? p.dim : p.dim_v);
    void* const tensor = RESULT == DQ ? p.dq : p.out;
    if (RESULT == OUT && writes_partial(p, tile))
      return store_float_rows<false>(p.partial_out, shape, rows, first_row, sum, factor, column);
#endif
    store_rows_directly(static_cast<Element*>(tensor), shape, rows, first_row, sum, factor, column);
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, 1) unattn_wide(const __grid_constant__ Params p) {
  extern __shared__ Shared memory[];
  Shared& shared = memory[0];
  const int warp = uniform(threadIdx.x / 32);
  if (is_producer()) {
    if (OUTPUT_GROUPS == 2) shrink_registers<512 - 2 * CONSUMER_REGISTERS - SCORER_REGISTERS>();
    if (warp > 0) wait_for_init();
    if (warp == 0) schedule_and_load_tiles(p, shared);
    if (warp >= 1 && warp <= (GATHERS ? LOADING_WARPS : 1)) load_blocks(p, shared, warp - 1);
#if PANEL_STAGES
    if (warp == 2) load_panels(p, shared);
#endif
  } else if (warp < 8) {
    if (threadIdx.x == 128) shared.init(), fence_async_proxy();
    if (threadIdx.x == 160) prefetch_map(p.query.map), prefetch_map(p.key.map), prefetch_map(p.value.map);
    wait_for_init();
    if (OUTPUT_GROUPS == 2) shrink_registers<SCORER_REGISTERS>();
    Scorer scorer(p, shared, warp - 4);
    shared.for_each_tile(p, [&](u32 n, const Tile& tile, int steps) { scorer.run_tile(n, tile, steps); });
  } else {
    wait_for_init();
    if (OUTPUT_GROUPS == 2) grow_registers<CONSUMER_REGISTERS>();
    Summer summer(p, shared, warp - 8);
    shared.for_each_tile(p, [&](u32, const Tile& tile, int steps) { summer.run_tile(tile, steps); });
  }
}
