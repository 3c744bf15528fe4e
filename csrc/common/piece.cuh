// What common/balance.cuh tells the forward kernel and the combine kernel.
//
// Partial results lie in [partials, heads, dim]. The prefix's come first, as [splits, all tokens].
#pragma once
#include "common/params.cuh"

// Loops are split at multiples of this many keys. Under batch invariance they are split at every multiple, and the
// parts are folded in order, be it by one block or by the combine kernel.
constexpr int SPLIT_UNIT = IS_INVARIANT ? INVARIANT_SPLIT_KEYS / BLOCK_KV * BLOCK_KV : BLOCK_KV;
constexpr bool FOLDS_SPLITS = IS_INVARIANT && BALANCES;
constexpr int PREFIX_SPLIT = -1;

// A tile for each pack of heads.
struct alignas(16) Piece {
  int sequence, position;  // the latter counts tiles of queries
  int split;               // PREFIX_SPLIT for the prefix, whose queries are all tokens and whose pages are `sequence`'s
  int partial;             // of the sequence's first token; negative if its result is final
  int keys_from, keys_to;
};

// A token whose result is in parts.
struct alignas(8) Merge {
  int token, sequence;
  int partial, stride, splits;
  int prefix_splits;

  // From L2, since a kernel that is launched early may find an older call's in L1.
  DEVICE Merge read() const {
    const int2* const words = reinterpret_cast<const int2*>(this);
    const int2 a = __ldcg(words), b = __ldcg(words + 1), c = __ldcg(words + 2);
    return {a.x, a.y, b.x, b.y, c.x, c.y};
  }
};

struct BalanceCounts {
  u32 pieces, merges;
};
