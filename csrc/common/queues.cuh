// A queue for each stream, for the host to pass as Params::queue. Here they need neither allocating nor zeroing.
#pragma once
#include "common/params.cuh"

extern "C" {
__device__ Queue unattn_queues[QUEUES];
}
