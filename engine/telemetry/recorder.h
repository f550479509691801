// The flight recorder: the recent calls of one communicator, and its running totals. Any thread may
// use it.
#pragma once

#include <pthread.h>

#include <array>
#include <atomic>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "base/os.h"
#include "protocol/wire.h"

namespace elastic {

inline int64_t nanoseconds_of(Clock::time_point time) {
  return std::chrono::nanoseconds(time.time_since_epoch()).count();
}

// Names a call within its generation. For a collective of the whole group, that is its number.
inline uint64_t id_of(const Call& call) { return uint64_t{call.lane} << 32 | call.number; }

// Adds to a counter that only one thread at a time writes, without a locked instruction.
inline void add_to(std::atomic<uint64_t>& counter, uint64_t amount) {
  counter.store(counter.load(std::memory_order_relaxed) + amount, std::memory_order_relaxed);
}

// The totals of all links of one transport.
struct Traffic {
  std::atomic<uint64_t> sent{0}, received{0}, errors{0};
};

class Recorder {
 public:
  // A call or a step. elastic_comm/core/call_record.py reads these as raw bytes.
  struct Entry {
    enum State : uint8_t { kPending, kDone, kFailed };
    enum Kind : uint8_t { kOnHost, kOnDevice, kStep };

    int64_t began = 0, ended = 0;  // In nanoseconds of this host's monotonic clock.
    uint64_t elements = 0;         // Of a step: its index.
    uint64_t device_nanoseconds = 0;
    uint32_t generation = 0, lane = 0, number = 0;
    int32_t peer = -1;
    uint32_t root = 0, group_size = 0;
    Collective collective{};
    DType dtype{};
    Reduction reduction{};
    uint8_t purpose = 0;
    State state = kDone;
    Kind kind = kOnHost;
    uint16_t unused = 0;
  };
  static_assert(sizeof(Entry) == 64);
  static constexpr size_t kEntries = 2048;
  static constexpr size_t kNoSlot = kEntries;

  struct Total {
    uint64_t calls = 0, nanoseconds = 0, bytes = 0;
    double bus_bytes = 0;
  };
  struct Times {
    int64_t blocked = 0;  // The computing thread, or its stream, waited for a call.
    int64_t hidden = 0;   // A call was in flight, and the computing went on.
  };

  std::atomic<bool> enabled{true};  // Benchmarks switch it off to find its cost.

  // Returns the slot to give to `end`. It stays taken until then.
  size_t begin(uint32_t generation, const Call& call, int peer, size_t group_size, Entry::Kind kind,
               Clock::time_point now);
  // Returns how many nanoseconds have passed since `begin`.
  int64_t end(size_t slot, bool failed, uint64_t bytes);
  void end_on_device(uint32_t generation, uint64_t call_id, uint64_t nanoseconds, bool failed,
                     bool overlapped);
  void end_on_device(size_t slot, uint64_t nanoseconds, bool failed, bool overlapped);

  // The thread that calls this is the one whose waits count from now on.
  void begin_step();
  // Returns the step's length in nanoseconds.
  int64_t end_step(uint32_t generation, uint64_t index, bool committed);
  void note_wait(int64_t nanoseconds) {
    if (pthread_equal(compute_thread_, pthread_self())) add_to(blocked_, nanoseconds);
  }
  // For the computing thread, once all its calls have ended.
  void settle();
  Times times() const;

  // Its address never changes.
  Traffic& traffic(const std::string& transport);
  std::map<std::string, std::array<uint64_t, 3>> traffic() const;
  // By the name of the collective, and whether it ran on the device.
  std::map<std::pair<std::string, bool>, Total> totals() const;
  std::optional<Entry> oldest_pending(uint32_t generation) const;
  // The entries that have been used, in no order.
  std::string entries() const;
  // Frees the entries, and takes no more.
  void release();

 private:
  // The collectives, and then the library's own calls: votes, and all others.
  static constexpr size_t kVotes = kCollectiveCount, kKinds = kVotes + 2;

  size_t free_slot();
  void close(Entry& entry, bool failed, uint64_t bytes, int64_t now);
  void close_on_device(Entry& entry, uint64_t nanoseconds, bool failed, bool overlapped);

  mutable std::mutex mutex_;
  std::vector<Entry> entries_{kEntries};
  size_t next_ = 0, pending_ = 0, pending_on_host_ = 0;
  std::array<std::array<Total, kKinds>, 2> totals_{};
  std::map<std::string, Traffic> traffic_;
  int64_t in_flight_since_ = 0, in_flight_ = 0, step_began_ = 0;
  int64_t last_end_ = 0;
  uint32_t last_lane_ = 0;
  int64_t device_blocked_ = 0, device_hidden_ = 0, device_tail_ = 0;
  std::atomic<pthread_t> compute_thread_{pthread_self()};
  std::atomic<uint64_t> blocked_{0};
};

}  // namespace elastic
