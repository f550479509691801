// Queues the GPU's half of a call between hosts. proxy/pipeline.h is the engine's half.
#pragma once

#include "cuda/cuda_driver.h"
#include "proxy/schedule.h"

namespace elastic {

struct PipelineLaunch {
  // An address with this bit is an offset in a non-contiguous array. See kernels/pipeline.cu.
  static constexpr uint64_t kStrided = uint64_t{1} << 62;

  std::vector<uint64_t> bases;  // The address of each area on the GPU.
  uintptr_t counters;           // Likewise.
  uintptr_t function;
  uintptr_t layouts;  // The host's address of the kernel's first parameter.
  // The caller's stream and then the side streams, with an event for each.
  std::vector<cuda::Stream> streams;
  std::vector<cuda::Event> events;
  uint64_t token;
  uint64_t ticket;  // 0 in a graph.
  double timeout;
};

// Whether one kernel's parameters have room for all its steps.
bool fits_one_kernel(const Schedule& schedule);

// Operations are queued in an order in which they could also run one after the other. So streams
// that share a hardware queue only cost overlap.
void queue_pipeline(const Schedule& schedule, const PipelineLaunch& launch);

}  // namespace elastic
