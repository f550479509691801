// Runs operations. This is the progress engine. One thread at a time, the driving thread, advances
// all operations: a caller that waits, or else the driver's own thread.
#pragma once

#include <algorithm>
#include <condition_variable>
#include <deque>
#include <thread>

#include "base/backoff.h"
#include "core/operation.h"

namespace elastic {

class Driver {
 public:
  Driver(std::shared_ptr<Segment> segment, std::shared_ptr<Events> events);
  ~Driver();

  // Queues an operation. Nothing runs it until `wait` or `start` is called.
  void submit(std::shared_ptr<Operation> operation);
  void start();
  // In place of `submit`, for an operation that may well end within microseconds. Unless others
  // are under way, it runs it for that long. If that was not enough, it must still be submitted.
  bool try_to_finish(Operation& operation);
  // Says whether the operation ended by then. If not, it goes on in the background.
  bool wait(const Operation& operation, Clock::time_point until);
  // Returns once no operation of a stopped generation runs, and its links can serve the next one.
  // Unless the arena is reused, peers can still take the last slices from it.
  void end_generation(Generation& generation, bool reuse_arena);
  // The ranks of the group from which a message has begun to arrive that no recv has asked for.
  std::vector<int> probe(const RankGroup& group);
  // That of the background thread.
  pthread_t native_thread() { return thread_.native_handle(); }
  void stop();
  // After `stop`, frees the segment and the operations' scratch memory.
  void release();

  struct Waiting {
    std::shared_ptr<const RankGroup> group;
    Call call;
    int peer;

    bool involves(const Generation& generation, int rank) const {
      if (group->generation.get() != &generation) return false;
      return peer < 0 ? std::ranges::count(group->members, rank) > 0 : peer == rank;
    }
  };
  // The calls that were blocked when the driver last slept.
  std::vector<Waiting> waiting() const;

 private:
  // Its first operation runs, and the others wait their turn.
  using Lane = std::deque<std::shared_ptr<Operation>>;

  // Interrupts the driving thread, and makes the calling thread the driving one for its lifetime.
  class ExclusiveAccess;

  void work_in_background();
  void drive_unlocked(std::unique_lock<std::mutex>& lock, const Operation* awaited,
                      Clock::time_point until);
  void drive(const Operation* awaited, Clock::time_point until);
  void admit();
  void admit_locked();
  bool pass();
  bool advance(Operation& operation);
  void finish_first(Lane& lane, Operation::State state);
  void finish_received();
  void fail_stopped();
  Backoff::Contention contention();
  void leave_shared_core(const Generation& generation);
  // Says whether anything moved, in which case it did not sleep after all.
  bool sleep(Clock::time_point until);

  const std::shared_ptr<Segment> segment_;
  const std::shared_ptr<Events> events_;

  mutable std::mutex mutex_;
  std::condition_variable turn_, work_;
  std::vector<std::shared_ptr<Operation>> submitted_;
  std::atomic<bool> has_submitted_{false};
  std::atomic<int> waiters_{0};
  std::atomic<int> wanted_{0};  // How many threads wait for an ExclusiveAccess.
  bool driving_ = false;
  bool stopping_ = false;
  std::vector<Waiting> waiting_;

  // For the driving thread only. Lanes beyond `busy_lanes_` are empty, and kept for their memory.
  std::vector<Lane> lanes_;
  size_t busy_lanes_ = 0;
  std::vector<std::unique_ptr<Operation::Memory>> spare_memory_;
  std::vector<pollfd> poll_fds_;
  Backoff backoff_;
  Clock::time_point next_core_check_{};
  uint32_t sleeps_ = 0;
  bool shares_core_ = false;  // In the last wait, with a peer that it needed.

  std::thread thread_;
};

}  // namespace elastic
