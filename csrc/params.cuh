// What a kernel is told: switches when it is compiled, and Params when it is launched.
// unattn/kernels/hopper/params.py provides both.
#pragma once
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
  u32* queue;    // two zeros, which the kernel restores; null if there is a block for every tile
  const float* sinks;
  float* max_logit;
  float* partial_out;  // [splits, split packs, tokens, pack, ...], if the keys are split
  float* partial_lse;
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
  int tile_tokens;      // queries of a forward tile, keys of a backward one
  int splits;           // tiles that share the other side's tokens
  int final_tiles;      // about this many, at the end of the queue, are sorted longest first
  int interleaved;      // heads whose tiles alternate in the rest of the queue
  int heads_outermost;  // in the queue, so that sequences share a bias while it is in L2
  int pack_outermost;   // in the walk of a backward tile
  DqOrder dq_order;
  int slots;            // see first_slot
  int sum_heads;        // if not 0, dq_sums has room for this many heads of a sequence, and is reused
  int pages;            // in the cache
  int table_width;      // pages for each sequence
  int box_tokens;       // keys in one copy from a page
  float scale;
  float unit;  // a score is this times the dot product, or times its tanh: the scale, or the softcap
  float scale_over_cap;
  float exponent_scale;  // log2(e), times `unit` unless there is a bias
  int whole_units;       // forward, this many packs of heads, counted through the batch, are not split
};
static_assert(sizeof(Params) == PARAMS_BYTES, "params.py packs another layout");

DEVICE u32 split_units(const Params& p) { return u32(p.heads) / p.pack * p.batch - p.whole_units; }
