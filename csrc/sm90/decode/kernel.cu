// Decoding from a cache, where a tile has at most 16 rows and memory is the limit. It is a single launch.
//
// A thread block takes one or more KV heads, and the warps of each head share its keys. Each warp gathers its own. At
// the end of a tile their results are merged. Where a tile's steps lie in several stretches, the last team to finish
// merges theirs.
#include "common/lazy_softmax.cuh"
#include "common/queues.cuh"
#include "common/score.cuh"
#include "common/split_combine.cuh"
#include "ptx/mma.cuh"
#include "sm90/cache.cuh"
#include "sm90/decode/steps.cuh"

static_assert(BLOCK_Q == 16);
// One load of matrices reads 32 bytes of each key.
constexpr int STORED_BYTES = WIDENS ? 1 : 2, LOAD_COLUMNS = 32 / STORED_BYTES;
constexpr int KEY_LOADS = ceil_div(DIM, LOAD_COLUMNS), VALUE_LOADS = ceil_div(DIM_V, LOAD_COLUMNS);
constexpr int RESULT_STRIDE = VALUE_LOADS * LOAD_COLUMNS + 8;  // which puts neighbouring rows in different banks

struct Stage {
  Matrix<BLOCK_KV, DIM * STORED_BYTES, u8> keys;
  Matrix<BLOCK_KV, DIM_V * STORED_BYTES, u8> values;
};

struct Shared {
  Stage stages[STAGES];
  float results[WARPS * BLOCK_Q][RESULT_STRIDE];
  SoftmaxState states[WARPS * BLOCK_Q];
  StretchFinder finder;
  bool is_last_team;
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

class Decoder {
  const Params& p;
  Shared& shared;
  const Stretch stretch;
  const int warp, first_row;  // in a stage
  const int rank;             // among the warps of its head
  const u32 team;
  const int head_kv, head;  // spare warps repeat the last head's work
  const Shape shape;
  Cursor loading, current;
  float dot_descale;
  Packed<KEY_LOADS * LOAD_COLUMNS> query;
  Fragment<VALUE_LOADS * LOAD_COLUMNS> out;
  LazySoftmax softmax;

 public:
  DEVICE Decoder(const Params& p, Shared& shared, const Stretch& stretch)
      : p(p), shared(shared), stretch(stretch), warp(uniform(threadIdx.x / 32)), first_row(warp * WARP_KEYS),
        rank(u32(warp) / p.block_heads), team(blockIdx.x / p.team_blocks),
        head_kv(min(blockIdx.x % p.team_blocks * p.block_heads + u32(warp) % p.block_heads, p.heads_kv - 1)),
        head(head_kv * p.pack), shape(shape_of(p, p.dim_v)), loading(p, stretch), current(loading) {}

  // Loads run STAGES steps ahead, across the ends of tiles.
  DEVICE void run() {
    const u32 to = stretch.to;
    _Pragma("unroll 1") for (u32 n = 0; current.step < to; ++n) {
      const Tile ahead = tile_at(loading, loading.step < to);
      const Gather<WARP_KEYS> keys(p, ahead, p.key, first_key(loading) - first_row, first_row);
      const Gather<WARP_KEYS> values(p, ahead, p.value, first_key(loading) - first_row, first_row);
      Stage& stage = shared.stages[n % STAGES];
      if (n >= STAGES) {
        if (n == STAGES || current.block == 0) begin_tile();
        wait_for_copy_groups<STAGES - 1>();
        __syncwarp();
        if (first_key(current) < current.end) attend(stage);
        __syncwarp();
      }
      if (first_key(loading) < ahead.end)
        keys.copy(p.dim * STORED_BYTES, stage.keys), values.copy(p.dim_v * STORED_BYTES, stage.values);
      commit_copies();
      if (loading.block == 0 && ahead.end) prefetch_query();
      loading.advance(p);
      if (n < STAGES) continue;
      if (current.step == to - 1 || current.block == current.blocks - 1) end_tile();
      current.advance(p);
    }
  }

 private:
  // As much of it as a Gather needs.
  DEVICE Tile tile_at(const Cursor& cursor, bool sees_any) const {
    Tile tile;
    tile.sequence = cursor.real_sequence(p), tile.head_kv = head_kv, tile.kv = cursor.kv;
    tile.first_seen = cursor.begin, tile.end = sees_any ? cursor.end : 0;
    return tile;
  }

  DEVICE int first_key(const Cursor& cursor) const { return cursor.key(p) + rank * WARP_KEYS; }
  DEVICE int token_of(int row) const { return current.tile * p.tile_tokens + shape.token(row); }
  DEVICE int head_of(int row) const { return head + shape.head(row); }
  DEVICE int rows_within(int tokens) const { return min(tokens - token_of(0), p.tile_tokens) * p.pack; }

  DEVICE const u32* query_row(const Cursor& cursor, int row) const {
    const int token = cursor.q.start + cursor.tile * p.tile_tokens + shape.token(row);
    const u32 place = cursor.q.row * p.query.row_step + token * p.query.token_step;
    return reinterpret_cast<const u32*>(p.query.map.address + place * p.query.slide_bytes +
                                        head_of(row) * p.query.head_bytes);
  }

  DEVICE void prefetch_query() const {
    const int row = lane_id() / 2;
    if (loading.tile * p.tile_tokens + shape.token(row) < loading.q.len)
      prefetch_to_l1(query_row(loading, row) + lane_id() % 2 * (p.dim / 2 - 1));
  }

  // A lane gets four neighbouring columns of a float8 key, so it takes the same of the query.
  DEVICE void begin_tile() {
    UNROLL for (int half = 0; half < 2; ++half) {
      const int row = row_in_warp(half), own = WIDENS ? 2 * first_column() : first_column();
      const u32* const pairs = query_row(current, row);
      const int columns_left = row < rows_within(current.q.len) ? p.dim - own : 0;
      UNROLL for (int i = half; i < query.SIZE; i += 2) {
        const int column = i / 4 * 16 + i / 2 % 2 * (WIDENS ? 2 : 8);
        query.at[i] = column < columns_left ? __ldg(pairs + (own + column) / 2) : 0;
      }
    }
    const int sequence = current.real_sequence(p);
    if (WIDENS) dot_descale = load_descale(p.query_descale, sequence, head_kv) * load_descale(p.key_descale, sequence, head_kv);
    softmax.clear(), out.clear();
  }

  DEVICE void attend(const Stage& stage) {
    Fragment<WARP_KEYS> scores;
    find_dots(scores, stage);
    find_scores(scores);
    float factor[2];
    softmax.weigh(p, scores, factor);
    if (softmax.has_moved(factor)) {
      UNROLL for (int i = 0; i < out.SIZE; ++i) out[i] *= factor[out.half(i)];
    }
    Packed<WARP_KEYS> weights;
    weights.set(scores);
    UNROLL for (int key = 0; key < WARP_KEYS; key += 16) add_values(weights.at + key / 4, stage, first_row + key);
  }

  DEVICE void find_dots(Fragment<WARP_KEYS>& dots, const Stage& stage) const {
    dots.clear();
    UNROLL for (int k = 0; k < KEY_LOADS; ++k) {
      UNROLL for (int key = 0; key < WARP_KEYS; key += 16) {
        u32 x[4];  // two groups of 8 keys, for 16 bytes and then for the next 16
        stage.keys.read16(x, first_row + key, k);
        UNROLL for (int i = 0; i < (WIDENS ? 4 : 2); ++i) {
          u32 upper = x[i % 2], lower = x[i % 2 + 2];
          if (WIDENS) widen_four(x[i], upper, lower);
          mma(dots, key / 8 + i % 2, query.at + 4 * (WIDENS ? 2 * k + i / 2 : k), upper, lower);
        }
      }
    }
  }

  DEVICE void find_scores(Fragment<WARP_KEYS>& scores) const {
    const int key = first_key(current);
    Score rows[2];
    UNROLL for (int half = 0; half < 2; ++half) {
      const int row = row_in_warp(half);
      rows[half].set(p, {current.real_sequence(p), head_of(row), token_of(row), key, current.shift});
    }
    float unused_slope = 1;
    UNROLL for (int i = 0; i < scores.SIZE; ++i) {
      scores[i] = Score::before_bias(p, WIDENS ? scores[i] * dot_descale : scores[i], unused_slope);
      if (HAS_BIAS) scores[i] = rows[scores.half(i)].after_bias(p, scores[i] * p.unit, scores.column(i), unused_slope);
    }
    const int first_diagonal = token_of(0) + current.shift - key;
    const bool is_clear = first_diagonal + p.tile_tokens <= p.left && first_diagonal + p.right >= WARP_KEYS - 1;
    if (is_clear && key + WARP_KEYS <= current.end) return;
    UNROLL for (int half = 0; half < 2; ++half) {
      const int diagonal = token_of(row_in_warp(half)) + current.shift - key;
      hide_outside(scores, half, diagonal - p.left, min(diagonal + p.right + 1, current.end - key));
    }
  }

  // Of 16 keys. Transposing float8 in pairs gives 16 columns of `out` as the even ones, then the odd ones.
  DEVICE void add_values(const u32* weights, const Stage& stage, int key) {
    UNROLL for (int k = 0; k < VALUE_LOADS; ++k) {
      u32 x[4];
      stage.values.read16<true>(x, key, k);
      UNROLL for (int i = 0; i < 2; ++i) {
        if (WIDENS) {
          u32 even[2], odd[2];
          UNROLL for (int j = 0; j < 2; ++j) widen_four(__byte_perm(x[2 * i + j], 0, 0x3120), even[j], odd[j]);
          mma(out, 4 * k + 2 * i, weights, even[0], even[1]);
          mma(out, 4 * k + 2 * i + 1, weights, odd[0], odd[1]);
        } else {
          mma(out, 2 * k + i, weights, x[2 * i], x[2 * i + 1]);
        }
      }
    }
  }

  DEVICE void share_result(bool has_sink) {
    SoftmaxState states[2] = {{-INF, 1}, {-INF, 1}};
    UNROLL for (int half = 0; half < 2; ++half)
      if (has_sink) states[half].top = load(p.sinks, 0, head_of(row_in_warp(half)));
    float factor[2], share[2];
    softmax.finish(p, states, factor, share);
    UNROLL for (int half = 0; half < 2; ++half) {
      const int row = warp * BLOCK_Q + row_in_warp(half);
      if (WIDENS) factor[half] *= load_descale(p.value_descale, current.real_sequence(p), head_kv);
      if (row_in_warp(half) >= rows_within(current.q.len)) continue;
      shared.states[row] = states[half];
      UNROLL for (int i = 2 * half; i < out.SIZE; i += 8) {
        const float a = out[i] * factor[half], b = out[i + 1] * factor[half];
        const float c = out[i + 4] * factor[half], d = out[i + 5] * factor[half];
        float* const columns = shared.results[row] + 2 * (i - 2 * half);
        if (WIDENS) *reinterpret_cast<float4*>(columns + 2 * first_column()) = {a, c, b, d};
        else *reinterpret_cast<float2*>(columns + first_column()) = {a, b};
        if (!WIDENS) *reinterpret_cast<float2*>(columns + 8 + first_column()) = {c, d};
      }
    }
  }

  // A team has partial results of two tiles at most: one that it began, and one that it went on with.
  DEVICE u32 partial_row(u32 team, bool began, int row) const {
    return ((team * 2 + began) * p.heads_kv + head_kv) * BLOCK_Q + row;
  }

  DEVICE void end_tile() {
    const u32 first_step = current.step - current.block;
    const u32 first_team = first_step / stretch.each;
    const int teams = (first_step + current.blocks - 1) / stretch.each + 1 - first_team;
    const int live = rows_within(current.q.len), written = rows_within(current.q.span);
    share_result(p.sinks.data && team == first_team && rank == 0);
    __syncthreads();
    for_own_columns(written, [&](int row, int column) {
      const auto row_of = [&](int part) { return (warp + (part - rank) * p.block_heads) * BLOCK_Q + row; };
      const int parts = row < live ? warps_in_tile(p) : 0;
      const Average<4> average(p, shared.states, shared.results[0], RESULT_STRIDE, column, parts, row_of);
      if (teams == 1) store(average, row, column);
      else average.store_as_part(p, partial_row(team, team == first_team, row));
    });
    __syncthreads();
    if (teams == 1 || !is_last_team(first_team, teams)) return;
    for_own_columns(written, [&](int row, int column) {
      const auto row_of = [&](int part) { return partial_row(first_team + part, part == 0, row); };
      store(Average<8>(p, p.softmax_states, p.partial_out, p.dim_v, column, teams, row_of), row, column);
    });
  }

  // The threads of a head share its rows, four columns at a time.
  template <class Visit>
  DEVICE void for_own_columns(int rows, const Visit& visit) const {
    _Pragma("unroll 1") for (int at = 4 * (32 * rank + lane_id()); at < rows * DIM_V; at += 128 * warps_in_tile(p))
      visit(u32(at) / DIM_V, u32(at) % DIM_V);
  }

  // The last to count itself puts the count back to zero.
  DEVICE bool is_last_team(u32 first_team, int teams) {
    if (threadIdx.x == 0) {
      u32* const count = p.queue->stream_k_counts + first_team * p.team_blocks + blockIdx.x % p.team_blocks;
      shared.is_last_team = increment_in_order(count, teams - 1) == teams - 1;
    }
    __syncthreads();
    return shared.is_last_team;
  }

  template <int AtOnce>
  DEVICE void store(const Average<AtOnce>& average, int row, int column) const {
    const int token = current.q.start + token_of(row);
    average.store(p, (current.q.first(p.q) + token_of(row)) * p.heads + head_of(row));
    if (p.lse && column == 0) p.lse[(i64(current.q.row) * p.heads + head_of(row)) * p.q.tokens + token] = average.lse();
  }
};

extern "C" __global__ void __launch_bounds__(32 * WARPS, 1) unattn_decode(const __grid_constant__ Params p) {
  extern __shared__ Shared memory[];
  Shared& shared = memory[0];
  const u32 team = blockIdx.x / p.team_blocks, teams = gridDim.x / p.team_blocks;
  const Stretch stretch = IS_DENSE ? dense_stretch(p, team, teams) : shared.finder.find(p, team, teams);
  if (stretch.from < stretch.to) Decoder(p, shared, stretch).run();
}
