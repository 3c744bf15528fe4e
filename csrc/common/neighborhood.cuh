// The BlockRange of neighborhood attention. A tile is a box of the grid, and its blocks are the boxes that cover its
// windows. TMA copies each straight from the grid, so no tensor is rearranged.
//
// In the forward pass they begin where the windows do. In the backward pass they are those of one fixed cut, since
// tiles share their statistics and sums of dQ, and Block::token() counts the queries box by box.
#pragma once
#include "common/masking.cuh"

#if HAS_GRID
class Neighborhood {
 public:
  // Its verdict has a bit for each axis along which something may be hidden.
  struct alignas(16) Block : Entry {
    int steps[AXES];
  };

  static DEVICE Block at(const Tile& tile, int block) {
    u32 rest = block + tile.rotation, number = tile.begin, verdict = 0;
    Block found;
    UNROLL for (int a = 0; a < AXES; ++a) {
      const Cover cover = tile.covers[a];
      const int step = found.steps[a] = take_digit(rest, u32(cover.steps));
      number += step * cover.number_step;
      verdict |= (step < cover.clear_from || step >= cover.clear_to) << (4 + a);
    }
    found.bits = Entry::of(IS_BACKWARD ? number : 0, verdict).bits;
    return found;
  }

  DEVICE void enter(const Tile&, int) {}
  DEVICE void mask_every_block() {}
  DEVICE bool needs_mask(int) const { return false; }

  // Each of the first lanes takes an axis.
  static DEVICE void plan(const Params& p, Tile& tile) {
    const int a = min(lane_id(), AXES - 1);
    const GridAxis& axis = p.grid[a];
    const Divisor side = axis.block.side;
    // Tiles within one stride visit the same blocks. As neighbours in the queue, they keep in step and share them in L2.
    const u32 place = u32(tile.nominal_first) / p.tile_tokens;
    u32 number = place / axis.unlike_step % axis.unlike * axis.alike + place / axis.alike_step % axis.alike;
    const Extent own = tile.box.extents[a] = Extent(axis, axis.tile, number);
    const Range first = range_of(axis, own.first, own.line_length),
                last = range_of(axis, own.first + own.size - 1, own.line_length);
    const int begin = first.from - (IS_BACKWARD ? u32(first.from) % side : 0);
    const auto steps_to = [&](int position) { return u32(position - begin + side - 1) / side; };
    const int steps = own.size > 0 ? steps_to(last.to) : 0;
    // Queries past the end have no weight as it is, but keys past the end must be hidden.
    const u16 clear_to = IS_BACKWARD && own.size < axis.tile.side ? 0 : u32(first.to - begin) / side;
    tile.covers[a] = {begin, steps, u16(steps_to(last.from)), clear_to, axis.number_step};

    const int inner = __shfl_sync(ALL_LANES, steps, 0), middle = __shfl_sync(ALL_LANES, steps, 1);
    const int step = a == 0 ? 1 : a == 1 ? inner : inner * middle;
    const int blocks = tile.blocks = __shfl_sync(ALL_LANES, step * steps, 2);
    const auto over_axes = [](u32 x) { return __reduce_add_sync(ALL_LANES, lane_id() < AXES ? x : 0); };
    // The softmax is quicker once every query has seen a key, so the loop begins where they all do.
    tile.rotation = IS_BACKWARD ? 0 : over_axes(u32(last.from - begin) / side * step);
    if (IS_BACKWARD) tile.begin = over_axes((own.line * axis.block.boxes + u32(begin) / side) * axis.number_step);
    if (lane_id() < CONSUMERS) tile.shares[lane_id()] = {0, blocks};
    const i64 token = i64(tile.sequence) * p.q.tokens;
    const i64 origin = IS_BACKWARD ? token * p.heads_kv + tile.head_kv : token * p.heads + tile.head;
    tile.rows = {origin, p.tile_tokens, p.tile_tokens};
    tile.lse_origin = token * p.heads + i64(tile.head) * p.q.tokens;
  }
};

// Of the box that begins at `position(a)` along each axis.
template <class Position>
DEVICE Corner grid_corner(const Params& p, const TokenMap& map, const Tile& tile, int head, const Position& position) {
  const auto index = [&](int a) { return tile.box.extents[a].index(p.grid[a], position(a)); };
  return {{0, index(0), index(1), index(2), tile.sequence * map.row_step + head * map.head_step}};
}
DEVICE Corner tile_corner(const Params& p, const TokenMap& map, const Tile& tile, int head) {
  return grid_corner(p, map, tile, head, [&](int a) { return tile.box.extents[a].first; });
}
DEVICE Corner block_corner(const Params& p, const TokenMap& map, const Tile& tile, int head,
                           const Neighborhood::Block& block) {
  return grid_corner(p, map, tile, head,
                     [&](int a) { return tile.covers[a].begin + block.steps[a] * p.grid[a].block.side; });
}

// A block's sides are powers of two, so the columns that one axis leaves visible are a run that repeats.
class VisibleWindows : public VisibleBits {
  u32 ranges[2][AXES];  // of each row, from the cover's beginning on: `from` in the low half, and `to` in the high

 public:
  DEVICE void enter(const Params& p, const Tile& tile, const int (&own_rows)[2]) {
    UNROLL for (int half = 0; half < 2; ++half) {
      u32 row = own_rows[half];
      UNROLL for (int a = 0; a < AXES; ++a) {
        const Extent own = tile.box.extents[a];
        const int offset = take_digit(row, p.grid[a].tile.side), begin = tile.covers[a].begin;
        const Range range = range_of(p.grid[a], own.first + min(offset, own.size - 1), own.line_length);
        ranges[half][a] = IS_BACKWARD && offset >= own.size ? 0 : (range.from - begin) | (range.to - begin) << 16;
      }
    }
  }

  DEVICE void set(const Params& p, const Neighborhood::Block& block) {
    rows[0] = rows[1] = ALL_LANES;
    UNROLL for (int a = 0; a < AXES; ++a) {
      if (!block.is_partial(a)) continue;
      const GridAxis& axis = p.grid[a];
      const int side = axis.block.side, periods_before = first_column() & -(side << axis.column_shift);
      UNROLL for (int half = 0; half < 2; ++half) {
        const u32 run = add_and_clamp_halves(ranges[half][a], -block.steps[a] * side, side) << axis.column_shift;
        const int from = own_columns_below((run & 0xffff) + periods_before),
                  to = own_columns_below((run >> 16) + periods_before);
        rows[half] &= bit_field(from, to - from) * axis.repeats;
      }
    }
  }
};
#endif
