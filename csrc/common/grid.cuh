// The grid of a neighborhood, cut into boxes; see Axis in unattn/problem.py. Axis 0 is the innermost.
// A box holds neighbouring positions of one line along each axis, and its rows count them in row-major order.
#pragma once
#include "common/params.cuh"
#include "sm90/store.cuh"

#if HAS_GRID
constexpr int AXES = 3, OUTSIDE = 0x7fffffff;

// Positions on a line, without `to`.
struct Range {
  int from, to;
};

// The first query whose window begins after `key`.
DEVICE int first_query_past(const GridAxis& axis, int key, int line_length) {
  if (key < 0) return 0;
  if (key >= line_length - axis.window) return line_length;
  return min(int(u32(key + axis.lag) / axis.stride + 1) * axis.stride, line_length);
}

// The keys that a query sees or, in the backward pass, the queries that see a key. Neither end falls as it rises.
DEVICE Range range_of(const GridAxis& axis, int position, int line_length) {
  if (IS_BACKWARD)
    return {axis.is_causal ? position : first_query_past(axis, position - axis.window, line_length),
            first_query_past(axis, position, line_length)};
  const int from = clamp(position - int(u32(position) % axis.stride) - axis.lag, 0, line_length - axis.window);
  return {from, axis.is_causal ? position + 1 : from + axis.window};
}

// Takes the lowest digit off a number whose digits have mixed bases.
template <class Number>
DEVICE int take_digit(u32& number, const Number& base) {
  const u32 digit = number % base;
  number = number / base;
  return digit;
}

// A box along one axis.
struct alignas(16) Extent {
  int line, line_length;
  int first, size;  // of the positions that are on the line; the last box of a short line may have none

  Extent() = default;
  // Takes this axis's digits off the box's number.
  DEVICE Extent(const GridAxis& axis, const Cut& cut, u32& number) {
    first = take_digit(number, cut.boxes) * cut.side, line = take_digit(number, axis.dilation);
    line_length = u32(axis.length - 1 - line) / axis.dilation + 1;
    size = min(line_length - first, cut.side);
  }
  DEVICE int index(const GridAxis& axis, int position) const { return line + position * axis.dilation; }
};

// A tile's box, or one that a mainloop visits.
template <Cut GridAxis::* CUT>
struct Box {
  Extent extents[AXES];

  DEVICE void find(const Params& p, u32 number) {
    UNROLL for (int a = 0; a < AXES; ++a) extents[a] = Extent(p.grid[a], p.grid[a].*CUT, number);
  }

  // In the flattened grid, or OUTSIDE.
  DEVICE int token(const Params& p, u32 row) const {
    int token = 0;
    bool is_inside = true;
    UNROLL for (int a = 0; a < AXES; ++a) {
      const int offset = take_digit(row, (p.grid[a].*CUT).side);
      is_inside &= offset < extents[a].size;
      token += extents[a].index(p.grid[a], extents[a].first + offset) * p.grid[a].token_step;
    }
    return is_inside && row == 0 ? token : OUTSIDE;
  }

  // As store_rows. `origin` is the row of the tensor that token 0 has.
  template <int N>
  DEVICE void store(const Params& p, Element* tensor, Shape shape, i64 origin, int first_row, const Fragment<N>& x,
                    const float (&factor)[2], Staging& staging) const {
    const auto find_row = [&](int row) {
      const int own = token(p, first_row + row);
      return own == OUTSIDE ? nullptr : tensor + (origin + i64(own) * shape.heads) * shape.dim;
    };
    store_chunks(Chunks<Element>(find_row, shape.dim), x, factor, staging);
  }
};
using TileBox = Box<&GridAxis::tile>;
using BlockBox = Box<&GridAxis::block>;

// The blocks that a tile visits along one axis, counted in steps.
struct alignas(16) Cover {
  int begin;  // the position at which the first begins
  int steps;
  u16 clear_from, clear_to;  // in these, the axis hides nothing
  int number_step;           // from the number of one block to the next's, in the backward pass
};
#endif
