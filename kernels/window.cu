// A window's signals, as the host queues them. One thread runs each.
#include "window.cuh"

using namespace elastic;

// After a failed wait the stream runs on with data that never came, and must not vouch for it.
extern "C" __global__ void elastic_comm_window_signal(const __grid_constant__ Window window,
                                                      u64 rank, u64 channel) {
  if (!window.aborted()) window.signal(rank, channel);
}

extern "C" __global__ void elastic_comm_window_wait(const __grid_constant__ Window window, u64 rank,
                                                    u64 channel) {
  window.wait_signal(rank, channel);
}
