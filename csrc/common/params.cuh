// What a kernel is told: switches when it is compiled, and Params when it is launched.
#pragma once
#include "common/softmax_state.cuh"
#include "common/tile_order.cuh"
#include "ptx/tma.cuh"

enum MaskKind { NO_MASK, KEY_MASK, FULL_MASK };
enum DqOrder { UNORDERED, ARRIVAL_ORDER, KEY_ORDER };  // see sm90/backward/dq.cuh
enum CacheFormat { AS_QUERY, E4M3, E5M2 };             // if WIDENS, the format of keys and values
using MaskElement = MASK_ELEMENT;

// With a bias, scores are scaled before the softmax. Without, the scale is folded into the exponent.
constexpr bool HAS_FLOAT_MASK = MASK != NO_MASK && sizeof(MaskElement) > 1,
               HAS_BOOL_MASK = MASK != NO_MASK && !HAS_FLOAT_MASK;
constexpr bool HAS_BIAS = HAS_ALIBI || HAS_FLOAT_MASK || HAS_SCORE_MOD;
constexpr int CONSUMER_WARPS = 4 * CONSUMERS;
constexpr bool IS_WIDE = OUTPUT_GROUPS > 0;  // see sm90/wide/kernel.cu
constexpr bool IS_DECODING = BLOCK_Q < 64;   // see sm90/decode/kernel.cu
constexpr int WARPGROUPS = 1 + CONSUMERS + (IS_WIDE ? OUTPUT_GROUPS : WIDENS), THREADS = 128 * WARPGROUPS;
constexpr int PRODUCER_REGISTERS =
    (65536 / THREADS / 8 * 8 * WARPGROUPS - CONSUMERS * CONSUMER_REGISTERS) / (1 + WIDENS) / 8 * 8;
constexpr int LOOKAHEAD = HAS_LISTS ? 3 : 2;  // blocks still to load when the next tile is claimed

// Of the tiles that add to one block of dQ, how many have taken a turn and how many are done.
struct alignas(8) DqSemaphore {
  u32 arrived, done;
};

// Counts, which a kernel puts back to zero.
struct Queue {
  u32 claims, finished;  // of tiles, and of blocks
  u32 stream_k_counts[MOST_STREAM_K_TILES];
};

struct Entry;
struct ListHead;
struct Piece;
struct Merge;
struct BalanceCounts;

// Written from unattn/kernels/cuda/sm90/params.py, which says what each field means.
#include "generated/params.cuh"

DEVICE float load(const PerHead& table, int sequence, int head) {
  return table.data[sequence * table.sequence_stride + head * table.head_stride];
}
DEVICE float load_descale(const PerHead& table, int sequence, int head) {
  return table.data ? load(table, sequence, head) : 1.f;
}
