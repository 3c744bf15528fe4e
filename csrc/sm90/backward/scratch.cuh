// The kernels before and after the backward pass, and the scratch data that they share with it.
// A block takes one slot, and each of its warps 16 queries.
#pragma once
#include "common/block_list.cuh"
#include "common/grid.cuh"
#include "sm90/backward/key_sums.cuh"
#include "sm90/backward/statistics.cuh"

DEVICE Statistics& statistics_of(const Params& p, u32 slot) {
  return reinterpret_cast<Statistics*>(p.statistics)[slot];
}

// The sum of dq over all keys, for a group of 16 queries. It is kept as the warp's Fragments are: for each
// 8 columns, four floats from each lane.
DEVICE float* dq_sum_of(const Params& p, u32 group) { return p.dq_sums + i64(group) * 16 * DIM; }

DEVICE Rows dq_rows(const Params& p, const Sequence& q, int head, int query) {
  return {(q.first(p.q) + query) * p.heads + head, q.len - query, q.span - query};
}

// The tiles whose loops include the block of queries that begins at `query`.
struct KeyTiles {
  u32 first, count;
};
DEVICE KeyTiles key_tiles_of(const Params& p, int q_len, int kv_len, int query) {
  const int shift = p.bottom_right ? kv_len - q_len : 0;
  const int low = max(query + shift - p.left, 0);
  const int high = min(min(query + BLOCK_Q, q_len) - 1 + shift + p.right, kv_len - 1);
  if (query >= q_len || low > high) return {0, 0};
  return {u32(low) / BLOCK_KV, u32(high) / BLOCK_KV - u32(low) / BLOCK_KV + 1};
}

struct SlotRows {
  u32 slot;
  int head, sequence;
  int row, token;  // this warp's first query, counted in the slot and in its sequence
  Sequence q;
#if HAS_GRID
  BlockBox box;  // `token` and `q` then count the queries box by box
#endif

  // Neighbouring blocks take neighbouring heads, as those are in memory. They start from the end, which the kernel
  // before is likely to have left in L2, and leave there the beginning for the kernel after.
  DEVICE SlotRows(const Params& p) : head(blockIdx.x % p.heads), row(threadIdx.x / 32 * 16) {
    const u32 place = (gridDim.x - 1 - blockIdx.x) / p.heads, batch_row = place / p.slots, in_row = place % p.slots;
    slot = (batch_row * p.heads + head) * p.slots + in_row;
    sequence = p.q.offsets ? search_slots(p, p.q, u32(BLOCK_Q), in_row) : batch_row;
    q = find_sequence(p, p.q, sequence);
    token = (int(in_row) - first_slot(p, q, sequence)) * BLOCK_Q + row;
#if HAS_GRID
    box.find(p, in_row), q.len = q.span = p.slots * BLOCK_Q;
#endif
  }

  // Where this warp's query number i lies in its sequence.
  DEVICE int token_of(const Params& p, int i) const {
#if HAS_GRID
    return box.token(p, row + i);
#else
    return token + i;
#endif
  }

  DEVICE float* unordered_sum(const Params& p) const {
    return dq_sum_of(p, (q.row * p.heads + head) * p.sum_groups + first_sum_group(p, q, 0, sequence) + token / 16);
  }
};

// How many tiles will add to the slot's dQ. For the whole block of threads.
DEVICE u32 count_sharers(const Params& p, const SlotRows& own, int query) {
  const Sequence kv = find_sequence(p, p.kv, own.sequence);
  const KeyTiles tiles = key_tiles_of(p, own.q.len, kv.len, query);
  if (!HAS_LISTS || !p.lists.entries) return tiles.count;
  const u8* listings = listings_of(p, list_unit(p, own.sequence, own.head), query / BLOCK_Q);
  listings += first_listed_tile(p, kv, own.sequence) + tiles.first;
  u32 count = 0;
  for (u32 first = 0; first < tiles.count; first += 2 * BLOCK_Q)
    count += __syncthreads_count(first + threadIdx.x < tiles.count && __ldcg(listings + first + threadIdx.x));
  if (threadIdx.x == 0) p.dq_sharers[own.slot] = count;
  return count;
}

// Returns this warp's part of the sink's gradient.
DEVICE float write_statistics(const Params& p, const SlotRows& own) {
  const Sequence& q = own.q;
  // Eight lanes take a row, four rows at a time. Lane 8 i + j ends up with row i + 4 j.
  const int chunk = lane_id() % 8, first_row = lane_id() / 8;
  const Element* grads = p.grad_out_data + q.row * p.grad_out_strides[0] + own.head * p.grad_out_strides[2];
  float sums[4] = {};
  UNROLL for (int base = 0; base < DIM_V; base += 64) {
    uint4 outs[4] = {}, grad_outs[4] = {};
    UNROLL for (int j = 0; j < 4; ++j) {
      const int token = own.token_of(p, first_row + 4 * j), column = base + 8 * chunk;
      if (token >= q.len || column >= p.dim_v) continue;
      const Element* out = p.out + ((q.first(p.q) + token) * p.heads + own.head) * p.dim_v;
      outs[j] = __ldcs(reinterpret_cast<const uint4*>(out + column));
      grad_outs[j] = *reinterpret_cast<const uint4*>(grads + (q.start + token) * p.grad_out_strides[1] + column);
    }
    UNROLL for (int j = 0; j < 4; ++j) {
      const u32 a[4] = {outs[j].x, outs[j].y, outs[j].z, outs[j].w};
      const u32 b[4] = {grad_outs[j].x, grad_outs[j].y, grad_outs[j].z, grad_outs[j].w};
      UNROLL for (int i = 0; i < 4; ++i) sums[j] += low_of(a[i]) * low_of(b[i]) + high_of(a[i]) * high_of(b[i]);
    }
  }
  float delta = 0, lse = -INF;
  UNROLL for (int j = 0; j < 4; ++j) {
    const float sum = sum_lanes<8>(sums[j]);
    if (chunk == j) delta = sum;
  }
  const int row = first_row + 4 * chunk, token = own.token_of(p, row);
  if (chunk < 4 && token < q.len) {
    const i64 index = (i64(q.row) * p.heads + own.head) * p.q.tokens + q.start + token;
    lse = p.lse[index];
    if (p.grad_lse) delta -= p.grad_lse[index];
  }
  const bool has_weights = lse != -INF;
  if (chunk < 4) statistics_of(p, own.slot).write(p, own.row + row, has_weights ? lse : INF, has_weights ? delta : 0.f);
  return p.sinks.data ? sum_lanes<32>(has_weights ? -fast_exp(load(p.sinks, 0, own.head) - lse) * delta : 0.f) : 0.f;
}

extern "C" __global__ void __launch_bounds__(2 * BLOCK_Q) unattn_prepare_backward(const __grid_constant__ Params p) {
  // The main kernel claims its first tiles before this one has ended, so its queue must be ready when it starts.
  if (blockIdx.x == 0) {
    constexpr int LAUNCHES = COMPUTES_DV ? 1 : 2;  // each has its own
    for (int i = threadIdx.x; i < LAUNCHES * sizeof(Queue) / 4; i += 2 * BLOCK_Q)
      reinterpret_cast<volatile u32*>(p.queue)[i] = 0;
    __threadfence();
    __syncthreads();
  }
  allow_next_kernel();
  if (p.key_sums) zero_key_sums(p);
  const SlotRows own(p);
  const Sequence& q = own.q;
  const int query = own.token - own.row;
  const float grad_sink = query < q.len ? write_statistics(p, own) : 0.f;
  const i64 part = i64(own.head) * (gridDim.x / p.heads) + blockIdx.x / p.heads;
  if (p.sinks.data && lane_id() == 0) p.grad_sinks[part * (BLOCK_Q / 16) + own.row / 16] = grad_sink;

  // The main kernel waits only for this one, which so must not end before the lists are ready.
  if (HAS_LISTS && p.lists.entries) wait_for_previous_kernel();
  if (p.dq_order == UNORDERED) {
    float4* sum = reinterpret_cast<float4*>(own.unordered_sum(p));
    UNROLL for (int i = 0; i < DIM / 8; ++i)
      if (own.token < q.len) sum[32 * i + lane_id()] = {0, 0, 0, 0};
    return;
  }
  if (threadIdx.x == 0) p.dq_semaphores[own.slot] = {};
  if (count_sharers(p, own, query) > 0) return;
  const Rows rows = dq_rows(p, q, own.head, own.token);
  for (int row = 0; row < min(rows.written, 16); ++row)
    if (8 * lane_id() < p.dim) reinterpret_cast<uint4*>(Shape{p.heads, p.dim}.find(p.dq, rows, row))[lane_id()] = {};
}

extern "C" __global__ void __launch_bounds__(2 * BLOCK_Q) unattn_finish_backward(const __grid_constant__ Params p) {
  __shared__ Staging staging[BLOCK_Q / 16];
  const SlotRows own(p);
  const Sequence& q = own.q;
  wait_for_previous_kernel();
  if (own.token >= q.span) return;
  Fragment<DIM> dq;
  const float4* sum = reinterpret_cast<const float4*>(own.unordered_sum(p));
  UNROLL for (int i = 0; i < DIM / 8; ++i) {
    const float4 x = own.token < q.len && 8 * i < p.dim ? __ldcs(sum + 32 * i + lane_id()) : float4{0, 0, 0, 0};
    dq[4 * i] = x.x, dq[4 * i + 1] = x.y, dq[4 * i + 2] = x.z, dq[4 * i + 3] = x.w;
  }
  Staging& own_staging = staging[threadIdx.x / 32];
#if HAS_GRID
  const i64 origin = dq_rows(p, q, own.head, 0).origin;
  own.box.store(p, p.dq, {p.heads, p.dim}, origin, own.row, dq, {p.scale, p.scale}, own_staging);
#else
  store_rows(p.dq, {p.heads, p.dim}, dq_rows(p, q, own.head, own.token), 0, dq, {p.scale, p.scale}, own_staging);
#endif
}
