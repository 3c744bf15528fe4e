// Cuts a batch into pieces of work by each sequence's real length, which only the device knows.
//
// One block runs this before the forward kernel. It splits the loops that exceed a processor's share (split-KV),
// gives a shared prefix pieces of its own, and sorts the pieces longest first. Those with many rows are bound by
// arithmetic and those with few by memory, so the two kinds alternate in the queue.
#pragma once
#include "common/piece.cuh"
#include "common/sequences.cuh"

class Balancer {
  static constexpr int CLASSES = 16;  // of length, for each kind
  static constexpr int SHORTEST_BLOCKS = ceil_div(256, BLOCK_KV);

 public:
  struct Totals {
    u64 work;                   // in blocks, for one pack of heads
    int longest, prefix_owner;  // the loop with most blocks, and a sequence that has the prefix
    bool is_full;               // of partial results
    u32 partials, merges, pieces[2 * CLASSES];
  };

  DEVICE Balancer(const Params& p, Totals& totals) : p(p), totals(totals), prefix(usable_prefix()) {}

  DEVICE void run() {
    measure();
    while (!count()) {
      if (piece_blocks < totals.longest) piece_blocks *= 2;
      else prefix = 0, measure();
    }
    place();
  }

 private:
  // The tiles of one sequence, or of the prefix.
  struct Loop {
    int sequence, first_token, len, span;  // of its queries
    int begin, end;                        // of its keys
    int blocks;                            // of its longest tile
    bool is_prefix, follows_prefix;
  };

  const Params& p;
  Totals& totals;
  int prefix, piece_blocks;

  DEVICE int tokens() const { return p.batch * p.q.tokens; }
  DEVICE int tiles_of(const Loop& loop) const { return u32(loop.span + p.tile_tokens - 1) / p.tile_tokens; }

  // The prefix's tiles take all queries as one sequence, so they must lie evenly apart and be scaled alike.
  DEVICE int usable_prefix() const {
    const bool is_even = p.batch == 1 || p.query.row_step == i64(p.q.tokens) * p.query.token_step;
    const bool varies =
        p.query_descale.sequence_stride | p.key_descale.sequence_stride | p.value_descale.sequence_stride;
    return is_even && !varies ? p.balance.prefix / SPLIT_UNIT * SPLIT_UNIT : 0;
  }

  DEVICE Loop loop_of(int sequence) const {
    const Sequence q = find_sequence(p, p.q, sequence), kv = find_sequence(p, p.kv, sequence);
    const int shift = p.bottom_right ? kv.len - q.len : 0;
    Loop loop = {sequence, int(q.first(p.q)), q.len, q.span};
    loop.follows_prefix = prefix && q.len && min(shift + p.right + 1, kv.len) >= prefix;
    loop.begin = loop.follows_prefix ? prefix : max(shift - p.left, 0) / SPLIT_UNIT * SPLIT_UNIT;
    loop.end = q.len ? max(min(q.len + shift + p.right, kv.len), loop.begin) : loop.begin;
    loop.blocks = ceil_div(min(loop.end - loop.begin, p.left + p.right + p.tile_tokens + BLOCK_KV), BLOCK_KV);
    return loop;
  }
  DEVICE Loop prefix_loop() const {
    return {totals.prefix_owner, 0, tokens(), tokens(), 0, prefix, prefix / BLOCK_KV, true};
  }

  // Packed tokens outside every sequence need tiles too, for their zeros.
  template <class Visit>
  DEVICE void for_each_sequence(const Visit& visit) const {
    const int outside = p.q.offsets != nullptr;
    for (int sequence = threadIdx.x - outside; sequence < p.sequences + outside; sequence += blockDim.x)
      visit(loop_of(sequence));
  }
  DEVICE bool has_prefix_loop() const { return prefix && threadIdx.x == blockDim.x - 1; }

  DEVICE int splits_of(const Loop& loop) const {
    const bool is_partial = loop.is_prefix || loop.follows_prefix;
    if (!is_partial && loop.blocks <= piece_blocks) return 1;
    if (IS_INVARIANT) return max(ceil_div(loop.end - loop.begin, SPLIT_UNIT), 1);
    return clamp(ceil_div(loop.blocks, piece_blocks), 1, loop.is_prefix ? MOST_SPLITS / 4 : MOST_SPLITS * 3 / 4);
  }
  DEVICE u32 partials_of(const Loop& loop, int splits) const {
    const bool is_partial = splits > 1 || loop.is_prefix || loop.follows_prefix;
    return is_partial ? min(u64(splits) * loop.span, u64(p.balance.most_partials) + 1) : 0;
  }
  // Of every split but the last, in SPLIT_UNITs. Short last splits fill the gaps that the other pieces leave.
  DEVICE int units_of(const Loop& loop, int splits) const {
    const int units = ceil_div(loop.end - loop.begin, SPLIT_UNIT), even = ceil_div(units, splits);
    return IS_INVARIANT || loop.is_prefix || units > loop.blocks ? even : max(even, piece_blocks);
  }
  DEVICE int class_of(const Loop& loop, int splits, bool is_last) const {
    const int longest = IS_INVARIANT ? totals.longest : min(totals.longest, piece_blocks);
    const int each = IS_INVARIANT ? ceil_div(loop.blocks, splits) : min(units_of(loop, splits), loop.blocks);
    const int blocks = is_last && !IS_INVARIANT ? max(loop.blocks - (splits - 1) * each, 0) : each;
    const int length = min(CLASSES * blocks / (longest + 1.f), CLASSES - 1.f);
    return (loop.len * p.pack <= 64 ? 2 * CLASSES : CLASSES) - 1 - length;
  }

  DEVICE void measure() {
    __syncthreads();
    if (threadIdx.x == 0) totals.work = totals.longest = 0, totals.prefix_owner = -1;
    __syncthreads();
    u64 work = 0;
    int longest = 0, owner = -1;
    for_each_sequence([&](const Loop& loop) {
      work += u64(tiles_of(loop)) * loop.blocks, longest = max(longest, loop.blocks);
      if (loop.follows_prefix) owner = loop.sequence;
    });
    work = __reduce_add_sync(ALL_LANES, u32(min(work, u64(1) << 26)));
    longest = __reduce_max_sync(ALL_LANES, longest), owner = __reduce_max_sync(ALL_LANES, owner);
    if (lane_id() == 0 && longest) atomicAdd(&totals.work, work), atomicMax(&totals.longest, longest);
    if (lane_id() == 0 && owner >= 0)
      atomicMax(&totals.prefix_owner, owner), atomicMax(&totals.longest, prefix / BLOCK_KV);
    __syncthreads();
    if (totals.prefix_owner < 0) prefix = 0;
    const float all = totals.work + float(tiles_of(prefix_loop())) * (prefix / BLOCK_KV);
    const int each = min(ceilf(all * p.packs / p.balance.processors), 1e8f);
    piece_blocks = max(each, SHORTEST_BLOCKS);
  }

  // False if the partial results would not fit.
  DEVICE bool count() {
    __syncthreads();
    if (threadIdx.x < 2 * CLASSES) totals.pieces[threadIdx.x] = 0, totals.partials = 0, totals.is_full = false;
    __syncthreads();
    const auto add = [&](const Loop& loop) {
      const int splits = splits_of(loop);
      if (loop.span) atomicAdd(totals.pieces + class_of(loop, splits, true), tiles_of(loop));
      if (splits > 1) atomicAdd(totals.pieces + class_of(loop, splits, false), tiles_of(loop) * (splits - 1));
      const u32 partials = partials_of(loop, splits);
      if (partials && atomicAdd(&totals.partials, partials) + partials > p.balance.most_partials) totals.is_full = true;
    };
    for_each_sequence(add);
    if (has_prefix_loop()) add(prefix_loop());
    __syncthreads();
    return !totals.is_full;
  }

  DEVICE void place() {
    // Each warp turns the counts into the rank of each class's first piece among its kind.
    const u32 own = totals.pieces[lane_id()];
    u32 through = own;
    UNROLL for (int step = 1; step < CLASSES; step *= 2) {
      const u32 before = __shfl_up_sync(ALL_LANES, through, step, CLASSES);
      if (lane_id() % CLASSES >= step) through += before;
    }
    const u32 wide = __shfl_sync(ALL_LANES, through, CLASSES - 1), narrow = __shfl_sync(ALL_LANES, through, 31);
    const int prefix_splits = prefix ? splits_of(prefix_loop()) : 0;
    __syncthreads();
    if (threadIdx.x < 2 * CLASSES) totals.pieces[threadIdx.x] = through - own;
    if (threadIdx.x == 0) totals.partials = prefix_splits * tokens(), totals.merges = 0;
    __syncthreads();
    for_each_sequence([&](const Loop& loop) { write(loop, wide, narrow, prefix_splits); });
    if (has_prefix_loop()) write(prefix_loop(), wide, narrow, 0);
    __syncthreads();
    if (threadIdx.x == 0) {
      *p.balance.counts = {min(wide + narrow, p.balance.most_pieces), min(totals.merges, u32(tokens()))};
      p.queue->claims = p.queue->finished = 0;
    }
  }

  // Wrong offsets can ask for more pieces or merges than there is room for. Those are dropped.
  DEVICE void write(const Loop& loop, u32 wide, u32 narrow, int prefix_splits) {
    if (!loop.span) return;
    const int splits = splits_of(loop), tiles = tiles_of(loop), own_class = class_of(loop, splits, false);
    const u32 partials = partials_of(loop, splits), is_narrow = own_class >= CLASSES;
    const u32 others = is_narrow ? wide : narrow;
    const int first_partial = !partials ? -1 : loop.is_prefix ? 0 : int(atomicAdd(&totals.partials, partials));
    const int keys = units_of(loop, splits) * SPLIT_UNIT;
    u32 rank = atomicAdd(totals.pieces + own_class, tiles * (splits - 1));
    for (int split = 0, from = loop.begin; split < splits; ++split) {
      if (split == splits - 1) rank = atomicAdd(totals.pieces + class_of(loop, splits, true), tiles);
      const int to = split < splits - 1 ? min(from + keys, loop.end) : loop.end;
      const int partial = partials ? first_partial + split * loop.span : -1;
      for (int position = tiles - 1; position >= 0; --position, ++rank) {
        const u32 index = rank < others ? 2 * rank + is_narrow : rank + others;
        if (index < p.balance.most_pieces)
          p.balance.pieces[index] = {loop.sequence, position, loop.is_prefix ? PREFIX_SPLIT : split, partial, from, to};
      }
      from = to;
    }
    if (!partials || loop.is_prefix) return;
    const u32 first_merge = atomicAdd(&totals.merges, loop.span);
    for (int token = 0; token < loop.span && first_merge + token < tokens(); ++token) {
      const bool is_live = token < loop.len;
      p.balance.merges[first_merge + token] = {
          loop.first_token + token, loop.sequence, first_partial + token, loop.span, is_live * splits,
          is_live * loop.follows_prefix * prefix_splits};
    }
  }
};

extern "C" __global__ void __launch_bounds__(256, 1) unattn_balance(const __grid_constant__ Params p) {
  __shared__ Balancer::Totals totals;
  allow_next_kernel();
  Balancer(p, totals).run();
}
