// The memory that a worker shares with the others on its host. Only its owner ever writes to it.
#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "base/copy.h"
#include "base/os.h"
#include "protocol/wire.h"

namespace elastic {

class Registration;

// The first page of a segment, which the peers read.
struct ControlBlock {
  enum Sleep : uint32_t { kAwake, kUntilData, kUntilDataOrRoom, kSleepKinds = 4 };

  // A robust futex: the kernel marks it the moment its holder dies, long before sockets close.
  alignas(128) std::atomic<uint32_t> liveness;
  // In generations up to these, what readers find in the owner's arrays or arena may be garbage.
  alignas(128) std::atomic<uint32_t> arrays_retired;
  std::atomic<uint32_t> arena_retired;
  // The last generation in which the owner let its GPU go on behind a call that had failed.
  std::atomic<uint32_t> gave_up;
  std::atomic<int> core;  // Where the owner last waited.
  // The count of sleeps * kSleepKinds + Sleep. It lets a peer ring only once for each sleep.
  alignas(128) std::atomic<uint32_t> sleep;
};

// A small collective of the whole group, as one rank has made it.
struct alignas(128) Post {
  static constexpr size_t kInputBytesMax = 64 << 10;  // Mirrored in algorithms/plan.py.
  static constexpr size_t kBytesInFirstLine = kLineBytes - sizeof(uint64_t) - sizeof(Call);
  static constexpr uint32_t kRefusal = UINT32_MAX;  // In place of the lane.

  // A tiny input arrives with the stamp, and any other is aligned.
  static size_t offset_of(size_t input_bytes) {
    return input_bytes <= kBytesInFirstLine ? 0 : kBytesInFirstLine;
  }

  std::atomic<uint64_t> stamp;  // The generation << 32 | the count of posts in it, written last.
  Call call;
  std::byte bytes[kBytesInFirstLine + kInputBytesMax];
};

// Odd and even generations have posts of their own, so a rank that is slow can still finish its
// last call when the others have gone on.
struct Mailbox {
  Post posts[2][2];
};

// Symmetric memory: an array that peers read in place.
struct Region {
  Region(uint32_t id, size_t bytes)
      : id(id),
        file(Descriptor::shared_memory("elastic-comm-array", bytes)),
        memory(file.fd(), Mapping::kWritable, bytes) {}

  const uint32_t id;
  Descriptor file;  // Closed once no peer can ask for it.
  const Mapping memory;
  // By RDMA device and offset. For the driving thread only.
  mutable std::map<std::pair<const void*, size_t>, std::shared_ptr<Registration>> pinned;
};

class Segment {
 public:
  static constexpr size_t kGranuleBytes = 4096;
  static constexpr size_t kMailboxOffset = kGranuleBytes;
  static constexpr size_t kArenaOffset =
      (kMailboxOffset + sizeof(Mailbox) + kGranuleBytes - 1) / kGranuleBytes * kGranuleBytes;
  // Untouched pages cost nothing, and first fit keeps the touched ones few.
  static constexpr size_t kArenaBytes = 32 << 20;
  static constexpr size_t kBytes = kArenaOffset + kArenaBytes;
  static constexpr uint32_t kFirstRegion = 2;

  Segment();

  int fd() const { return file_.fd(); }
  ControlBlock& control_block() const { return *reinterpret_cast<ControlBlock*>(memory_.data()); }
  Mailbox& mailbox() const { return *reinterpret_cast<Mailbox*>(memory_.data() + kMailboxOffset); }
  const Doorbell& doorbell() const { return doorbell_; }
  void retire_arrays(uint32_t generation);
  // For the driving thread, once the links are gone. Regions stay mapped for their users.
  void release();

  // The arena holds slices until their readers have taken them. For the driving thread only.
  std::optional<uint64_t> stage(const std::byte* data, size_t bytes, uint32_t readers);
  void unstage(uint64_t offset);
  void retire_arena(uint32_t generation);

  std::shared_ptr<Region> add_region(size_t bytes);
  void remove_region(uint32_t id);
  std::vector<std::shared_ptr<Region>> regions() const;
  const Region* region_of(const std::byte* address) const;

 private:
  static constexpr size_t kGranules = kArenaBytes / kGranuleBytes;
  // Kept at the first granule of each block.
  struct Block {
    uint32_t granules = 0;
    uint32_t readers = 0;
  };

  Descriptor file_;
  Mapping memory_;
  Doorbell doorbell_;
  std::vector<Block> blocks_{kGranules};
  AdaptiveCopier copier_;

  mutable std::mutex regions_mutex_;
  std::vector<std::shared_ptr<Region>> regions_;
  std::atomic<uint32_t> next_region_{kFirstRegion};
};

}  // namespace elastic
