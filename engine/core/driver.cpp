#include "core/driver.h"

#include <sched.h>

#include <algorithm>

#include "base/cores.h"

namespace elastic {
namespace {

using std::chrono::milliseconds;

constexpr milliseconds kSleepMax{20};
constexpr milliseconds kFinishMax{2};
constexpr milliseconds kCoreCheckPeriod{1};
// Small calls end within these, and so never pay for reading the clock. A thread that has its core
// to itself goes on at that rate, since it would see a frame late while it read the clock.
constexpr unsigned kPassesWithoutClock = 16;
constexpr unsigned kLooksAtOnce = 128;
constexpr size_t kWaitingMax = 16;
constexpr size_t kSpareMemoryMax = 4;

}  // namespace

Driver::Driver(std::shared_ptr<Segment> segment, std::shared_ptr<Events> events)
    : segment_(std::move(segment)),
      events_(std::move(events)),
      thread_(start_thread("ec-driver", [this] { work_in_background(); })) {}

Driver::~Driver() { stop(); }

void Driver::stop() {
  {
    std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  work_.notify_all();
  if (thread_.joinable()) thread_.join();
}

void Driver::submit(std::shared_ptr<Operation> operation) {
  std::lock_guard lock(mutex_);
  if (stopping_) return operation->end(Operation::kFailed);
  submitted_.push_back(std::move(operation));
  has_submitted_.store(true, std::memory_order_relaxed);
  if (driving_) segment_->doorbell().ring();
}

void Driver::start() { work_.notify_one(); }

// Holding the mutex keeps all others from driving, at half the cost of taking a turn.
bool Driver::try_to_finish(Operation& operation) {
  std::lock_guard lock(mutex_);
  if (driving_ || wanted_ || stopping_ || busy_lanes_ || !submitted_.empty()) return false;
  const Generation& generation = operation.generation();
  for (unsigned looks = generation.oversubscribed || shares_core_ ? 1 : kLooksAtOnce;
       looks && operation.is_by_mailbox() && !generation.stopped(); --looks) {
    if (!operation.advance()) Backoff::relax();
    if (operation.finished()) {
      operation.end(Operation::kDone);
      return true;
    }
  }
  return false;
}

bool Driver::wait(const Operation& operation, Clock::time_point until) {
  auto ended = [&] { return operation.state != Operation::kPending; };
  std::unique_lock lock(mutex_);
  // An ExclusiveAccess interrupts the driving, which must not cut the wait short.
  do {
    if (driving_ || wanted_) {
      ++waiters_;
      turn_.wait_until(lock, until, [&] { return ended() || !(driving_ || wanted_); });
      --waiters_;
    }
    if (!ended() && !driving_) drive_unlocked(lock, &operation, until);
  } while (!ended() && Clock::now() < until);
  return ended();
}

class Driver::ExclusiveAccess {
 public:
  explicit ExclusiveAccess(Driver& driver) : driver_(driver) {
    std::unique_lock lock(driver.mutex_);
    ++driver.waiters_;
    ++driver.wanted_;
    driver.segment_->doorbell().ring();
    // The driving thread looks at `wanted_` after each pass, and no pass blocks.
    driver.turn_.wait(lock, [&] { return !driver.driving_; });
    --driver.wanted_;
    --driver.waiters_;
    driver.driving_ = true;
  }

  ~ExclusiveAccess() {
    std::lock_guard lock(driver_.mutex_);
    driver_.driving_ = false;
    driver_.waiting_.clear();
    driver_.turn_.notify_all();
    driver_.work_.notify_one();
  }

 private:
  Driver& driver_;
};

void Driver::end_generation(Generation& generation, bool reuse_arena) {
  const ExclusiveAccess exclusive(*this);
  admit();
  fail_stopped();
  for (const auto& link : generation.links()) {
    link->reset(nullptr, -1);
    link->fence();
  }
  generation.detach_links();
  segment_->retire_arrays(generation.number);
  if (reuse_arena) segment_->retire_arena(generation.number);
}

void Driver::release() {
  const ExclusiveAccess exclusive(*this);
  spare_memory_.clear();
  segment_->release();
}

std::vector<int> Driver::probe(const RankGroup& group) {
  const ExclusiveAccess exclusive(*this);
  Generation& generation = *group.generation;
  std::vector<int> senders;
  for (int peer = 0; peer < std::ssize(group.members) && !generation.stopped(); ++peer) {
    const int peer_rank = group.members[peer];
    const uint32_t lane = group.message_lane(peer, group.rank);
    Link* link = generation.link(peer_rank);
    if (link && link->has_early_frame(lane, generation.next_number(lane, peer_rank))) {
      senders.push_back(peer);
    }
  }
  return senders;
}

std::vector<Driver::Waiting> Driver::waiting() const {
  std::lock_guard lock(mutex_);
  return driving_ ? waiting_ : std::vector<Waiting>{};
}

void Driver::work_in_background() {
  std::unique_lock lock(mutex_);
  while (true) {
    if (!driving_ && !wanted_ && (busy_lanes_ || !submitted_.empty())) {
      drive_unlocked(lock, nullptr, Clock::time_point::max());
    } else if (stopping_) {
      return;
    } else {
      work_.wait(lock);
    }
  }
}

void Driver::drive_unlocked(std::unique_lock<std::mutex>& lock, const Operation* awaited,
                            Clock::time_point until) {
  driving_ = true;
  admit_locked();
  lock.unlock();
  drive(awaited, until);
  lock.lock();
  driving_ = false;
  if (!busy_lanes_) waiting_.clear();
  if (waiters_) turn_.notify_all();
  if (busy_lanes_ || !submitted_.empty()) work_.notify_one();
}

void Driver::drive(const Operation* awaited, Clock::time_point until) {
  backoff_.on_progress();
  shares_core_ = false;
  uint64_t next_look = kPassesWithoutClock;
  for (uint64_t passes = 1; !wanted_.load(std::memory_order_relaxed); ++passes) {
    if (has_submitted_.load(std::memory_order_relaxed)) admit();
    const bool moved = pass();
    if (!busy_lanes_ || (awaited && awaited->state != Operation::kPending)) return;
    if (moved) backoff_.on_progress();
    if (moved ? passes < kPassesWithoutClock
              : passes < next_look && !lanes_[0].front()->generation().oversubscribed)
      continue;
    const auto now = Clock::now();
    if (now >= until) return;
    if (moved) continue;
    if (awaited && !awaited->is_proxy() && now >= next_core_check_) {
      next_core_check_ = now + kCoreCheckPeriod;
      leave_shared_core(awaited->generation());
    }
    const Backoff::Contention others = contention();
    shares_core_ |= others == Backoff::kCertain;
    if (others == Backoff::kNone) next_look = passes + kPassesWithoutClock;
    const bool has_slack = std::all_of(lanes_.begin(), lanes_.begin() + busy_lanes_,
                                       [](const Lane& lane) { return lane.front()->has_slack(); });
    if ((has_slack || !backoff_.wait(now, others)) && sleep(std::min(until, now + kSleepMax))) {
      backoff_.on_progress();
    }
  }
}

Backoff::Contention Driver::contention() {
  const Operation& operation = *lanes_[0].front();
  const int core = sched_getcpu();
  std::atomic<int>& published = segment_->control_block().core;
  if (published.load(std::memory_order_relaxed) != core)
    published.store(core, std::memory_order_relaxed);
  const bool oversubscribed = operation.generation().oversubscribed;
  auto contention =
      oversubscribed || operation.links().empty() ? Backoff::kUnknown : Backoff::kNone;
  for (const Link* link : operation.links()) {
    const std::optional<int> theirs = link->peer_core();
    if ((theirs ? *theirs == core : oversubscribed) && operation.waits_for(*link))
      return Backoff::kCertain;
    if (!theirs || theirs == core) contention = Backoff::kUnknown;
  }
  return contention;
}

// Linux tends to wake a thread on its waker's core, and then takes long to part two that are always
// busy. Meanwhile each call of the whole group waits for their context switches.
void Driver::leave_shared_core(const Generation& generation) {
  if (generation.oversubscribed) return;
  std::vector<int> taken;
  for (const auto& link : generation.links()) {
    if (const std::optional<int> theirs = link->peer_core()) taken.push_back(*theirs);
  }
  const int core = sched_getcpu();
  if (!std::ranges::count(taken, core)) return;
  const std::optional<int> free = next_allowed_core(core, taken);
  if (!free) return;
  // Other work may be using that core, and it would not give way as a peer does.
  if (const size_t threads = runnable_threads(); threads < 2 || threads > taken.size() + 1) return;
  // First, or the peer would move as well once it gets this core.
  segment_->control_block().core.store(*free, std::memory_order_relaxed);
  move_to_core(*free);
}

void Driver::admit() {
  std::lock_guard lock(mutex_);
  admit_locked();
}

void Driver::admit_locked() {
  for (auto& operation : submitted_) {
    size_t i = 0;
    while (i < busy_lanes_ && !lanes_[i].front()->shares_lane(*operation)) ++i;
    if (i == busy_lanes_ && busy_lanes_++ == lanes_.size()) lanes_.emplace_back();
    lanes_[i].push_back(std::move(operation));
  }
  submitted_.clear();
  has_submitted_.store(false, std::memory_order_relaxed);
}

bool Driver::pass() {
  bool moved = false;
  for (size_t i = 0; i < busy_lanes_; ++i) {
    Operation& operation = *lanes_[i].front();
    if (operation.generation().stopped()) {
      fail_stopped();
      return true;
    }
    moved |= advance(operation);
    if (operation.finished()) {
      finish_first(lanes_[i], Operation::kDone);
      moved = true;
    }
  }
  return moved;
}

bool Driver::advance(Operation& operation) {
  try {
    if (!operation.memory) {
      if (spare_memory_.empty()) spare_memory_.push_back(std::make_unique<Operation::Memory>());
      operation.memory = std::move(spare_memory_.back());
      spare_memory_.pop_back();
    }
    return operation.advance();
  } catch (const std::bad_alloc&) {
    operation.invalidate();
    operation.generation().revoke_as_culprit(Fault::kOutOfMemory, operation.call());
    return false;
  }
}

void Driver::finish_first(Lane& lane, Operation::State state) {
  const std::shared_ptr<Operation> operation = std::move(lane.front());
  lane.pop_front();
  if (lane.empty() && &lane != &lanes_[--busy_lanes_]) lane.swap(lanes_[busy_lanes_]);
  if (auto memory = std::move(operation->memory);
      memory && spare_memory_.size() < kSpareMemoryMax) {
    spare_memory_.push_back(std::move(memory));
  }
  operation->end(state);
  if (operation->announce) events_->doorbell.ring();
  if (waiters_) {
    std::lock_guard lock(mutex_);
    turn_.notify_all();
  }
}

// A peer may have finished a call before it failed. Its last slices are here, so that call can
// still succeed, as it would have on a rank that was a moment faster.
void Driver::finish_received() {
  const auto until = Clock::now() + kFinishMax;
  for (size_t i = 0; i < busy_lanes_;) {
    Operation& operation = *lanes_[i].front();
    if (operation.generation().stopped() && operation.begun()) {
      while (advance(operation) && Clock::now() < until) {
      }
      if (operation.finished()) {
        finish_first(lanes_[i], Operation::kDone);
        continue;
      }
    }
    ++i;
  }
}

void Driver::fail_stopped() {
  finish_received();
  for (size_t i = 0; i < busy_lanes_;) {
    Generation& generation = lanes_[i].front()->generation();
    if (!generation.stopped()) {
      ++i;
      continue;
    }
    // After a pause, peers might still be reading this operation's arrays.
    if (lanes_[i].front()->begun()) segment_->retire_arrays(generation.number);
    for (const auto& link : generation.links()) {
      if (link->serves(&generation)) link->reset(nullptr, -1);
    }
    finish_first(lanes_[i], Operation::kFailed);
  }
}

bool Driver::sleep(Clock::time_point until) {
  const auto now = Clock::now();
  std::vector<Waiting> waiting;
  auto how = ControlBlock::kUntilData;
  poll_fds_.assign({{segment_->doorbell().fd(), POLLIN, 0}});
  for (size_t i = 0; i < busy_lanes_; ++i) {
    Operation& operation = *lanes_[i].front();
    if (operation.generation().stopped()) return false;
    auto deadline = Clock::time_point::max();
    for (const auto& queued : lanes_[i]) deadline = std::min(deadline, queued->deadline());
    operation.check(now >= deadline);
    until = now + operation.sleep_time(now, until - now);
    if (busy_lanes_ > 1) operation.release_cells();
    for (const Link* link : operation.links()) how = std::max(how, link->before_sleep(poll_fds_));
    if (waiting.size() < kWaitingMax && !operation.is_standing())
      waiting.push_back({operation.group(), operation.call(), operation.peer()});
  }
  {
    std::lock_guard lock(mutex_);
    waiting_.swap(waiting);
  }
  std::atomic<uint32_t>& announcement = segment_->control_block().sleep;
  announcement = ++sleeps_ * ControlBlock::kSleepKinds + how;
  // A peer writes and then reads the announcement. This side announces and then polls once more.
  std::atomic_thread_fence(std::memory_order_seq_cst);
  const bool moved = pass();
  if (!moved) {
    const timespec span{0, std::max(std::chrono::nanoseconds(until - now), {}).count()};
    if (ppoll(poll_fds_.data(), poll_fds_.size(), &span, nullptr) > 0) segment_->doorbell().clear();
  }
  announcement = ControlBlock::kAwake;
  return moved;
}

}  // namespace elastic
