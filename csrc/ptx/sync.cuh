// Barriers, and the ring of buffers that a producer and its consumers build from them.
#pragma once
#include "ptx/scalar.cuh"

struct Barrier {
  u64 state;

  DEVICE void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
  }
  DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }
  DEVICE void arrive_as_warp() {
    asm volatile("{ .reg .pred one; elect.sync _|one, 0xffffffff; @one mbarrier.arrive.shared::cta.b64 _, [%0]; }"
                 :
                 : "r"(shared_address(this))
                 : "memory");
  }
  // Counts as this thread's arrival once its calls of copy_async have landed.
  DEVICE void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(this)) : "memory");
  }
  // The phase then completes only once that many bytes have been copied in.
  DEVICE void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes)
                 : "memory");
  }
  // By a whole warp.
  DEVICE void wait(u32 phase) {
    asm volatile(
        "{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra.uni again; }"
        :
        : "r"(shared_address(this)), "r"(phase & 1)
        : "memory");
  }
  // Whether `wait` would return at once.
  DEVICE bool has_completed(u32 phase) {
    u32 done;
    asm volatile("{ .reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                 : "=r"(done)
                 : "r"(shared_address(this)), "r"(phase & 1)
                 : "memory");
    return done;
  }
};

// Item number n of an endless stream lives in slot n % Stages.
template <int Stages>
struct Ring {
  Barrier full[Stages], empty[Stages];

  // A loop that keeps one of these has no division to wait for.
  struct Item {
    u32 slot, lap;

    DEVICE Item(u32 n) : slot(n % Stages), lap(n / Stages) {}
    DEVICE void advance() {
      if (++slot == Stages) slot = 0, ++lap;
    }
  };

  static DEVICE u32 slot(u32 n) { return n % Stages; }
  DEVICE void init(int consumer_warps, int producer_warps = 1) {
    UNROLL for (int i = 0; i < Stages; ++i) full[i].init(producer_warps), empty[i].init(consumer_warps);
  }
  // The producer's warp waits until the slot is free, and gets the barrier that announces the item.
  DEVICE Barrier& acquire(u32 n) {
    empty[slot(n)].wait(n / Stages + 1);
    return full[slot(n)];
  }
  DEVICE Barrier& acquire(u32 n, int bytes) {
    Barrier& arrived = acquire(n);
    if (elect_one()) arrived.arrive_expecting(bytes);
    __syncwarp();
    return arrived;
  }
  DEVICE void wait(Item item) { full[item.slot].wait(item.lap); }
  DEVICE bool holds(Item item) { return full[item.slot].has_completed(item.lap); }
  DEVICE void release(Item item) { empty[item.slot].arrive_as_warp(); }
};

// 16 bytes, or zeros, from global to shared memory.
DEVICE void copy_async(u32 target, const void* source, bool is_wanted) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(target), "l"(source), "r"(16 * is_wanted)
               : "memory");
}

DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int Pending>
DEVICE void wait_for_copy_groups() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}
DEVICE void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Orders this thread's ordinary accesses to shared memory before those of TMA and the tensor cores.
DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// ptxas hoists a wait for the tensor cores above the arithmetic that was meant to overlap them, but not above a
// store. So storing a word that depends on that arithmetic keeps the order.
struct Anchor {
  volatile u32 word;
  DEVICE void after(u32 result) { word = result; }
};

DEVICE void named_barrier_wait(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}
DEVICE void named_barrier_arrive(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

template <int Registers>
DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Registers));
}
template <int Registers>
DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Registers));
}

// A kernel may be launched before the one ahead of it in the stream has finished. It must wait before it reads.
DEVICE void wait_for_previous_kernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
DEVICE void allow_next_kernel() { asm volatile("griddepcontrol.launch_dependents;"); }
