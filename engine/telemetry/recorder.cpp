#include "telemetry/recorder.h"

#include <algorithm>

namespace elastic {
namespace {

// The part of a call's bytes that crosses a rank's link, as nccl-tests defines it.
double bus_factor(Collective collective, uint32_t size) {
  const double passes = traits_of(collective).bus_passes;
  return passes ? passes * (size - 1) / size : size > 1;
}

}  // namespace

// Calls in flight keep their entries, since a hang is explained by the oldest of them.
size_t Recorder::free_slot() {
  while (entries_[next_ % kEntries].state == Entry::kPending) ++next_;
  return next_++ % kEntries;
}

size_t Recorder::begin(uint32_t generation, const Call& call, int peer, size_t group_size,
                       Entry::Kind kind, Clock::time_point now) {
  if (!enabled.load(std::memory_order_relaxed)) return kNoSlot;
  const Signature& signature = call.signature;
  std::lock_guard lock(mutex_);
  if (entries_.empty() || pending_ >= kEntries * 3 / 4) return kNoSlot;
  const size_t slot = free_slot();
  entries_[slot] = {.began = nanoseconds_of(now),
                    .elements = signature.elements,
                    .generation = generation,
                    .lane = call.lane,
                    .number = call.number,
                    .peer = peer,
                    .root = signature.root,
                    .group_size = static_cast<uint32_t>(group_size),
                    .collective = signature.collective,
                    .dtype = signature.dtype,
                    .reduction = signature.reduction,
                    .purpose = signature.purpose,
                    .state = Entry::kPending,
                    .kind = kind};
  ++pending_;
  if (kind == Entry::kOnHost && pending_on_host_++ == 0) in_flight_since_ = nanoseconds_of(now);
  return slot;
}

int64_t Recorder::end(size_t slot, bool failed, uint64_t bytes) {
  if (slot == kNoSlot) return 0;
  const int64_t now = nanoseconds_of(Clock::now());
  std::lock_guard lock(mutex_);
  if (entries_.empty()) return 0;
  Entry& entry = entries_[slot];
  close(entry, failed, bytes, now);
  if (--pending_on_host_ == 0) in_flight_ += now - in_flight_since_;
  return now - entry.began;
}

void Recorder::end_on_device(uint32_t generation, uint64_t call_id, uint64_t nanoseconds,
                             bool failed, bool overlapped) {
  std::lock_guard lock(mutex_);
  for (size_t age = 1; age <= entries_.size(); ++age) {
    Entry& entry = entries_[(next_ - age) % kEntries];
    if (entry.state != Entry::kPending || entry.kind != Entry::kOnDevice ||
        id_of({entry.lane, entry.number, {}}) != call_id || entry.generation != generation) {
      continue;
    }
    return close_on_device(entry, nanoseconds, failed, overlapped);
  }
}

void Recorder::end_on_device(size_t slot, uint64_t nanoseconds, bool failed, bool overlapped) {
  if (slot == kNoSlot) return;
  std::lock_guard lock(mutex_);
  if (!entries_.empty()) close_on_device(entries_[slot], nanoseconds, failed, overlapped);
}

void Recorder::close_on_device(Entry& entry, uint64_t nanoseconds, bool failed, bool overlapped) {
  entry.device_nanoseconds = nanoseconds;
  const uint64_t blocks = traits_of(entry.collective).works_in_blocks() ? entry.group_size : 1;
  const uint64_t bytes = blocks * entry.elements * item_bytes(entry.dtype);
  close(entry, failed, bytes, nanoseconds_of(Clock::now()));
  device_hidden_ += std::exchange(device_tail_, 0);
  (overlapped ? device_tail_ : device_blocked_) += static_cast<int64_t>(nanoseconds);
}

void Recorder::close(Entry& entry, bool failed, uint64_t bytes, int64_t now) {
  entry.ended = now;
  entry.state = failed ? Entry::kFailed : Entry::kDone;
  --pending_;
  if (failed) return;
  const size_t kind = entry.purpose < kCommitPurpose   ? static_cast<size_t>(entry.collective)
                      : entry.purpose <= kAgreePurpose ? kVotes
                                                       : kVotes + 1;
  Total& total = totals_[entry.kind][kind];
  ++total.calls;
  total.bytes += bytes;
  total.bus_bytes += static_cast<double>(bytes) * bus_factor(entry.collective, entry.group_size);
  if (entry.kind == Entry::kOnDevice) {
    total.nanoseconds += entry.device_nanoseconds;
    return;
  }
  // Time in the queue behind the group's last collective is already counted for that one.
  const bool queued = entry.peer < 0 && entry.lane == last_lane_ && last_end_ > entry.began;
  total.nanoseconds += now - (queued ? last_end_ : entry.began);
  if (entry.peer < 0) last_end_ = now, last_lane_ = entry.lane;
}

void Recorder::begin_step() {
  compute_thread_ = pthread_self();
  step_began_ = nanoseconds_of(Clock::now());
}

int64_t Recorder::end_step(uint32_t generation, uint64_t index, bool committed) {
  const int64_t now = nanoseconds_of(Clock::now());
  std::lock_guard lock(mutex_);
  if (entries_.empty()) return now - step_began_;
  entries_[free_slot()] = {.began = step_began_,
                           .ended = now,
                           .elements = index,
                           .generation = generation,
                           .state = committed ? Entry::kDone : Entry::kFailed,
                           .kind = Entry::kStep};
  return now - step_began_;
}

// No computation overlaps the last call on a side stream, so its time counts as blocked.
void Recorder::settle() {
  std::lock_guard lock(mutex_);
  device_blocked_ += std::exchange(device_tail_, 0);
}

Recorder::Times Recorder::times() const {
  std::lock_guard lock(mutex_);
  const auto blocked = static_cast<int64_t>(blocked_.load(std::memory_order_relaxed));
  return {blocked + device_blocked_, in_flight_ - blocked + device_hidden_};
}

Traffic& Recorder::traffic(const std::string& transport) {
  std::lock_guard lock(mutex_);
  return traffic_[transport];
}

std::map<std::string, std::array<uint64_t, 3>> Recorder::traffic() const {
  std::map<std::string, std::array<uint64_t, 3>> counts;
  std::lock_guard lock(mutex_);
  for (const auto& [name, each] : traffic_) counts[name] = {each.sent, each.received, each.errors};
  return counts;
}

std::map<std::pair<std::string, bool>, Recorder::Total> Recorder::totals() const {
  const auto name_of = [](size_t kind) {
    if (kind < kCollectiveCount) return kCollectiveTraits[kind].name;
    return kind == kVotes ? "vote" : "internal";
  };
  std::map<std::pair<std::string, bool>, Total> named;
  std::lock_guard lock(mutex_);
  for (const bool on_device : {false, true}) {
    for (size_t kind = 0; kind < kKinds; ++kind) {
      const Total& total = totals_[on_device][kind];
      if (total.calls) named[{name_of(kind), on_device}] = total;
    }
  }
  return named;
}

std::optional<Recorder::Entry> Recorder::oldest_pending(uint32_t generation) const {
  std::optional<Entry> oldest;
  std::lock_guard lock(mutex_);
  for (size_t age = 1, seen = 0; seen < pending_; ++age) {
    const Entry& entry = entries_[(next_ - age) % kEntries];
    if (entry.state != Entry::kPending) continue;
    ++seen;
    if (entry.generation == generation && (!oldest || entry.began <= oldest->began)) oldest = entry;
  }
  return oldest;
}

std::string Recorder::entries() const {
  std::lock_guard lock(mutex_);
  return {reinterpret_cast<const char*>(entries_.data()),
          std::min(next_, kEntries) * sizeof(Entry)};
}

void Recorder::release() {
  std::lock_guard lock(mutex_);
  entries_ = std::vector<Entry>();
  next_ = pending_ = 0;
}

}  // namespace elastic
