// The two kernels that come before a masked pass: one lists each tile's blocks, and one sorts the tiles by length.
//
// A block is hidden from a warpgroup, wholly visible to it, or partial. Interval arithmetic on the mask function
// decides most blocks, and the rest are evaluated pair by pair. attn_mask is read.
#pragma once
#include "common/block_range.cuh"
#include "generated/mods.cuh"

constexpr int FINDER_WARPS = 32, FINDER_ROUND = 512;  // blocks whose verdicts wait in shared memory at once

// Consecutive positions, both ends included.
struct Span {
  int first, last;

  DEVICE Span of_lane(int lane) const {
    return {__shfl_sync(ALL_LANES, first, lane), __shfl_sync(ALL_LANES, last, lane)};
  }
  DEVICE int at(int offset) const { return min(first + offset, last); }
};

// What some pairs include.
struct Seen {
  bool visible, hidden;

  DEVICE void note(bool is_visible) { visible |= is_visible, hidden |= !is_visible; }
  DEVICE Seen over_warp() const { return {bool(__any_sync(ALL_LANES, visible)), bool(__any_sync(ALL_LANES, hidden))}; }
  DEVICE bool is_mixed() const { return visible && hidden; }
  DEVICE void intersect(const Seen& other) { visible &= other.visible, hidden |= other.hidden; }
};

// Each lane stands for one warpgroup of one of a few neighbouring tiles. Each warp takes a block at a time.
class BlockFinder {
  const Params& p;
  int sequence, head;

 public:
  DEVICE BlockFinder(const Params& p, int sequence, int head) : p(p), sequence(sequence), head(head) {}

#if HAS_MASK_MOD
  template <bool OfQueries>
  using Terms = Interval[(OfQueries ? MaskMod::Q_TERMS : MaskMod::KV_TERMS) + 1];

  // Over the positions of one side.
  template <bool OfQueries, int Length>
  DEVICE void bound_terms(const Span& span, Interval* terms) const {
    constexpr int COUNT = OfQueries ? MaskMod::Q_TERMS : MaskMod::KV_TERMS;
    double values[Length / 32][COUNT + 1];
    UNROLL for (int i = 0; i < Length / 32; ++i) {
      const int position = span.at(32 * i + lane_id());
      const Pair pair = {sequence, head, position, position};
      OfQueries ? MaskMod::q_terms(p, pair, values[i]) : MaskMod::kv_terms(p, pair, values[i]);
    }
    UNROLL for (int term = 0; term < COUNT; ++term) {
      double low = values[0][term], high = low;
      UNROLL for (int i = 1; i < Length / 32; ++i) low = minimum(low, values[i][term]),
                                                   high = maximum(high, values[i][term]);
      if (__all_sync(ALL_LANES, low == int(low) && high == int(high))) {
        terms[term] = {double(__reduce_min_sync(ALL_LANES, int(low))), double(__reduce_max_sync(ALL_LANES, int(high)))};
        continue;
      }
      UNROLL for (int step = 1; step < 32; step *= 2) low = minimum(low, __shfl_xor_sync(ALL_LANES, low, step)),
                                                      high = maximum(high, __shfl_xor_sync(ALL_LANES, high, step));
      terms[term] = {low, high};
    }
  }

  DEVICE Seen judge_function(const Span& own, const Interval* own_terms, const Span& block, bool is_wanted) const {
    Terms<IS_BACKWARD> block_terms;
    bound_terms<IS_BACKWARD, LOOP_BLOCK>(block, block_terms);
    bool is_full, is_hidden;
    MaskMod::classify(p, {sequence, head}, IS_BACKWARD ? block_terms : own_terms, IS_BACKWARD ? own_terms : block_terms,
                      is_full, is_hidden);
    Seen seen = {!is_hidden, !is_full};
    for (u32 left = __ballot_sync(ALL_LANES, is_wanted && seen.is_mixed()); left; left &= left - 1) {
      const Seen exact = evaluate(own.of_lane(__ffs(left) - 1), block);
      if (lane_id() == __ffs(left) - 1) seen = exact;
    }
    return seen;
  }

  DEVICE Seen evaluate(const Span& own, const Span& block) const {
    Seen seen = {};
    // Far rows come early, since they are the likeliest to differ.
    _Pragma("unroll 1") for (int row = 0; row < 16 && row <= own.last - own.first && !seen.is_mixed(); ++row) {
      UNROLL for (int i = 0; i < 4; ++i) UNROLL for (int column = 0; column < LOOP_BLOCK; column += 32)
          seen.note(MaskMod::is_visible(p, Pair::of(sequence, head, own.at(i % 2 ? 16 * i + 15 - row : 16 * i + row),
                                                    block.at(column + lane_id()))));
      seen = seen.over_warp();
    }
    return seen;
  }
#endif

  DEVICE Seen judge_tensor(const Span& own, const Span& block, bool is_wanted) const {
    if (MASK == KEY_MASK && !IS_BACKWARD) return read_keys(block);
    Seen seen = {};
    for (u32 left = __ballot_sync(ALL_LANES, is_wanted); left; left &= left - 1) {
      const Span rows = own.of_lane(__ffs(left) - 1);
      const Seen read = MASK == KEY_MASK ? read_keys(rows)
                        : IS_BACKWARD    ? read_block(block, rows)
                                         : read_block(rows, block);
      if (lane_id() == __ffs(left) - 1) seen = read;
    }
    return seen;
  }

  // So that reading it does not wait for memory once for each warpgroup.
  DEVICE void prefetch_tensor(const Span& own, const Span& block) const {
    const Span &queries = IS_BACKWARD ? block : own, &keys = IS_BACKWARD ? own : block;
    for (int query = queries.first + lane_id(); query <= queries.last; query += 32)
      for (int key = keys.first; key <= keys.last; key += 64 / sizeof(MaskElement))
        prefetch_to_l2(mask_row(query) + key * sizeof(MaskElement));
  }

 private:
  DEVICE const u8* mask_row(int query) const {
    const i64* strides = p.lists.mask_strides;
    return reinterpret_cast<const u8*>(p.key_mask) + sequence * strides[0] + head * strides[1] + query * strides[2];
  }

  DEVICE Seen read_keys(const Span& keys) const {
    Seen seen = {false, HAS_FLOAT_MASK};
    UNROLL for (int key = 0; key < BLOCK_KV; key += 32)
      seen.note(key_bias(p, sequence, head, keys.at(key + lane_id()), keys.last + 1) != -INF);
    return seen.over_warp();
  }

  // What lies past the last key in its 16 bytes can only make a block partial.
  DEVICE Seen read_block(const Span& queries, const Span& keys) const {
    constexpr int VECTOR = 16 / sizeof(MaskElement), ACROSS = (IS_BACKWARD ? 64 : BLOCK_KV) / VECTOR, AT_ONCE = 4;
    constexpr u32 HIDDEN = hidden_word(MaskElement{}), VISIBLE = 0x01010101;
    Seen seen = {false, HAS_FLOAT_MASK};
    const int vectors = (queries.last - queries.first + 1) * ACROSS;
    _Pragma("unroll 1") for (int first = 0; first < vectors && !seen.is_mixed(); first += 32 * AT_ONCE) {
      UNROLL for (int i = 0; i < AT_ONCE; ++i) {
        const u32 vector = first + 32 * i + lane_id();
        const u8* row = mask_row(queries.at(vector / ACROSS));
        const uint4 x = __ldg(reinterpret_cast<const uint4*>(row) + u32(keys.at(vector % ACROSS * VECTOR)) / VECTOR);
        seen.visible |= ((x.x ^ HIDDEN) | (x.y ^ HIDDEN) | (x.z ^ HIDDEN) | (x.w ^ HIDDEN)) != 0;
        seen.hidden |= (x.x & x.y & x.z & x.w) != VISIBLE;
      }
      seen = seen.over_warp();
    }
    return seen;
  }
};

// Appends a round of blocks to one tile's list.
class ListWriter {
  int count = 0, from = 0, to = 0;  // the last two for the warpgroup with this lane's number

 public:
  DEVICE void append(const u8* verdicts, int first_block, int blocks, Entry* list) {
    for (int first = 0; first < blocks; first += 32) {
      const u32 verdict = first + lane_id() < blocks ? verdicts[first + lane_id()] : 0;
      const u32 listed = __ballot_sync(ALL_LANES, verdict & ALL_GROUPS);
      const int place = count + __popc(listed & lowest_bits(lane_id()));
      if (verdict & ALL_GROUPS) list[place] = Entry::of(first_block + first + lane_id(), verdict);
      UNROLL for (int group = 0; group < CONSUMERS; ++group) {
        const bool sees = verdict >> group & 1;
        const int least = __reduce_min_sync(ALL_LANES, sees ? place : 0x7fffffff),
                  end = __reduce_max_sync(ALL_LANES, sees ? place + 1 : 0);
        if (lane_id() == group && end) from = to ? from : least, to = end;
      }
      count += __popc(listed);
    }
  }
  DEVICE void finish(ListHead& head) const {
    if (lane_id() < CONSUMERS) head.count = count, head.from[lane_id()] = from, head.to[lane_id()] = to;
  }
};

extern "C" __global__ void __launch_bounds__(32 * FINDER_WARPS) unattn_find_blocks(const __grid_constant__ Params p) {
  __shared__ u8 verdicts[32 / CONSUMERS][FINDER_ROUND];
  allow_next_kernel();
  if (blockIdx.x == 0 && threadIdx.x == 0) *p.lists.final_tiles = 0;
  const int warp = uniform(threadIdx.x / 32), in_unit = ceil_div(p.lists.tiles, p.lists.tiles_at_once);
  const int unit = blockIdx.x / in_unit, first_tile = blockIdx.x % in_unit * p.lists.tiles_at_once;
  const int tiles = min(p.lists.tiles_at_once, p.lists.tiles - first_tile);
  const int sequence =
      own_side(p).offsets ? search_slots(p, own_side(p), p.tile_tokens, first_tile) : unit / p.lists.packs;
  const Sequence q = find_sequence(p, p.q, sequence), kv = find_sequence(p, p.kv, sequence);
  const Sequence &own = IS_BACKWARD ? kv : q, &other = IS_BACKWARD ? q : kv;
  const Reach reach(p, p.bottom_right ? kv.len - q.len : 0);
  const BlockFinder finder(p, clamp(sequence, 0, p.sequences - 1), unit % p.lists.packs * p.pack);

  const int first =
      min(first_tile - first_listed_tile(p, own, sequence), u32(own.len) / p.tile_tokens + 1) * p.tile_tokens;
  const int last = min(first + tiles * p.tile_tokens, own.len) - 1,
            tile_first = first + lane_id() / CONSUMERS * p.tile_tokens;
  const int group = lane_id() % CONSUMERS, tile_last = min(tile_first + p.tile_tokens - 1, last);
  const Span rows = {tile_first + token_of_row(p, 64 * group),
                     min(tile_first + token_of_row(p, 64 * group + 63), tile_last)};
  const int end = last < first ? 0 : clamp(last + reach.ahead + 1, 0, other.len);

#if HAS_MASK_MOD
  __shared__ BlockFinder::Terms<!IS_BACKWARD> own_terms[32];
  if (const Span span = rows.of_lane(warp); span.first <= span.last)
    finder.bound_terms<!IS_BACKWARD, 64>(span, own_terms[warp]);
  __syncthreads();
#endif
  ListWriter writer;
  const i64 list = i64(unit) * p.lists.tiles + first_tile + warp;
  for (int round = max(first + reach.behind, 0) / LOOP_BLOCK; round * LOOP_BLOCK < end; round += FINDER_ROUND) {
    const int blocks = min(ceil_div(end, LOOP_BLOCK) - round, FINDER_ROUND);
    for (int i = warp; i < blocks; i += FINDER_WARPS) {
      const Span block = {(round + i) * LOOP_BLOCK, min((round + i + 1) * LOOP_BLOCK, other.len) - 1};
      const bool is_in_band =
          rows.first <= rows.last && block.last >= rows.first + reach.behind && block.first <= rows.last + reach.ahead;
      Seen seen = {is_in_band, false};
      if (MASK == FULL_MASK && HAS_BOOL_MASK) finder.prefetch_tensor({first, last}, block);
#if HAS_MASK_MOD
      seen.intersect(finder.judge_function(rows, own_terms[lane_id()], block, seen.visible));
#endif
      if (MASK != NO_MASK) seen.intersect(finder.judge_tensor(rows, block, seen.visible));
      const u32 seeing = __ballot_sync(ALL_LANES, seen.visible),
                partial = __ballot_sync(ALL_LANES, is_in_band && (seen.hidden || !seen.visible));
      if (lane_id() < tiles) {
        const auto own_bits = [](u32 bits) { return bits >> lane_id() * CONSUMERS & lowest_bits(CONSUMERS); };
        verdicts[lane_id()][i] = own_bits(seeing) | own_bits(partial) << 4;
        if (IS_BACKWARD) listings_of(p, unit, round + i)[first_tile + lane_id()] = own_bits(seeing) != 0;
      }
    }
    __syncthreads();
    if (warp < tiles) writer.append(verdicts[warp], round, blocks, p.lists.entries + list * p.lists.blocks);
    __syncthreads();
  }
  if (warp < tiles) writer.finish(p.lists.heads[list]);
}

// A counting sort of one unit's tiles into 32 classes of length, longest first, with a warp for each class. Within a
// class they keep the order that suits a causal mask. Also says how many tiles at the end of the queue must be sorted
// across heads, so that no long one starts late.
extern "C" __global__ void __launch_bounds__(1024) unattn_sort_tiles(const __grid_constant__ Params p) {
  constexpr int TILE_OVERHEAD = 2;  // in blocks
  __shared__ u8 classes[MOST_SORTED_TILES];
  __shared__ u32 by_warp[2][32];
  allow_next_kernel();
  const int warp = uniform(threadIdx.x / 32), tiles = p.lists.tiles;
  const ListHead* heads = p.lists.heads + i64(blockIdx.x) * tiles;
  const auto position = [&](int rank) { return IS_BACKWARD ? rank : tiles - 1 - rank; };
  wait_for_previous_kernel();

  u32 longest = 0, total = 0;
  for (int rank = threadIdx.x; rank < tiles; rank += 1024) {
    const u32 length = heads[position(rank)].count + TILE_OVERHEAD;
    longest = max(longest, length), total += length;
  }
  by_warp[0][warp] = __reduce_max_sync(ALL_LANES, longest), by_warp[1][warp] = __reduce_add_sync(ALL_LANES, total);
  __syncthreads();
  longest = __reduce_max_sync(ALL_LANES, by_warp[0][lane_id()]),
  total = __reduce_add_sync(ALL_LANES, by_warp[1][lane_id()]);
  const float final_tiles =
      fminf(1.5f * p.lists.processors * longest * tiles / total, p.sum_heads ? p.final_tiles : p.tiles);
  if (threadIdx.x == 0) atomicMax(p.lists.final_tiles, u32(final_tiles));
  for (int rank = threadIdx.x; rank < tiles; rank += 1024)
    classes[rank] = (longest - TILE_OVERHEAD - heads[position(rank)].count) * 32 / longest;
  __syncthreads();

  const auto members = [&](int first) {
    return __ballot_sync(ALL_LANES, first + lane_id() < tiles && classes[first + lane_id()] == warp);
  };
  u32 size = 0;
  for (int first = 0; first < tiles; first += 32) size += __popc(members(first));
  by_warp[0][warp] = size;
  __syncthreads();
  int* order = p.lists.order + i64(blockIdx.x) * tiles;
  order += __reduce_add_sync(ALL_LANES, lane_id() < warp ? by_warp[0][lane_id()] : 0);
  for (int first = 0; size > 0 && first < tiles; first += 32) {
    const u32 own = members(first);
    if (own >> lane_id() & 1) order[__popc(own & lowest_bits(lane_id()))] = position(first + lane_id());
    order += __popc(own);
  }
}
