// A window on the device: its signals and the abort check. When a wait returns false, the
// generation has failed and the host knows why.
#pragma once

#include "faults.cuh"

namespace elastic {

class Window {
 public:
  // For one thread. Whoever takes the signal sees this thread's earlier writes, and those that a
  // __syncthreads() has ordered before it. Channels, below kChannels, count separately.
  __device__ void signal(u32 rank, u32 channel = 0) const {
    add_release(&handle_.signals[rank]->arrived[channel][handle_.rank], 1);
  }

  // For one thread at a time on each channel. Takes one signal of that rank.
  __device__ bool wait_signal(u32 rank, u32 channel = 0) const {
    Signals& own = *handle_.signals[handle_.rank];
    const u32 taken = load_relaxed(&own.taken[channel][rank]);
    i64 start = 0;
    for (u32 polls = 1; load_relaxed(&own.arrived[channel][rank]) == taken; ++polls) {
      if (polls % kPollsBetweenChecks != 0) continue;
      if (start == 0) start = nanoseconds();
      if (aborted()) return false;
      if (nanoseconds() - start >= handle_.timeout_nanoseconds) return fail(kTimeout, rank);
    }
    // Pairs with the release in signal().
    fence_acquire();
    store_relaxed(&own.taken[channel][rank], taken + 1);
    return true;
  }

  // Whether the window's generation is over. It asks the host, which takes a microsecond or two.
  __device__ bool aborted() const {
    if (load_relaxed(&handle_.control->failed)) return true;
    if (epoch_in(load_relaxed(&handle_.control->lanes[0].flag)) != handle_.epoch) {
      return !fail(kStaleWindow, 0);
    }
    return load_relaxed(&handle_.status->revoked) && !fail(kRevoked, 0);
  }

 private:
  __device__ bool fail(Fault fault, u32 rank) const {
    return report(*handle_.control, *handle_.status, fault, handle_.call_number, rank);
  }

  WindowHandle handle_;
};

}  // namespace elastic
