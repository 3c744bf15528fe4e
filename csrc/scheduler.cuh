// Hands out tiles to persistent blocks, from one queue.
//
// A tile holds a few tokens of one side (queries in the forward pass, keys in the backward) and walks over blocks
// of the other. The queue takes one head at a time, so that the tiles in flight share what they walk over through
// L2, and ends with several heads at once, longest tile first, so that all blocks finish together.
#pragma once
#include "sequences.cuh"
#include "store.cuh"

constexpr int WALK_BLOCK = IS_BACKWARD ? BLOCK_Q : BLOCK_KV;

// A queue for each stream, for the host to pass as Params::queue. Here they need neither allocating nor zeroing.
extern "C" {
__device__ u32 unattn_queues[QUEUES][2];
}

// One warpgroup's share of a tile.
struct alignas(16) Share {
  int from, to;                // the blocks in which it sees anything
  int clear_begin, clear_end;  // nothing is hidden from it in a block inside this range of tokens
};

struct Tile {
  Share shares[CONSUMERS];
  Rows rows;       // of the output, or of dk and dv
  i64 lse_origin;  // of the first row
  int blocks;      // to walk over; negative after the last tile
  int begin;       // the first of their tokens
  int end;         // nothing from this token on is visible
  int first;       // its own first token
  int sequence, head, head_kv, split;
  int shift;  // query i is level with key i + shift
  Sequence q, kv;
};

// Passes tiles from the scheduling warp to the loading warp and the consumers.
struct TileChannel {
  static constexpr int DEPTH = 4;
  Ring<DEPTH> ring;
  Barrier wanted;  // the loader is near the end of its tile; claiming the next any sooner would unbalance the blocks
  Tile tiles[DEPTH];

  DEVICE void init(int other_warps) { ring.init(CONSUMER_WARPS + other_warps), wanted.init(1); }
  DEVICE const Tile& operator[](u32 n) const { return tiles[ring.slot(n)]; }
  // Returns its number of blocks.
  DEVICE int receive(u32 n) {
    ring.wait(n);
    return uniform((*this)[n].blocks);
  }
  DEVICE void release(u32 n) {
    __syncwarp();
    ring.release(n);
  }
};

// Runs on one whole warp.
class Scheduler {
  const Params& p;
  TileChannel& channel;
  // Packed sequences are dealt out in batches of 32, one to a lane, the longest walk first.
  int batch_first = -33, batch_begin = 0, batch_end = 0;
  int lane_begin = 0, lane_tiles = 0;

 public:
  DEVICE Scheduler(const Params& p, TileChannel& channel) : p(p), channel(channel) {}

  // Publishes this block's tile number n. False if the queue has run out.
  DEVICE bool publish(u32 n) {
    int index = blockIdx.x;
    if (n > 0) {
      channel.wanted.wait(n - 1);
      if (lane_id() == 0) index = p.queue ? gridDim.x + atomicAdd(p.queue, 1) : 0x7fffffff;
      index = uniform(index);
    }
    Barrier& published = channel.ring.acquire(n);
    Tile& tile = channel.tiles[channel.ring.slot(n)];
    const bool found = own_side().offsets ? find_packed(index, tile) : find_in_rows(index, tile);
    __syncwarp();
    if (lane_id() == 0) {
      if (!found) tile.blocks = -1;
      published.arrive();
      if (!found && p.queue && atomicInc(p.queue + 1, gridDim.x - 1) == gridDim.x - 1) p.queue[0] = 0;
    }
    __syncwarp();
    return found;
  }

 private:
  DEVICE const Side& own_side() const { return IS_BACKWARD ? p.kv : p.q; }
  DEVICE const Side& walked_side() const { return IS_BACKWARD ? p.q : p.kv; }
  DEVICE u32 packs() const { return u32(p.heads) / p.pack; }
  DEVICE u32 tiles_per_pack(int span) const { return u32(span + p.tile_tokens - 1) / p.tile_tokens * p.splits; }

  DEVICE bool find_in_rows(int index, Tile& tile) const {
    const u32 each = tiles_per_pack(own_side().tokens), units = packs() * p.sequences;
    if (index >= units * each) return false;
    u32 rank;
    const u32 unit = order(index, units, each, rank);
    if (p.heads_outermost) describe(tile, unit % p.sequences, unit / p.sequences, rank, each);
    else describe(tile, unit / packs(), unit % packs(), rank, each);
    return true;
  }

  DEVICE bool find_packed(int index, Tile& tile) {
    while (index >= batch_end) {
      batch_first += 32;
      if (batch_first > p.sequences) return false;
      const int sequence = min(batch_first + lane_id(), p.sequences);
      const bool repeats = sequence < batch_first + lane_id();
      lane_tiles = repeats ? 0 : tiles_per_pack(find_sequence(p, own_side(), sequence).span) * packs();
      batch_begin = batch_end;
      batch_end += __reduce_add_sync(ALL_LANES, lane_tiles);
      if (index < batch_end) sort_batch(find_sequence(p, walked_side(), sequence).len);
    }
    const int owner = __ffs(__ballot_sync(ALL_LANES, u32(index - lane_begin) < u32(lane_tiles))) - 1;
    const u32 each = __shfl_sync(ALL_LANES, lane_tiles, owner) / packs();
    u32 rank;
    const u32 unit = order(index - __shfl_sync(ALL_LANES, lane_begin, owner), packs(), each, rank);
    describe(tile, batch_first + owner, unit, rank, each);
    return true;
  }

  DEVICE void sort_batch(int walk) {
    lane_begin = batch_begin;
    _Pragma("unroll 2") for (int other = 0; other < 32; ++other) {
      const int other_walk = __shfl_sync(ALL_LANES, walk, other), tiles = __shfl_sync(ALL_LANES, lane_tiles, other);
      if (other_walk > walk || (other_walk == walk && other < lane_id())) lane_begin += tiles;
    }
  }

  // Of `units` with `each` tiles: the unit that has place `index` in the queue, and the rank of the tile in it.
  DEVICE u32 order(u32 index, u32 units, u32 each, u32& rank) const {
    const u32 together = min(units, p.final_tiles / each + 1), alone = units - together;
    if (index < alone * each) {
      rank = index % each;
      return index / each;
    }
    index -= alone * each;
    rank = index / together;
    return alone + index % together;
  }

  // Every lane works out the same tile, but for the share of the warpgroup with its number.
  DEVICE void describe(Tile& tile, int sequence, u32 pack_index, u32 rank, u32 each) const {
    // Under a causal mask, the last queries and the first keys have the longest walks.
    if (!IS_BACKWARD) rank = each - 1 - rank;
    const int place = rank / p.splits, split = tile.split = rank % p.splits;
    const int head = tile.head = pack_index * p.pack, head_kv = tile.head_kv = head / (u32(p.heads) / p.heads_kv);
    tile.sequence = clamp(sequence, 0, p.sequences - 1);
    const Sequence q = tile.q = find_sequence(p, p.q, sequence);
    const Sequence kv = tile.kv = find_sequence(p, p.kv, sequence);
    const Sequence own = IS_BACKWARD ? kv : q;
    const int shift = tile.shift = p.bottom_right ? kv.len - q.len : 0;

    // Warpgroups that a sequence leaves idle are put in its first tile, where a causal walk is shortest.
    const int spare = u32(own.span + p.tile_tokens - 1) / p.tile_tokens * p.tile_tokens - own.span;
    const int idle = IS_BACKWARD || p.pack > 1 ? 0 : spare / 64 * 64;
    const int first = tile.first = max(place * p.tile_tokens - idle, 0), limit = (place + 1) * p.tile_tokens - idle;
    const int live = max(min(limit, own.len) - first, 0), written = min(limit, own.span) - first;
    if (IS_BACKWARD) {
      tile.rows = {(kv.first(p.kv) + first) * p.heads_kv + head_kv, live, written};
    } else {
      const i64 row = i64(split) * p.batch + q.row;  // each split has a batch of its own in the partial results
      tile.rows = {(row * p.q.tokens + q.start + first) * p.heads + head, live * p.pack, written * p.pack};
      tile.lse_origin = (row * p.heads + head) * p.q.tokens + q.start + first;
    }
    plan_walk(tile, first, first + live - 1, shift, IS_BACKWARD ? q.len : kv.len, split);
  }

  // For a tile whose own tokens are `first` to `last`.
  DEVICE void plan_walk(Tile& tile, int first, int last, int shift, int walked_len, int split) const {
    // Own token t sees the walked tokens from t + behind to t + ahead.
    const int behind = IS_BACKWARD ? -shift - p.right : shift - p.left;
    const int ahead = IS_BACKWARD ? p.left - shift : shift + p.right;
    int begin = max(first + behind, 0);
    const int end = tile.end = clamp(last + ahead + 1, 0, walked_len);
    const bool sees_any = last >= first && end > begin;
    if (IS_BACKWARD || MASK == FULL_MASK || p.page_table) begin -= u32(begin) % WALK_BLOCK;
    const u32 all_blocks = sees_any ? u32(end - begin + WALK_BLOCK - 1) / WALK_BLOCK : 0;
    const u32 skipped = all_blocks * split / p.splits;
    const int blocks = tile.blocks = all_blocks * (split + 1) / p.splits - skipped;
    tile.begin = begin += skipped * WALK_BLOCK;

    const int group = lane_id(), reciprocal = IS_BACKWARD ? 1 << 16 : p.pack_reciprocal;
    if (group >= CONSUMERS) return;
    const int low = first + (64 * group * reciprocal >> 16), full = first + ((64 * group + 63) * reciprocal >> 16);
    const int high = min(full, last);
    Share share;
    share.from = min(u32(max(low + behind - begin, 0)) / WALK_BLOCK, blocks);
    share.to = min(u32(max(min(high + ahead + 1, end) - begin, 0) + WALK_BLOCK - 1) / WALK_BLOCK, blocks);
    if (low > high || share.to <= share.from) share.from = share.to = 0;
    share.clear_begin = high + behind;
    // Queries past the end have no weight as it is, but keys past the end must be hidden.
    if (IS_BACKWARD) share.clear_end = high < full ? 0 : low + ahead + 1;
    else share.clear_end = min(low + ahead + 1, walked_len);
    tile.shares[group] = share;
  }
};
