// Hands out tiles to persistent blocks, from one queue.
//
// A tile holds a few tokens of one side (queries in the forward pass, keys in the backward) and walks over blocks
// of the other. The queue takes one head at a time, so that the tiles in flight share what they walk over through
// L2, and ends with several heads at once, longest tile first, so that all blocks finish together.
#pragma once
#include "sequences.cuh"

constexpr int WALK_BLOCK = IS_BACKWARD ? BLOCK_Q : BLOCK_KV;

// A queue for each stream, for the host to pass as Params::queue. Here they need neither allocating nor zeroing.
extern "C" {
__device__ u32 unattn_queues[QUEUES][2];
}

struct Tile {
  int blocks;  // to walk over; negative after the last tile
  int begin;   // the first of their tokens
  int clear_begin, clear_end;  // the band hides nothing from a block inside this range
  int end;     // nothing from this token on is visible
  int first;   // its own first token
  int sequence, head, head_kv, split;
  int shift;   // query i is level with key i + shift
  Sequence q, kv;
};

// Passes tiles from the scheduling warp to the loading warp and the consumers.
struct TileChannel {
  static constexpr int DEPTH = 4;
  Ring<DEPTH> ring;
  Barrier wanted;  // the loader is near the end of its tile; claiming the next any sooner would unbalance the blocks
  Tile tiles[DEPTH];

  DEVICE void init() { ring.init(CONSUMER_WARPS + 1), wanted.init(1); }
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

  DEVICE void describe(Tile& tile, int sequence, u32 pack_index, u32 rank, u32 each) const {
    if (lane_id() != 0) return;
    // Under a causal mask, the last queries and the first keys have the longest walks.
    if (!IS_BACKWARD) rank = each - 1 - rank;
    const int first = rank / p.splits * p.tile_tokens, split = rank % p.splits;
    tile.first = first, tile.split = split;
    tile.sequence = clamp(sequence, 0, p.sequences - 1);
    tile.head = pack_index * p.pack;
    tile.head_kv = pack_index * p.pack / (u32(p.heads) / p.heads_kv);
    const Sequence q = tile.q = find_sequence(p, p.q, sequence);
    const Sequence kv = tile.kv = find_sequence(p, p.kv, sequence);
    const int shift = tile.shift = p.bottom_right ? kv.len - q.len : 0;

    // Own token t sees the walked tokens from t + behind to t + ahead.
    const int behind = IS_BACKWARD ? -shift - p.right : shift - p.left;
    const int ahead = IS_BACKWARD ? p.left - shift : shift + p.right;
    const int walked_len = IS_BACKWARD ? q.len : kv.len;
    const int last = min(first + p.tile_tokens, IS_BACKWARD ? kv.len : q.len) - 1;
    tile.clear_begin = last + behind;
    // Queries past the end have no weight as it is, but keys past the end must be hidden.
    if (IS_BACKWARD) tile.clear_end = last < first + BLOCK_KV - 1 ? 0 : first + ahead + 1;
    else tile.clear_end = min(first + ahead + 1, walked_len);

    int begin = max(first + behind, 0);
    const int end = tile.end = clamp(last + ahead + 1, 0, walked_len);
    const bool sees_any = last >= first && end > begin;
    if (IS_BACKWARD || MASK == FULL_MASK || p.page_table) begin -= u32(begin) % WALK_BLOCK;
    const u32 blocks = sees_any ? u32(end - begin + WALK_BLOCK - 1) / WALK_BLOCK : 0;
    const u32 skipped = blocks * split / p.splits;
    tile.begin = begin + skipped * WALK_BLOCK;
    tile.blocks = blocks * (split + 1) / p.splits - skipped;
  }
};
