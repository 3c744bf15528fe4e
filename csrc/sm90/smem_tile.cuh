// Matrices in shared memory, and the MMAs between them.
#pragma once
#include "ptx/tma.cuh"
#include "ptx/wgmma.cuh"

constexpr int ROW_BYTES = 128;

// Where a byte of a panel lies. TMA and the tensor cores both use this swizzle.
DEVICE u32 swizzled(u32 row, u32 byte) { return row * ROW_BYTES + (byte ^ (row % 8 * 16)); }

// Four 8 x 8 matrices of 16 bits, between a warp's registers and the rows that its lanes give the addresses of.
template <bool Transposed>
DEVICE void load_matrices(u32* x, u32 row) {
#define LOAD_MATRICES(how) \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" how ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3]) \
               : "r"(row) \
               : "memory")
  if (Transposed) LOAD_MATRICES(".trans");
  else LOAD_MATRICES("");
}
DEVICE void store_matrices(const u32* x, u32 row) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row), "r"(x[0]), "r"(x[1]),
               "r"(x[2]), "r"(x[3])
               : "memory");
}

// Rows x Columns, cut into panels whose rows are 128 bytes long.
template <int Rows, int Columns, class T = Operand>
struct alignas(1024) Matrix {
  static constexpr int ELEMENT_BYTES = sizeof(T), PANEL_COLUMNS = ROW_BYTES / sizeof(T);
  static constexpr int PANELS = ceil_div(Columns, PANEL_COLUMNS);
  static constexpr int PANEL_BYTES = Rows * ROW_BYTES;
  static constexpr int BYTES = PANELS * PANEL_BYTES;
  u8 bytes[BYTES];

  DEVICE u8* row(int r) { return bytes + r * ROW_BYTES; }
  // The two elements of row r that this thread's Fragment has among the 8 columns from `column` on.
  struct alignas(2 * sizeof(T)) Two {
    T at[2];
  };
  DEVICE Two two(int r, int column, int more_rows) const {
    const int own = swizzled(r, first_column() * sizeof(T)) ^ (column % PANEL_COLUMNS * sizeof(T));
    return *reinterpret_cast<const Two*>(bytes + column / PANEL_COLUMNS * PANEL_BYTES + more_rows * ROW_BYTES + own);
  }
  DEVICE T element(u32 r, u32 column, int more_rows) const {
    const u8* own = bytes + column / PANEL_COLUMNS * PANEL_BYTES + swizzled(r, column % PANEL_COLUMNS * sizeof(T));
    return *reinterpret_cast<const T*>(own + more_rows * ROW_BYTES);  // a multiple of 8 leaves the swizzle alone
  }

  // Copies the map's box at `corner` into the rows from first_row on.
  DEVICE void load(const TensorMap& map, Corner corner, Barrier& arrived, int first_row = 0) {
    UNROLL for (int panel = 0; panel < PANELS; ++panel, corner.at[0] += PANEL_COLUMNS)
      load_box(row(first_row) + panel * PANEL_BYTES, map, corner, arrived);
  }
  static DEVICE void prefetch(const TensorMap& map, Corner corner) {
    UNROLL for (int panel = 0; panel < PANELS; ++panel, corner.at[0] += PANEL_COLUMNS) prefetch_box(map, corner);
  }

  // As a wgmma operand, from a row that is a multiple of 8 and the start of a panel.
  DEVICE u32 operand(int r = 0, int panel = 0) const {
    return (shared_address(bytes) + r * ROW_BYTES + panel * PANEL_BYTES) / 16 + (PANEL_BYTES / 16 << 16);
  }
  // What to add to an operand to advance by k times DEPTH columns, or rows.
  static DEVICE constexpr u32 across(int k) { return (k / 4 * PANEL_BYTES + k % 4 * 32) / 16; }
  static DEVICE constexpr u32 down(int k) { return k * ROW_BYTES; }

  // Between a warp's registers and the 16 rows from first_row on.
  DEVICE void read(Packed<Columns>& x, int first_row) const {
    UNROLL for (int k = 0; k < Columns / 16; ++k) read16(x.at + 4 * k, first_row, k);
  }
  DEVICE void write(const Packed<Columns>& x, int first_row) {
    UNROLL for (int k = 0; k < Columns / 16; ++k) write16(x.at + 4 * k, first_row, k);
  }
  // The 16 columns from first_column on, as the warp's rows.
  DEVICE void read_transposed(Packed<Rows>& x, int first_column) const {
    const u32 lane = threadIdx.x % 32, column = first_column + (lane & 8);
    const u32 first =
        shared_address(bytes) + column / 64 * PANEL_BYTES + swizzled(lane % 8 + lane / 16 * 8, column % 64 * 2);
    UNROLL for (int k = 0; k < Rows / 16; ++k) load_matrices<true>(x.at + 4 * k, first + 16 * k * ROW_BYTES);
  }
  template <bool Transposed = false>
  DEVICE void read16(u32* x, int first_row, int k) const {
    load_matrices<Transposed>(x, lane_address(first_row, k));
  }
  // Each lane names the row that takes the place of row lane % 16.
  DEVICE void read16_from(u32* x, int row, int k) const {
    const u32 first = shared_address(bytes) + swizzled(row, lane_id() / 16 * 16);
    load_matrices<false>(x, (first ^ (k % 4 * 32)) + k / 4 * PANEL_BYTES);
  }
  DEVICE void write16(const u32* x, int first_row, int k) { store_matrices(x, lane_address(first_row, k)); }

 private:
  DEVICE u32 lane_address(int first_row, int k) const {
    const u32 lane = threadIdx.x % 32;
    const u32 first = shared_address(bytes) + first_row * ROW_BYTES + swizzled(lane % 16, lane / 16 * 16);
    return (first ^ (k % 4 * 32)) + k / 4 * PANEL_BYTES;
  }
};

// Each of these starts one group of MMAs, which wait_mmas() finishes.

struct NoMore {
  DEVICE void operator()() const {}
};

// d = a b^T, for the 64 rows of a from first_row on. `more` may add MMAs to the group.
template <int N, int K, int RowsA, int ColumnsA, class More = NoMore>
DEVICE void start_dots(Fragment<N>& d, const Matrix<RowsA, ColumnsA>& a, int first_row, const Matrix<N, K>& b, const More& more = {}) {
  const u32 left = a.operand(first_row), right = b.operand();
  begin_mmas();
  UNROLL for (int k = 0; k < K / DEPTH; ++k) wgmma<false, false>(d, left + a.across(k), right + b.across(k), k > 0);
  more();
  commit_mmas();
}

// d = a b^T, plus d if `accumulate`.
template <int N, int K, class More = NoMore>
DEVICE void start_dots(Fragment<N>& d, Packed<K>& a, const Matrix<N, K>& b, bool accumulate = false, const More& more = {}) {
  const u32 right = b.operand();
  a.pin();
  begin_mmas();
  UNROLL for (int k = 0; k < K / DEPTH; ++k) wgmma<false>(d, a.at + 4 * k, right + b.across(k), accumulate || k > 0);
  more();
  commit_mmas();
}

// d = a b, plus d if `accumulate`.
template <int N, int K>
DEVICE void start_mma(Fragment<N>& d, Packed<K>& a, const Matrix<K, N>& b, bool accumulate) {
  const u32 right = b.operand();
  a.pin();
  d.pin();
  begin_mmas();
  UNROLL for (int k = 0; k < K / DEPTH; ++k) wgmma<true>(d, a.at + 4 * k, right + b.down(k), accumulate || k > 0);
  commit_mmas();
}

// d = a^T b, for one panel of a and the N columns of b from the start of a panel on.
template <int N, int K, int ColumnsA, int ColumnsB>
DEVICE void start_transposed_mma(Fragment<N>& d, const Matrix<K, ColumnsA>& a, int panel_a,
                                     const Matrix<K, ColumnsB>& b, int panel_b) {
  const u32 left = a.operand(0, panel_a), right = b.operand(0, panel_b);
  begin_mmas();
  UNROLL for (int k = 0; k < K / DEPTH; ++k) wgmma<true, true>(d, left + a.down(k), right + b.down(k), k > 0);
  commit_mmas();
}
