// The kernels for the window signals that the host queues. Each runs as one thread.
#include "window.cuh"

using namespace elastic;

// After a failed wait the stream runs on without its data, so it must not send a signal.
extern "C" __global__ void elastic_comm_window_signal(const __grid_constant__ Window window,
                                                      u64 rank, u64 channel) {
  if (!window.aborted()) window.signal(rank, channel);
}

extern "C" __global__ void elastic_comm_window_wait(const __grid_constant__ Window window, u64 rank,
                                                    u64 channel) {
  window.wait_signal(rank, channel);
}
