// The kernels for the window calls that the host queues.
#include "window.cuh"

using namespace elastic;

// For a rank on another host. The blocks take pieces in turn.
extern "C" __global__ void __launch_bounds__(kThreads)
    elastic_comm_window_put(const __grid_constant__ Window window, u64 rank, u64 offset,
                            const u8* source, u64 bytes, u64 piece_bytes) {
  for (u64 start = blockIdx.x * piece_bytes; start < bytes; start += gridDim.x * piece_bytes) {
    const u64 piece = bytes - start < piece_bytes ? bytes - start : piece_bytes;
    if (!window.put_block(rank, offset + start, source + start, piece)) return;
  }
}

// After a failed wait the stream runs on without its data, so it must not send a signal. This
// kernel and the next run as one thread.
extern "C" __global__ void elastic_comm_window_signal(const __grid_constant__ Window window,
                                                      u64 rank, u64 channel) {
  if (!window.aborted()) window.signal(rank, channel);
}

extern "C" __global__ void elastic_comm_window_wait(const __grid_constant__ Window window, u64 rank,
                                                    u64 channel) {
  window.wait_signal(rank, channel);
}
