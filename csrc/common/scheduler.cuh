// Gives tiles to persistent blocks, from one queue.
//
// The queue takes a few heads at a time, so that the tiles in flight share the blocks of their mainloops through L2.
#pragma once
#include "common/block_range.cuh"

// Passes tiles from the scheduling warp to the loading warp and the consumers.
struct TileChannel {
  static constexpr int DEPTH = 4;
  Ring<DEPTH> ring;
  Barrier wanted;  // the mainloop nears its end; claiming the next tile any sooner would unbalance the blocks
  Tile tiles[DEPTH];

  DEVICE void init(int loading_warps, int other_warps = 0) {
    ring.init(CONSUMER_WARPS + loading_warps + other_warps), wanted.init(loading_warps);
  }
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

// With this form of the test, ptxas puts the producers' code first. From a cold L2, later code takes longer to arrive.
DEVICE bool is_producer() { return uniform(threadIdx.x < 128); }

// Every warp comes here once, before it uses a barrier. The scheduler works out its first tile meanwhile.
DEVICE void wait_for_init() { named_barrier_wait(0, THREADS); }

// Runs on one whole warp.
class Scheduler {
  const Params& p;
  TileChannel& channel;
  // Packed sequences are given out in batches of 32, one to a lane, the longest loop first.
  int batch_first = -33, batch_begin = 0, batch_end = 0;
  int lane_begin = 0, lane_ranks = 0;

 public:
  DEVICE Scheduler(const Params& p, TileChannel& channel) : p(p), channel(channel) {}

  // Publishes this block's tile number n. False if the queue has run out.
  DEVICE bool publish(u32 n) {
    int index = blockIdx.x + n * gridDim.x;  // without a queue, the blocks take the tiles in turn
    if (n > 0 && p.queue) channel.wanted.wait(n - 1);
#if BALANCES
    if (FOLDS_SPLITS && n > 0 && uniform(channel[n - 1].continues)) return publish_next_split(n);
#endif
    // Where tiles wait for one another, none may belong to a block that has not started.
    const u32 assigned = IS_BACKWARD || p.stream_k_tiles ? 0 : gridDim.x;
    if (p.queue && (n > 0 || !assigned)) {
      if (lane_id() == 0) index = assigned + atomicAdd(&p.queue->claims, 1);
      index = uniform(index);
    }
    const bool is_balanced = BALANCES && p.balance.pieces;
    if (n == 0 && (is_balanced || (HAS_LISTS && p.lists.entries))) wait_for_previous_kernel();
    if (n == 0 && !IS_BACKWARD) allow_next_kernel();  // which may now read what the balancer wrote
    Place place;
    place.stream_k.part = WHOLE;
    const bool found = is_balanced           ? find_piece(index, place)
                       : own_side(p).offsets ? find_packed(index, place)
                                             : find_in_rows(index, place);
    if (n > 0) channel.ring.acquire(n);
    Tile& tile = channel.tiles[channel.ring.slot(n)];
    // These pass their results on through the tile, because this warp has few registers.
    if (found) locate(tile, place), __syncwarp(), find_rows(tile), __syncwarp(), BlockRange::plan(p, tile);
    __syncwarp();
    if (found && IS_BACKWARD) find_slots(tile);
    __syncwarp();
    if (n == 0) wait_for_init();
    if (lane_id() == 0) {
      if (!found) tile.blocks = -1;
      channel.ring.full[channel.ring.slot(n)].arrive();
      if (!found && p.queue && atomicInc(&p.queue->finished, gridDim.x - 1) == gridDim.x - 1) p.queue->claims = 0;
    }
    __syncwarp();
    return found;
  }

 private:
  struct Place {
    int sequence;
    u32 pack, rank, ranks;  // which pack of heads, and which of its tiles, longest first
    StreamK stream_k;
  };

#if BALANCES
  DEVICE bool publish_next_split(u32 n) {
    channel.ring.acquire(n);
    Tile& tile = channel.tiles[channel.ring.slot(n)];
    for (int word = lane_id(); word < sizeof(Tile) / 4; word += 32)
      reinterpret_cast<u32*>(&tile)[word] = reinterpret_cast<const u32*>(&channel[n - 1])[word];
    __syncwarp();
    tile.keys_from = channel[n - 1].end, tile.is_continued = true;
    __syncwarp(), BlockRange::plan(p, tile), __syncwarp();
    channel.ring.full[channel.ring.slot(n)].arrive_as_warp();
    return true;
  }
#endif

  // `rank` is then the number of the piece.
  DEVICE bool find_piece(u32 index, Place& place) const {
    place.rank = index / p.packs, place.pack = index % p.packs;
    prefetch_to_l1(p.balance.pieces + min(place.rank, p.balance.most_pieces - 1));
    return place.rank < p.balance.counts->pieces;
  }

  DEVICE bool find_in_rows(u32 index, Place& place) const {
    place.stream_k = StreamK(p, index);
    if (index >= p.tiles) return false;
    const bool is_sorted = HAS_LISTS && p.lists.order;
    const u32 unit =
        is_sorted
            ? order_of(p.packs * p.batch, p.ranks, p.order.section_units, *p.lists.final_tiles).find(index, place.rank)
            : p.order.find(index, place.rank);
    const u32 outer = unit / p.inner, inner = unit % p.inner;
    place.sequence = p.heads_outermost ? inner : outer, place.pack = p.heads_outermost ? outer : inner;
    place.ranks = p.ranks;
    return true;
  }

  DEVICE bool find_packed(int index, Place& place) {
    while (index >= batch_end) {
      batch_first += 32;
      if (batch_first > p.sequences) return false;
      const int sequence = min(batch_first + lane_id(), p.sequences);
      const bool repeats = sequence < batch_first + lane_id();
      const u32 span = repeats ? 0 : find_sequence(p, own_side(p), sequence).span;
      lane_ranks = (span + p.tile_tokens - 1) / p.tile_tokens * p.splits;
      batch_begin = batch_end;
      batch_end += __reduce_add_sync(ALL_LANES, lane_ranks) * p.packs;
      if (index < batch_end) sort_batch(find_sequence(p, loop_side(p), sequence).len);
    }
    const int owner = __ffs(__ballot_sync(ALL_LANES, u32(index - lane_begin) < lane_ranks * p.packs)) - 1;
    place.sequence = batch_first + owner;
    place.ranks = __shfl_sync(ALL_LANES, lane_ranks, owner);
    index -= __shfl_sync(ALL_LANES, lane_begin, owner);
    if (place.ranks == 1) place.pack = index, place.rank = 0;
    else place.pack = order_of(p.packs, place.ranks, p.order.section_units, p.final_tiles).find(index, place.rank);
    return true;
  }

  DEVICE void sort_batch(int loop) {
    int before = 0;
    _Pragma("unroll 4") for (int other = 0; other < 32; ++other) {
      const int other_loop = __shfl_sync(ALL_LANES, loop, other), ranks = __shfl_sync(ALL_LANES, lane_ranks, other);
      if (other_loop > loop || (other_loop == loop && other < lane_id())) before += ranks;
    }
    lane_begin = batch_begin + before * p.packs;
  }

  DEVICE void locate(Tile& tile, const Place& place) const {
    // Under a causal mask, the last queries and the first keys have the longest loops.
    u32 position = IS_BACKWARD ? place.rank : place.ranks - 1 - place.rank;
    if (HAS_LISTS && p.lists.order)
      position = p.lists.order[list_unit(p, place.sequence, place.pack) * place.ranks + place.rank];
    int own = place.sequence, split = position % p.splits;
    position = position / p.splits;
#if BALANCES
    Piece piece = {own, int(position), split, -1, 0, 0x7fffffff};
    if (p.balance.pieces) piece = p.balance.pieces[place.rank];
    own = piece.sequence, position = piece.position, split = piece.split;
    tile.keys_from = piece.keys_from, tile.keys_to = piece.keys_to;
    tile.partial = piece.partial, tile.is_continued = false;
#endif
    tile.nominal_first = position * p.tile_tokens, tile.split = split;
    tile.stream_k = place.stream_k, tile.pack = place.pack;
    tile.head = place.pack * p.pack, tile.head_kv = place.pack * p.pack / p.group;
    tile.sequence = clamp(own, 0, p.sequences - 1);
    tile.q = find_sequence(p, p.q, own), tile.kv = find_sequence(p, p.kv, own);
    if (BALANCES && split == PREFIX_SPLIT) tile.q = {0, 0, p.batch * p.q.tokens, p.batch * p.q.tokens};
#if IS_FLOAT8 || WIDENS
    const int sequence = tile.sequence, head = tile.head_kv;
    tile.dot_descale = load_descale(p.query_descale, sequence, head) * load_descale(p.key_descale, sequence, head);
    tile.value_descale = load_descale(p.value_descale, sequence, head);
#endif
  }

  DEVICE void find_rows(Tile& tile) const {
    if (HAS_GRID) return;  // its BlockRange does that
    const Sequence own = IS_BACKWARD ? tile.kv : tile.q;
    // Warpgroups that a sequence leaves idle are put in its first tile, where a causal loop is shortest.
    const int spare = p.tile_tokens - 1 - u32(own.span - 1) % p.tile_tokens;
    const int nominal = tile.nominal_first - (IS_BACKWARD || HAS_LISTS || p.pack > 1 ? 0 : spare / 64 * 64);
    const int first = tile.first = max(nominal, 0), limit = nominal + p.tile_tokens;
    const int live = max(min(limit, own.len) - first, 0), written = min(limit, own.span) - first;
    tile.last = first + live - 1;
    tile.shift = p.bottom_right ? tile.kv.len - tile.q.len : 0;
    if (BALANCES && tile.split == PREFIX_SPLIT) tile.shift = tile.kv.len;  // every query sees all of it
    if (IS_BACKWARD) {
      tile.rows = {(own.first(p.kv) + first) * p.heads_kv + tile.head_kv, live, written};
    } else {
      i64 origin = i64(tile.split) * p.batch * p.q.tokens + own.first(p.q);
#if BALANCES
      if (tile.partial >= 0) origin = tile.partial;
#endif
      tile.rows = {(origin + first) * p.heads + tile.head, live * p.pack, written * p.pack};
      tile.lse_origin = (i64(own.row) * p.heads + tile.head) * p.q.tokens + own.start + first;
    }
  }

  DEVICE void find_slots(Tile& tile) const {
#if IS_BACKWARD
    const u32 head = tile.q.row * p.heads + tile.head;
    tile.slot = head * p.slots + first_slot(p, tile.q, tile.sequence);
    tile.sum_group = (p.sum_heads ? head % p.sum_heads : head) * p.sum_groups;
    tile.sum_group += first_sum_group(p, tile.q, tile.kv.start, tile.sequence);
    tile.stagger = !HAS_GRID && p.staggers ? u32(tile.first) / BLOCK_KV * tile.blocks / p.ranks : 0;
#endif
  }
};
