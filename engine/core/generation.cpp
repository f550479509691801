#include "core/generation.h"

#include <algorithm>

namespace elastic {

void Events::add(LinkFailure failure) {
  std::lock_guard lock(mutex_);
  failures_.push_back(failure);
}

std::vector<Events::LinkFailure> Events::take() {
  doorbell.clear();
  std::lock_guard lock(mutex_);
  return std::exchange(failures_, {});
}

Generation::Generation(uint32_t number, int rank, std::vector<uint64_t> ids, bool oversubscribed,
                       std::shared_ptr<Segment> segment, std::shared_ptr<Events> events,
                       std::shared_ptr<Recorder> recorder)
    : LinkOwner(number, rank),
      peer_ids(std::move(ids)),
      oversubscribed(oversubscribed),
      recorder(std::move(recorder)),
      mailboxes(segment, number),
      segment_(std::move(segment)),
      events_(std::move(events)),
      peers_(peer_ids.size()) {
  for (size_t i = 0; i < peer_ids.size(); ++i) ranks_[peer_ids[i]] = static_cast<int>(i);
}

int Generation::rank_of(uint64_t peer_id) const {
  const auto found = ranks_.find(peer_id);
  return found == ranks_.end() ? -1 : found->second;
}

bool Generation::attach(const std::shared_ptr<Link>& link) {
  const int peer_rank = rank_of(link->peer_id);
  std::lock_guard lock(mutex_);
  if (peer_rank < 0 || peers_[peer_rank].link) return false;
  links_.push_back(link);
  if (link->is_shared_memory()) neighbours_.push_back(link.get());
  peers_[peer_rank].link = link.get();
  if (final_notice_) link->notify(*final_notice_);
  segment_->doorbell().ring();
  return true;
}

std::vector<std::shared_ptr<Link>> Generation::links() const {
  std::lock_guard lock(mutex_);
  return links_;
}

std::shared_ptr<Link> Generation::shared_link(int peer_rank) const {
  std::lock_guard lock(mutex_);
  const auto found = std::ranges::find(links_, peers_.at(peer_rank).link.load(),
                                       [](const auto& link) { return link.get(); });
  return found == links_.end() ? nullptr : *found;
}

void Generation::detach_links() {
  std::vector<std::shared_ptr<Link>> detached;  // Destroyed after the lock is released.
  std::lock_guard lock(mutex_);
  for (Peer& peer : peers_) peer.link = nullptr;
  neighbours_.clear();
  detached.swap(links_);
}

void Generation::reclaim_arena() {
  for (const auto& link : links()) link->reclaim_buffers();
}

void Generation::mark_absent(int peer_rank) {
  peers_.at(peer_rank).absent = true;
  segment_->doorbell().ring();
}

void Generation::check_for_departed_peers() {
  if (stopped() || !entered()) return;
  std::vector<bool> linked(peers_.size());
  for (const auto& link : links()) {
    const Health& health = link->health;
    const int peer_rank = rank_of(link->peer_id);
    linked[peer_rank] = true;
    if ((health.closed || health.paused >= number) && !health.has_entered(number, entered())) {
      return revoke({health.closed ? Fault::kLeft : Fault::kMovedOn, peer_rank, rank, {}});
    }
  }
  for (int peer_rank = 0; peer_rank < static_cast<int>(peers_.size()); ++peer_rank) {
    if (!linked[peer_rank] && absent(peer_rank)) return revoke({Fault::kLeft, peer_rank, rank, {}});
  }
}

bool Generation::neighbour_gave_up() const {
  std::lock_guard lock(mutex_);
  return std::ranges::any_of(
      neighbours_, [this](const Link* link) { return link->peer_gave_up_in() >= number; });
}

Call Generation::enter(uint32_t lane, int peer_rank, const Signature& signature) {
  const bool is_discarding = discarding.load(std::memory_order_relaxed);
  std::lock_guard lock(calls_mutex_);
  if (calls_.size() < kCallsKept) calls_.emplace_back();
  const uint32_t call_number = ++call_counts_[{lane, peer_rank}];
  Entry& entry = calls_[calls_made_++ % kCallsKept];
  entry.peer_rank = peer_rank;
  Call call;
  // Copying one to the other would stall on the fields just written.
  for (Call* each : {&call, &entry.call}) {
    each->lane = lane;
    each->number = call_number;
    each->signature = signature;
    each->signature.discarding = is_discarding;
  }
  if (lane == kCollectives) entered_.store(call_number, std::memory_order_relaxed);
  return call;
}

uint32_t Generation::next_number(uint32_t lane, int peer_rank) const {
  std::lock_guard lock(calls_mutex_);
  const auto count = call_counts_.find({lane, peer_rank});
  return count == call_counts_.end() ? 1 : count->second + 1;
}

std::optional<Call> Generation::recall(uint32_t lane, uint32_t call_number, int peer_rank) const {
  std::lock_guard lock(calls_mutex_);
  for (size_t age = 1; age <= calls_.size(); ++age) {
    const Entry& entry = calls_[(calls_made_ - age) % kCallsKept];
    if (entry.call.lane == lane && entry.call.number == call_number &&
        (entry.peer_rank < 0 || entry.peer_rank == peer_rank)) {
      return entry.call;
    }
  }
  return std::nullopt;
}

void Generation::forget_calls() {
  std::lock_guard lock(calls_mutex_);
  calls_ = std::vector<Entry>();
  calls_made_ = 0;
}

std::map<uint32_t, uint32_t> Generation::entered_by_lane() const {
  std::map<uint32_t, uint32_t> counts;
  std::lock_guard lock(calls_mutex_);
  for (const auto& [key, count] : call_counts_) {
    if (key.second < 0) counts[key.first] = count;
  }
  return counts;
}

void Generation::note_kernel_wait(KernelWait wait) {
  std::lock_guard lock(mutex_);
  const uint32_t lane = wait.call.lane;
  kernel_waits_[lane] = std::move(wait);
}

std::map<uint32_t, Generation::KernelWait> Generation::take_kernel_waits() {
  std::lock_guard lock(mutex_);
  return std::exchange(kernel_waits_, {});
}

std::vector<int> Generation::yet_to_enter(uint32_t call_number) const {
  std::vector<int> ranks;
  for (const auto& link : links()) {
    if (!link->health.has_entered(number, call_number)) ranks.push_back(rank_of(link->peer_id));
  }
  return ranks;
}

Fault Generation::fault() const {
  std::lock_guard lock(mutex_);
  return fault_;
}

void Generation::revoke(Fault fault) {
  const Notice notice{.kind = Notice::kRevoke, .generation = number, .fault = fault};
  {
    std::lock_guard lock(mutex_);
    // The controller's report of a mismatch lacks the call, which a peer's notice brings.
    const bool explains = fault_.kind == Fault::kTold && fault.kind == Fault::kMismatch;
    if (fault_.kind != Fault::kNone && !explains) return;
    fault_ = fault;
    if (fault.kind != Fault::kTold) final_notice_ = notice;
  }
  // Before any call returns and its arrays change, so that a peer still reading them finds out.
  segment_->retire_arrays(number);
  // Before any call returns and the process exits, so that peers learn the true cause first.
  if (fault.kind != Fault::kTold) notify_all_peers(notice);
  stopped_ = true;
  segment_->doorbell().ring();
  events_->doorbell.ring();
}

int Generation::paused_before(uint64_t vote) const {
  for (const auto& link : links()) {
    if (link->health.paused == number && link->health.votes < vote) return rank_of(link->peer_id);
  }
  return -1;
}

void Generation::pause(Notice::Kind kind, uint64_t votes) {
  const Notice notice{.kind = kind, .generation = number, .entered = entered(), .votes = votes};
  {
    std::lock_guard lock(mutex_);
    if (!final_notice_) final_notice_ = notice;
  }
  notify_all_peers(notice);
  stopped_ = true;
  segment_->doorbell().ring();
}

void Generation::lose(Link& link, Fault::Kind how) {
  // A death is reported even after the link broke, so that the controller can skip its grace
  // period.
  const bool known = link.health.broken.exchange(true);
  if (known && how != Fault::kDied) return;
  if (!known) ++link.traffic->errors;
  events_->add({link.peer_id, how});
  revoke({.kind = how, .culprit = rank_of(link.peer_id), .witness = rank, .call = {}});
  link.shut_down();
  events_->doorbell.ring();
}

void Generation::report_mismatch(const Call& own, int peer_rank,
                                 const std::optional<Call>& theirs) {
  if (own.signature.discarding || (theirs && theirs->signature.discarding)) {
    const int discarder = own.signature.discarding ? rank : peer_rank;
    return revoke({.kind = Fault::kSkipped, .culprit = discarder, .witness = rank, .call = {}});
  }
  // A peer that is ahead sent nothing in this call; one that is behind sent more than was taken.
  Call call = own;
  if (theirs) {
    const bool behind = static_cast<int32_t>(theirs->number - own.number) < 0;
    if (behind) call = recall(own.lane, theirs->number, peer_rank).value_or(own);
    note_call_of(peer_rank, *theirs);
  }
  revoke({.kind = Fault::kMismatch, .culprit = peer_rank, .witness = rank, .call = call});
}

void Generation::note_call_of(int peer_rank, const Call& call) {
  std::lock_guard lock(mutex_);
  peers_calls_[peer_rank] = call;
}

std::map<int, Signature> Generation::share_mismatch() {
  const Fault cause = fault();
  std::map<int, Signature> calls;
  if (cause.kind != Fault::kMismatch) return calls;
  calls[cause.witness] = cause.call.signature;
  const bool involved =
      cause.call.is_collective() || rank == cause.culprit || rank == cause.witness;
  const int other = rank == cause.witness ? cause.culprit : cause.witness;
  const auto own = involved ? recall(cause.call.lane, cause.call.number, other) : std::nullopt;
  bool first_time = false;
  {
    std::lock_guard lock(mutex_);
    for (const auto& [peer_rank, call] : peers_calls_) {
      if (call.lane == cause.call.lane && call.number == cause.call.number) {
        calls[peer_rank] = call.signature;
      }
    }
    first_time = own && !std::exchange(shared_mismatch_, true);
  }
  if (own) calls[rank] = own->signature;
  if (first_time) notify_all_peers({.kind = Notice::kMyCall, .generation = number, .call = *own});
  return calls;
}

void Generation::notify_all_peers(const Notice& notice) const {
  for (const auto& link : links()) link->notify(notice);
}

}  // namespace elastic
