// For your own kernels: the peers' arrays of a window, signals, a barrier and the abort check.
//
// Take an `elastic::Window` by value, and pass `window.handle` for it. When a wait returns false,
// the generation has failed and the host knows why: return from the kernel. Blocks that wait for
// each other must all be running at once.
#pragma once

#include "faults.cuh"

namespace elastic {

class Window {
 public:
  __device__ u32 rank() const { return handle_.rank; }

  __device__ u32 size() const { return handle_.size; }

  // That rank's array, to read and to write.
  template <class T>
  __device__ T* array(u32 rank) const {
    return reinterpret_cast<T*>(handle_.arrays[rank]);
  }

  // Call it from one thread. Whoever takes the signal sees this thread's earlier writes, and those
  // that a __syncthreads() has ordered before it. Each channel, from 0 to kSignalChannels - 1, has
  // its own count.
  __device__ void signal(u32 rank, u32 channel = 0) const {
    add_release(&handle_.signals[rank]->arrived[channel][handle_.rank], 1);
  }

  // Takes one signal of that rank. Only one thread at a time may wait on each channel.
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

  // Call it from all threads of a block that has at least size() of them along x. It waits for the
  // block of each rank that names the same channel, and afterwards sees what those wrote before.
  __device__ bool barrier(u32 channel) const {
    __syncthreads();
    bool met = true;
    if (threadIdx.x < size() && threadIdx.y == 0 && threadIdx.z == 0) {
      signal(threadIdx.x, kSignalChannels + channel);
      met = wait_signal(threadIdx.x, kSignalChannels + channel);
    }
    return __syncthreads_and(met);
  }

  // Whether the window's generation is over. It reads host memory, which takes 1 to 2 us.
  __device__ bool aborted() const {
    if (load_relaxed(&handle_.rank_state->failed)) return true;
    if (load_relaxed(&handle_.rank_state->first_epoch) != handle_.epoch) {
      return !fail(kStaleWindow, 0);
    }
    return load_relaxed(&handle_.status->revoked) && !fail(kRevoked, 0);
  }

 private:
  __device__ bool fail(Fault fault, u32 rank) const {
    return report(*handle_.rank_state, *handle_.status, fault, handle_.call_number, rank);
  }

  WindowHandle handle_;
};

}  // namespace elastic
