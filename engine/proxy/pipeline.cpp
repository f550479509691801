#include "proxy/pipeline.h"

namespace elastic {
namespace {

// A peer's signals are bounded by its buffers' depth, and any beyond these wait in the link.
constexpr uint32_t kSignalsExpectedMax = 8;
// A round of this size takes as long as a sleep does, and several are under way.
constexpr uint64_t kSlackBytesMin = 2 << 20;

}  // namespace

Pipeline::Pipeline(Setting setting)
    : setting_(std::move(setting)),
      schedule_(*setting_.schedule),
      page_(setting_.counters->page()) {
  for (const Step& step : schedule_.steps) progress_.push_back({step.rounds});
  for (const Transfer& transfer : schedule_.transfers) progress_.push_back({transfer.rounds});
  uint64_t round_bytes = 0;
  for (const Transfer& transfer : schedule_.transfers) {
    if (transfer.kind == Transfer::kPut && transfer.rounds > 2)
      round_bytes += transfer.extent.piece;
  }
  has_slack_ = round_bytes >= kSlackBytesMin;
  unfinished_ = progress_.size();
  unfinished_steps_ = schedule_.steps.size();
  setting_.counters->replays_pending += setting_.is_replay;
}

bool Pipeline::advance(Generation& generation, const Call& call) {
  bool moved = !is_started_;
  if (!is_started_ && !start(generation, call)) return false;
  moved |= note_steps(generation);
  // Before the links, so that what a step has finished leaves in this pass, and again after them.
  moved |= advance_transfers();
  bool links_moved = false;
  for (Link* link : links_) links_moved |= link->progress();
  if (links_moved) advance_transfers();
  moved |= links_moved | open_gates();
  if (moved) std::ranges::for_each(links_, &Link::wake_peer);
  if (finished()) setting_.counters->is_taken = false;
  return moved;
}

bool Pipeline::start(Generation& generation, const Call& call) {
  while (links_.size() < schedule_.peers.size()) {
    Link* link = generation.link(schedule_.peers[links_.size()]);
    if (!link) return false;
    links_.push_back(link);
  }
  if (setting_.counters->is_taken || page_.turn != setting_.token) return false;
  // The input may then be undefined. The generation is about to stop, which fails this call.
  if (setting_.counters->has_kernel_failed() || generation.neighbour_gave_up()) return false;
  const Striping striping{setting_.pool, &generation, setting_.streams};
  for (const Transfer& transfer : schedule_.transfers) {
    const Flow flow{generation.link(transfer.peer), generation.number, call, transfer.tag,
                    transfer.extent.left};
    if (transfer.kind == Transfer::kPut) {
      movers_.emplace_back(std::in_place_type<PutSender>, flow, striping);
    } else if (transfer.kind == Transfer::kReceive) {
      movers_.emplace_back(std::in_place_type<PutReceiver>, flow, striping);
    } else if (transfer.kind == Transfer::kAwait) {
      movers_.emplace_back(std::in_place_type<NoteReceiver>, flow);
    } else {
      movers_.emplace_back(std::in_place_type<NoteSender>, flow);
    }
  }
  for (size_t i = 0; i < schedule_.steps.size(); ++i) {
    page_.gates[i].count.store(0, std::memory_order_relaxed);
    for (auto& done : page_.done[i]) done.store(0, std::memory_order_relaxed);
  }
  open_gates();
  page_.turn = 0;
  page_.start.count = 1;
  started_at_ = Clock::now();
  if (!unfinished_steps_) end_steps();
  return setting_.counters->is_taken = is_started_ = true;
}

bool Pipeline::note_steps(Generation& generation) {
  if (!unfinished_steps_ || setting_.counters->calls_overlapped) return false;
  // Read first: the stream writes the next call's token only after this call's last count.
  const bool next_has_come = page_.turn.load(std::memory_order_acquire) != 0;
  std::array<uint32_t, Schedule::kStepsMax> done;
  bool is_news = false;
  for (size_t i = 0; i < schedule_.steps.size(); ++i) {
    done[i] = progress_[i].rounds;
    const size_t writers = schedule_.is_resident ? schedule_.steps[i].blocks : 1;
    for (size_t k = 0; k < writers; ++k)
      done[i] = std::min(done[i], page_.done[i][k].load(std::memory_order_acquire));
    is_news |= done[i] > progress_[i].completed;
    if (next_has_come && done[i] < progress_[i].rounds) {
      setting_.counters->calls_overlapped = true;
      return false;
    }
  }
  if (!is_news || !has_read_sound_data(generation)) return false;
  for (size_t i = 0; i < schedule_.steps.size(); ++i) {
    if (complete(i, done[i]) && done[i] == progress_[i].rounds) --unfinished_steps_;
  }
  if (!unfinished_steps_) end_steps();
  return true;
}

void Pipeline::end_steps() {
  steps_ended_at_ = Clock::now();
  uint64_t last = page_.verified;
  if (last < setting_.token && !setting_.is_replay)
    page_.verified.compare_exchange_strong(last, setting_.token);
}

// A neighbour that gives up lets its GPU overwrite what this one may have been reading. It retires
// its memory first, and then a notice says why.
bool Pipeline::has_read_sound_data(Generation& generation) const {
  const Progress* progress = &progress_[schedule_.steps.size()];
  for (const Transfer& transfer : schedule_.transfers) {
    const bool may_read = progress++->begun < transfer.rounds;
    if (transfer.kind != Transfer::kRelease || !may_read) continue;
    const Link& link = *generation.link(transfer.peer);
    if (!link.peer_has_retired()) continue;
    if (link.peer_stopped()) {
      const auto kind = link.health.closed ? Fault::kLeft : Fault::kMovedOn;
      generation.revoke({kind, transfer.peer, generation.rank, {}});
    }
    return false;
  }
  return true;
}

bool Pipeline::advance_transfers() {
  bool moved = false;
  for (size_t i = 0; i < movers_.size(); ++i) {
    const Transfer& transfer = schedule_.transfers[i];
    const size_t node = schedule_.steps.size() + i;
    Progress& progress = progress_[node];
    if (progress.completed == progress.rounds) continue;
    const uint32_t begun = progress.begun, allowed = rounds_allowed(transfer);
    const auto next_slice = [&] {
      const uint32_t round = progress.begun++;
      return Slice{setting_.network.get(), transfer.place.offset_in(round),
                   transfer.extent.bytes(round)};
    };
    uint64_t completed = progress.completed;
    if (auto* sender = std::get_if<PutSender>(&movers_[i])) {
      while (progress.begun < allowed) sender->put(next_slice());
      moved |= sender->progress();
      completed = sender->completed();
    } else if (auto* receiver = std::get_if<PutReceiver>(&movers_[i])) {
      while (progress.begun < allowed) receiver->credit(next_slice());
      moved |= receiver->progress();
      completed = receiver->arrived();
    } else if (auto* signals = std::get_if<NoteSender>(&movers_[i])) {
      for (; progress.begun < allowed; ++progress.begun) signals->send();
      completed = signals->completed();
    } else {
      auto& awaited = std::get<NoteReceiver>(movers_[i]);
      while (awaited.take()) ++completed;
      const uint64_t wanted = std::min<uint64_t>(allowed, completed + kSignalsExpectedMax);
      for (; progress.begun < wanted; ++progress.begun) awaited.expect();
    }
    moved |= complete(node, completed) || progress.begun > begun;
  }
  return moved;
}

bool Pipeline::open_gates() {
  bool moved = false;
  for (size_t i = 0; i < schedule_.steps.size(); ++i) {
    if (progress_[i].begun == progress_[i].rounds) continue;
    const uint32_t allowed = rounds_allowed(schedule_.steps[i]);
    if (allowed <= progress_[i].begun) continue;
    page_.gates[i].count.store(progress_[i].begun = allowed, std::memory_order_release);
    moved = true;
  }
  return moved;
}

uint32_t Pipeline::rounds_allowed(const Node& node) const {
  uint32_t allowed = node.rounds;
  for (const auto& [other, lag] : node.after) {
    const Progress& theirs = progress_[other];
    if (theirs.completed < theirs.rounds) allowed = std::min(allowed, theirs.completed + lag);
  }
  return allowed;
}

bool Pipeline::complete(size_t node, uint64_t rounds) {
  Progress& progress = progress_[node];
  if (rounds <= progress.completed) return false;
  progress.completed = static_cast<uint32_t>(rounds);
  unfinished_ -= progress.completed == progress.rounds;
  return true;
}

int Pipeline::unlinked() const {
  return links_.size() < schedule_.peers.size() ? schedule_.peers[links_.size()] : -1;
}

// The peer of the transfer that is furthest behind.
int Pipeline::awaited(const Generation& generation) const {
  if (!is_started_) return unlinked() >= 0 ? unlinked() : generation.rank;
  int rank = generation.rank;
  uint32_t least = UINT32_MAX;
  const Progress* progress = &progress_[schedule_.steps.size()];
  for (const Transfer& transfer : schedule_.transfers) {
    if (progress->begun > progress->completed && progress->completed < least) {
      least = progress->completed;
      rank = transfer.peer;
    }
    ++progress;
  }
  return rank;
}

int64_t Pipeline::end(bool failed) {
  setting_.counters->replays_pending -= setting_.is_replay;
  if (!failed) return nanoseconds_of(steps_ended_at_) - nanoseconds_of(started_at_);
  // The GPU now runs through all its rounds, and overwrites the buffers of every call.
  setting_.pool->cancel_stopped();
  setting_.counters->release();
  return 0;
}

}  // namespace elastic
