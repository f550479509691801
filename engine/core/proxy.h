// Proxy calls. As NCCL's proxy does, the engine moves a GPU's data over the network, with no help
// from Python.
//
// A call runs in rounds. The stream fills a send buffer and advances the counter `ready`. The
// engine runs the plan from that buffer into a receive buffer and advances `done`, for which the
// stream waits before it copies the result out. Both count tickets: one for each round, and one for
// the end of the call.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <memory>
#include <mutex>
#include <vector>

#include "core/plan.h"
#include "telemetry/recorder.h"
#include "transport/rdma/device_region.h"
#include "transport/segment.h"

namespace elastic {

constexpr size_t kStripesMax = 16;  // See core/stripe_pool.h.

// Pinned memory, laid out as in elastic_comm/cuda/internode/staging_buffers.py. Calls use it one
// after the other.
struct StagingBuffers {
  static constexpr size_t kReadyOffset = 0, kDoneOffset = 128, kFirstOffset = 4096;

  std::shared_ptr<Region> region;
  size_t depth, buffer_bytes;
  std::shared_ptr<const DeviceRegion> device{};  // Send buffers on the GPU, for GPUDirect.
  // A stripe's thread holds its mutex while it checks that the generation runs and then moves
  // bytes.
  mutable std::array<std::mutex, kStripesMax> in_use{};

  std::atomic_ref<uint64_t> word(size_t offset) const {
    return std::atomic_ref(*reinterpret_cast<uint64_t*>(region->memory.data() + offset));
  }
  std::byte* send_buffer(uint64_t round) const { return buffer(round % depth); }
  std::byte* recv_buffer(uint64_t round) const { return buffer(depth + round % depth); }
  size_t device_buffer_bytes() const { return device ? device->bytes / depth : 0; }
  std::byte* device_send_buffer(uint64_t round) const {
    return device->data + round % depth * device_buffer_bytes();
  }

 private:
  std::byte* buffer(size_t index) const {
    return region->memory.data() + kFirstOffset + index * buffer_bytes;
  }
};

// The engine's part of a proxy call. A staging buffer holds one round's pieces of its parts,
// without gaps.
struct Rounds {
  std::shared_ptr<const Plan> plan;
  // A barrier among the ranks whose kernels work together. It runs before the first round, so that
  // each of them can act for all, and after the last, so that none succeeds with the data of one
  // that failed.
  std::shared_ptr<const Plan> barrier;
  uint64_t count;
  size_t stripes;
  std::vector<uint64_t> part_bytes, piece_bytes;  // By part. The last pieces may be shorter.
  std::vector<bool> on_device;  // By part: its input is at the same offset of a GPU send buffer.
  bool in_place = false;        // The output replaces the input in the send buffer.
  uint32_t input_weight = 1;    // How many ranks' inputs the kernels have reduced into this one's.

  size_t bytes_of(size_t part, uint64_t round) const {
    const uint64_t before = std::min(round * piece_bytes[part], part_bytes[part]);
    return std::min(part_bytes[part] - before, piece_bytes[part]);
  }
};

// The state of one proxy call, which all its stripes share.
struct ProxyOp {
  struct Stripe {
    std::atomic<uint64_t> rounds_done{0};
    std::atomic<int> awaited{-1};  // The rank that last held it up.
    Traffic traffic;
  };

  const std::shared_ptr<const StagingBuffers> staging;
  const std::shared_ptr<const Rounds> rounds;
  const uint64_t first_ticket;
  uint64_t* const
      fault;  // May be null. It is not 0 once a kernel that uses the buffers has failed.
  const bool overlapped;  // For the recorder: the caller's computation overlaps the call.
  std::array<Stripe, kStripesMax> stripes{};

  // Whether the stream has filled that round's send buffer. For the round after the last, whether
  // it has reached the end of the call.
  bool is_ready(uint64_t round) const {
    // A kernel reports its failure before it ends, and so before the ticket.
    return staging->word(StagingBuffers::kReadyOffset).load(std::memory_order_acquire) >=
               first_ticket + round &&
           !(fault && std::atomic_ref(*fault).load(std::memory_order_acquire));
  }

  void end_round(size_t stripe) {
    uint64_t done = ++stripes[stripe].rounds_done;
    for (size_t i = 0; i < rounds->stripes; ++i)
      done = std::min<uint64_t>(done, stripes[i].rounds_done);
    if (done) release(done - 1);
  }

  // For when the call has succeeded, or its generation has stopped. The stream then goes on to
  // overwrite the staging buffers, so first the stripes of every call must have stopped using them.
  void end(bool failed) const {
    for (size_t i = 1; failed && i < kStripesMax; ++i) std::lock_guard lock(staging->in_use[i]);
    release(rounds->count);
  }

 private:
  // Lets the stream go past that round. The calls of a failed generation end in any order.
  void release(uint64_t round) const {
    const auto done = staging->word(StagingBuffers::kDoneOffset);
    uint64_t seen = done.load();
    while (seen < first_ticket + round && !done.compare_exchange_weak(seen, first_ticket + round)) {
    }
  }
};

}  // namespace elastic
