// The tensor memory accelerator (TMA). One thread issues each copy.
#pragma once
#include "ptx/sync.cuh"

struct alignas(64) TensorMap {
  u64 address, layout[15];
};

// The corner of a box in a 5-D tensor map, fastest axis first.
struct Corner {
  int at[5];
};

DEVICE void prefetch_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map)); }

DEVICE void load_box(void* target, const TensorMap& map, const Corner& c, Barrier& arrived) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%3, %4, %5, %6, %7}], [%2];" ::"r"(shared_address(target)),
      "l"(&map), "r"(shared_address(&arrived)), "r"(c.at[0]), "r"(c.at[1]), "r"(c.at[2]), "r"(c.at[3]), "r"(c.at[4])
      : "memory");
}

DEVICE void prefetch_box(const TensorMap& map, const Corner& c) {
  asm volatile("cp.async.bulk.prefetch.tensor.5d.L2.global [%0, {%1, %2, %3, %4, %5}];" ::"l"(&map), "r"(c.at[0]),
               "r"(c.at[1]), "r"(c.at[2]), "r"(c.at[3]), "r"(c.at[4]));
}

DEVICE void load_bytes(void* target, const void* source, int bytes, Barrier& arrived) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
                   shared_address(target)),
               "l"(source), "r"(bytes), "r"(shared_address(&arrived))
               : "memory");
}
