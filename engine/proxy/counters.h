// The page of pinned memory through which a GPU and the engine hand each other the rounds of calls.
// It serves one generation, and one call at a time. kernels/pipeline.cu has the same layout.
#pragma once

#include <array>
#include <atomic>

#include "base/os.h"
#include "proxy/schedule.h"

namespace elastic {

class Counters {
 public:
  // The GPU waits until the two halves, as one number, have reached a count. They are written
  // apart, so that nothing undoes a release.
  struct alignas(64) Gate {
    std::atomic<uint32_t> count, released;
  };

  struct Page {
    Gate gates[Schedule::kStepsMax];  // How many rounds of each step may run.
    // How many have run, by each of a resident kernel's blocks or else by the stream.
    std::atomic<uint32_t> done[Schedule::kStepsMax][Schedule::kBlocksMax];
    // A stream that reaches a call writes the call's token here, and waits at `start`. The engine
    // clears the counts and opens that gate, which the stream shuts at the end of the call.
    alignas(64) std::atomic<uint64_t> turn;
    Gate start;
    // Where a resident kernel reports that it has given up, as the GPU sees them.
    uint64_t rank_state, status;
    // The ticket of the last call that its stream has left. A graph's calls have none.
    alignas(64) std::atomic<uint64_t> left;
    // The token of the last call whose output the engine knows to be right, or kReleased.
    alignas(64) std::atomic<uint64_t> verified;
  };
  static constexpr uint64_t kReleased = uint64_t{1} << 62;
  static constexpr size_t kBytes = 4096;
  static_assert(sizeof(Page) <= kBytes);

  // That is `fault` in the status page of this rank's other kernels, if it has any.
  explicit Counters(const std::atomic<uint64_t>* kernel_fault) : kernel_fault_(kernel_fault) {}

  bool has_kernel_failed() const { return kernel_fault_ && *kernel_fault_; }

  Page& page() const { return *reinterpret_cast<Page*>(memory_.data()); }

  // Ends every wait of the GPU's, now and later.
  void release() const {
    page().start.released = 1;
    page().verified = kReleased;
    for (Gate& gate : page().gates) gate.released = 1;
  }

  bool is_taken = false;                      // For the driving thread.
  std::atomic<bool> calls_overlapped{false};  // They then stand still, until Python says why.
  std::atomic<int> replays_pending{0};

 private:
  const std::atomic<uint64_t>* const kernel_fault_;
  const Mapping memory_{Descriptor::shared_memory("elastic-comm-counters", kBytes).fd(),
                        Mapping::kWritable, kBytes};
};

}  // namespace elastic
