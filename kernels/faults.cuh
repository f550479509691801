// How a kernel gives up.
#pragma once

#include "abi.cuh"

namespace elastic {

// About 100 us. Looking at the host's memory more often would crowd PCIe.
constexpr u32 kPollsBetweenChecks = 128;
// In a flag: the lane gave up while its arrays were lent, so they may have changed since.
constexpr u64 kInvalidated = u64{1} << 63;

__device__ __forceinline__ u32 epoch_in(u64 flag) { return (flag & ~kInvalidated) >> 32; }

// Fails the epoch, and tells the host of its first fault. Always false, to end a condition with.
__device__ __forceinline__ bool report(RankState& rank_state, Status& status, Fault fault,
                                       u64 call_number, u32 rank) {
  if (atomicExch(&rank_state.failed, 1) == 0) {
    store_relaxed(&status.fault_call_number, call_number);
    store_relaxed(&status.fault_rank, rank);
    // Release: the host reads the details once it sees the fault.
    store_release(&status.fault, fault);
  }
  return false;
}

}  // namespace elastic
