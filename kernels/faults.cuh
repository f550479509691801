// How a kernel reports a fault.
#pragma once

#include "abi.cuh"

namespace elastic {

// This takes about 100 us. Reading host memory more often would congest PCIe.
constexpr u32 kPollsBetweenChecks = 128;
// Set in a flag if the channel gave up during a zero-copy call, so its arrays may have changed.
constexpr u64 kInvalidated = u64{1} << 63;

// Where the host has run ahead, the work behind a failed kernel would use its undefined output, and
// only a trap keeps queued work from running. It must not cut short the report of the fault. While
// that is missing, the thread that is writing it has yet to come here.
__device__ __forceinline__ void halt_if_asked(Status& status) {
  if (!load_relaxed(&status.halts) || !load_acquire(&status.fault)) return;
  store_relaxed(&status.has_halted, u64{1});
  fence_system();
  trap();
}

// For a revocation that no kernel has reported, and none will.
__device__ __forceinline__ void halt_as_revoked(Status& status) {
  if (!load_relaxed(&status.halts)) return;
  if (!load_relaxed(&status.fault)) store_release(&status.fault, kRevoked);
  halt_if_asked(status);
}

// For a kernel that finds `RankState::failed` set. A failed `recv` sets its upper half by a copy.
__device__ __forceinline__ void halt_after(u32 failed, Status& status) {
  failed >> 16 ? halt_as_revoked(status) : halt_if_asked(status);
}

// Fails the epoch, and tells the host of its first fault. It always returns false, so that it can
// end a condition.
__device__ __forceinline__ bool report(RankState& rank_state, Status& status, Fault fault,
                                       u64 call_number, u32 rank) {
  if (atomicExch(&rank_state.failed, 1) == 0) {
    store_relaxed(&status.fault_call_number, call_number);
    store_relaxed(&status.fault_rank, rank);
    // Release: the host reads the details once it sees the fault.
    store_release(&status.fault, fault);
  }
  halt_if_asked(status);
  return false;
}

}  // namespace elastic
