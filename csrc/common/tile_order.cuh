// The order of tiles in the queue, in arithmetic that one warp gets through quickly: every call waits for it once.
#pragma once
#include "ptx/scalar.cuh"

// The host has worked out its reciprocal, which serves for numbers below 2^31.
struct Divisor {
  int value;
  u32 multiplier, shift;

  DEVICE operator int() const { return value; }
};
DEVICE u32 operator/(u32 n, const Divisor& d) { return __umulhi(2 * n, d.multiplier) >> d.shift; }
DEVICE u32 operator%(u32 n, const Divisor& d) { return n - n / d * d.value; }

// Of units (packs of heads) that have equally many tiles. The queue takes them in sections, within which their tiles
// alternate, longest first. The final section is larger, so that all blocks finish together.
template <class Number>
struct Order {
  Number section_units, section_tiles, final_units;
  u32 earlier_units, earlier_tiles;  // than the final section

  // The unit that has place `index` in the queue, and the rank of the tile in it.
  DEVICE u32 find(u32 index, u32& rank) const {
    const bool is_final = index >= earlier_tiles;
    const u32 before = is_final ? earlier_units : index / section_tiles * section_units;
    const Number together = is_final ? final_units : section_units;
    index = is_final ? index - earlier_tiles : index % section_tiles;
    rank = index / together;
    return before + index % together;
  }
};

// For a packed sequence. params.py does the same for a batch of rows.
DEVICE Order<u32> order_of(u32 units, u32 each, u32 section_units, u32 final_tiles) {
  const u32 least_final = min(units, max(final_tiles / each + 1, section_units));
  const u32 earlier = (units - least_final) / section_units * section_units;
  return {section_units, section_units * each, units - earlier, earlier, earlier * each};
}
