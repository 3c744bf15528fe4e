// What a kernel is told: switches when it is compiled, and Params when it is launched.
// unattn/kernels/hopper/params.py provides both.
#pragma once
#include "mass.cuh"
#include "order.cuh"
#include "ptx/tma.cuh"

enum MaskKind { NO_MASK, KEY_MASK, FULL_MASK };
enum DqOrder { FREELY, RELAY, STRICT_RELAY };  // see backward_dq.cuh
using MaskElement = MASK_ELEMENT;

// With a bias, scores are scaled before the softmax. Without, the scale is folded into the exponent.
constexpr bool HAS_BIAS = HAS_ALIBI || MASK != NO_MASK;
constexpr int CONSUMER_WARPS = 4 * CONSUMERS;
constexpr int THREADS = 128 * (1 + CONSUMERS);
constexpr int PRODUCER_REGISTERS = 65536 / THREADS / 8 * 8 * (1 + CONSUMERS) - CONSUMERS * CONSUMER_REGISTERS;
constexpr int LOOKAHEAD = 2;  // blocks still to load when the next tile is claimed

struct Side {
  const int* offsets;  // null unless packed
  const int* lens;     // null if each sequence fills its place
  int tokens;          // in a batch row, or in a page
  int limit;           // no length is taken to be above this
};

// A map of [batch, tokens, heads, dim] that can be clipped at any token; see clipped_corner.
struct TokenMap {
  TensorMap map;
  int row_step, token_step;  // along its sliding axis
};

// Of the tiles in a relay, how many have taken a place and how many have delivered.
struct alignas(8) Line {
  u32 placed, done;
};

// Counts, which a kernel puts back to zero.
struct Queue {
  u32 claims, finished;  // of tiles, and of blocks
  u32 handovers[MOST_CUTS];
};

// A factor for each sequence and KV head.
struct Descale {
  const float* data;  // null for 1
  i64 sequence_stride, head_stride;

  DEVICE float at(int sequence, int head) const {
    return data ? data[sequence * sequence_stride + head * head_stride] : 1.f;
  }
};

struct Params {
  TokenMap query, key, value, grad_out;
  TensorMap mask;

  Side q, kv;
  const int* page_table;
  const float* slopes;
  const MaskElement* key_mask;
  i64 mask_strides[3];  // sequence, head, key; for a full mask, 1, or 0 if the axis is broadcast

  Element* out;  // contiguous, like every result
  float* lse;    // may be null in the forward pass
  Queue* queue;  // null if there is a block for every tile
  const float* sinks;
  float* max_logit;
  float* partial_out;  // [splits, batch, tokens, heads, dim], if the keys are split
  Mass* masses;        // of those rows; or [cuts, BLOCK_Q], of the openings
  Descale query_descale, key_descale, value_descale;

  const Element* grad_out_data;
  i64 grad_out_strides[3];
  const float* grad_lse;
  float* statistics;   // a Statistics for each slot
  float* dq_sums;      // BLOCK_Q x DIM for each slot
  Line* dq_lines;      // one for each slot
  Element* dq;
  void *dk, *dv;       // float sums if several tiles share keys
  float* grad_sinks;   // [heads, parts], to be summed

  int sequences, batch, heads, heads_kv, dim, dim_v;
  int left, right;  // of the band; an unbounded side is longer than any sequence
  int bottom_right;
  int pack;             // query heads in one tile
  int pack_reciprocal;  // 2^16 / pack, rounded up
  int pack_outermost;   // in the walk of a backward tile
  int staggers;         // each backward tile of a head begins its walk at another block
  DqOrder dq_order;
  int slots;            // see first_slot
  int pages;            // in the cache
  int table_width;      // pages for each sequence
  int box_tokens;       // keys in one copy from a page
  float scale;
  float unit;  // a score is this times the dot product, or times its tanh: the scale, or the softcap
  float scale_over_cap;
  float exponent_scale;  // log2(e), times `unit` unless there is a bias

  Divisor group;         // query heads for each KV head
  Divisor tile_tokens;   // queries of a forward tile, keys of a backward one
  Divisor splits;        // tiles that share the other side's tokens
  Divisor sum_heads;     // if not 0, dq_sums has room for this many heads of a sequence, and is reused
  Divisor cuts;          // see handover.cuh
  Divisor ranks;         // tiles for each pack of heads, in a batch row
  Divisor inner;         // packs in a sequence; or sequences, if heads are outermost
  Order<Divisor> order;  // of a batch of rows
  u32 tiles, first_cut;  // likewise
  u32 packs;
  u32 final_tiles;      // about this many are in the final section of a packed sequence
  int heads_outermost;  // in the queue, so that sequences share a bias while it is in L2
};
static_assert(sizeof(Params) == PARAMS_BYTES, "params.py packs another layout");
