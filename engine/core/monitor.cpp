#include "core/monitor.h"

#include <algorithm>

#include "transport/shm_link.h"

namespace elastic {
namespace {

using std::chrono::milliseconds;

constexpr double kBeatSeconds = 0.25;
// With many links beats slow down to this rate, as far as the timeout allows.
constexpr double kHeartbeatsPerSecond = 256;
constexpr int kBeatsPerTimeoutMin = 12;
// A kClose notice and the end of the data stream use different connections, so either may come
// first.
constexpr milliseconds kCloseGrace{50};
constexpr int kNoticesPerTurn = 1024;

// For a rank that discards its step, and a call that only the peer has made. No rank skips the
// vote, and a peer that has entered that too has only been quicker to go on.
bool may_have_skipped(const Generation& generation, const Link& link, const Call& call) {
  if (call.signature.purpose == kCommitPurpose) return false;
  // One that this rank no longer recalls is long past.
  if (call.is_collective() &&
      static_cast<int32_t>(call.number - generation.next_number(call.lane, -1)) < 0)
    return false;
  const auto last = generation.recall(kCollectives, generation.entered(), -1);
  return !(last && last->signature.discarding && last->signature.purpose == kCommitPurpose &&
           link.health.has_entered(generation.number, last->number));
}

void tell_of_kernel_waits(Generation& generation) {
  for (const auto& [lane, wait] : generation.take_kernel_waits()) {
    for (const int rank : wait.members) {
      if (const auto link = generation.shared_link(rank); link && !link->health.closed)
        link->notify(
            {.kind = Notice::kWaiting, .generation = generation.number, .call = wait.call});
    }
  }
}

}  // namespace

Monitor::Monitor(std::shared_ptr<Segment> segment, const Driver& driver)
    : segment_(std::move(segment)),
      driver_(driver),
      thread_(start_thread("ec-monitor", [this] { run(); })) {}

Monitor::~Monitor() { stop(); }

void Monitor::watch(std::shared_ptr<Generation> generation, double link_timeout) {
  std::lock_guard lock(mutex_);
  generation_ = std::move(generation);
  link_timeout_ = link_timeout;
  doorbell_->ring();
}

void Monitor::unwatch() {
  std::lock_guard lock(mutex_);
  generation_.reset();
  doorbell_->ring();
}

void Monitor::stop() {
  {
    std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  doorbell_->ring();
  if (thread_.joinable()) thread_.join();
}

void Monitor::run() {
  const LivenessFutex liveness(segment_->control_block().liveness);
  auto next_beat = Clock::now();
  std::vector<pollfd> fds;
  while (true) {
    doorbell_->clear();
    // Held for the whole turn, so that nothing seen on a link is blamed on a past generation.
    std::unique_lock lock(mutex_);
    if (stopping_) return;
    const auto links = generation_ ? generation_->links() : std::vector<std::shared_ptr<Link>>{};
    const double beat_seconds =
        std::min(link_timeout_ / kBeatsPerTimeoutMin,
                 std::max(kBeatSeconds, static_cast<double>(links.size()) / kHeartbeatsPerSecond));
    const bool beating = Clock::now() >= next_beat;
    if (beating) next_beat = after(beat_seconds);
    const auto waiting = beating ? driver_.waiting() : std::vector<Driver::Waiting>{};

    auto wake_at = next_beat;
    // Only these are read between beats, or each notice would cost two system calls for every link.
    std::vector<int> ready;
    for (const pollfd& each : fds) {
      if (each.revents) ready.push_back(each.fd);
    }
    std::ranges::sort(ready);
    fds.assign({{doorbell_->fd(), POLLIN, 0}});
    std::erase_if(watches_, [](const auto& entry) { return entry.second.link.expired(); });
    for (const auto& link : links) {
      Watch& watch = watches_[link.get()];
      watch.link = link;
      inspect(*generation_, *link, watch,
              beating || std::ranges::binary_search(ready, link->side.socket().fd()) ||
                  std::ranges::binary_search(ready, link->data_fd()));
      if (watch.ended || link->health.broken) continue;
      if (beating) beat(*generation_, *link, watch, beat_seconds, waiting);
      fds.push_back({link->side.socket().fd(), POLLIN, 0});
      if (!watch.data_ended_at) {
        fds.push_back({link->data_fd(), POLLRDHUP, 0});
      } else if (!link->health.closed) {
        wake_at = std::min(wake_at, *watch.data_ended_at + kCloseGrace);
      }
    }
    if (beating && generation_) tell_of_kernel_waits(*generation_);
    lock.unlock();
    const auto span = std::chrono::ceil<milliseconds>(wake_at - Clock::now());
    poll(fds.data(), fds.size(), std::max(static_cast<int>(span.count()), 0));
  }
}

void Monitor::inspect(Generation& generation, Link& link, Watch& watch, bool is_ready) {
  const auto* shm = dynamic_cast<ShmLink*>(&link);
  // Read before the notices, so that whatever the peer sent before it died is handled first.
  const bool died = shm && shm->peer_died();
  is_ready |= died || watch.data_ended_at || link.health.broken;
  if (is_ready && !watch.ended) read_notices(generation, link, watch);
  std::erase_if(watch.early, [&](const auto& entry) {
    const bool due = entry.second.generation <= generation.number;
    if (due) on_notice(generation, link, entry.second);
    return due;
  });
  pollfd data{link.data_fd(), POLLRDHUP, 0};
  if (is_ready && !watch.data_ended_at && data.fd >= 0 && poll(&data, 1, 0) > 0)
    watch.data_ended_at = Clock::now();
  if (link.health.closed) return;
  if (died && !std::exchange(watch.death_reported, true)) generation.lose(link, Fault::kDied);
  if (watch.ended || (watch.data_ended_at && Clock::now() >= *watch.data_ended_at + kCloseGrace)) {
    generation.lose(link, Fault::kClosed);
  }
}

void Monitor::read_notices(Generation& generation, Link& link, Watch& watch) {
  for (int i = 0; i < kNoticesPerTurn; ++i) {
    Notice notice;
    Descriptor attached;
    const auto received = link.side.receive(notice, attached);
    watch.ended = received == SideChannel::Received::kEnd;
    if (received != SideChannel::Received::kNotice) return;
    watch.silent_seconds = 0;
    if (notice.sent > link.health.peer_sent) link.health.peer_sent = notice.sent;
    if (notice.kind >= Notice::kRegionOffered) {
      if (auto* shm = dynamic_cast<ShmLink*>(&link)) shm->on_region_notice(notice, attached);
    } else if (notice.generation > generation.number &&
               (notice.kind == Notice::kRevoke || notice.kind == Notice::kMyCall)) {
      watch.early[notice.kind] = notice;
    } else {
      on_notice(generation, link, notice);
    }
  }
}

void Monitor::on_notice(Generation& generation, Link& link, const Notice& notice) {
  // First, and even for a later generation: whoever sees the peer stopped must know how far it got.
  if (notice.kind == Notice::kHeartbeat || notice.kind == Notice::kClose ||
      notice.kind == Notice::kPause) {
    link.health.entered = uint64_t{notice.generation} << 32 | notice.entered;
  }
  if (notice.kind == Notice::kHeartbeat) link.health.waits_in = 0;
  if (notice.kind == Notice::kClose) link.health.closed = true;
  if (notice.kind == Notice::kPause) {
    link.health.votes = notice.votes;
    link.health.paused = notice.generation;
  }
  if (notice.kind == Notice::kClose || notice.kind == Notice::kPause) segment_->doorbell().ring();
  if (notice.generation != generation.number) return;

  const int peer_rank = generation.rank_of(link.peer_id);
  if (notice.kind == Notice::kRevoke) {
    generation.revoke(notice.fault);
  } else if (notice.kind == Notice::kMyCall) {
    generation.note_call_of(peer_rank, notice.call);
  } else if (notice.kind == Notice::kWaiting) {
    link.health.waits_in = id_of(notice.call);
    if (notice.call.signature.discarding && notice.call.signature.purpose == kCommitPurpose)
      link.health.against = uint64_t{notice.generation} << 32 | notice.call.number;
    const auto own = generation.recall(notice.call.lane, notice.call.number, peer_rank);
    // Once one call has failed, the next differs from the peers' through no fault of the user's.
    if (generation.stopped()) return;
    if (own && !own->signature.pairs_with(notice.call.signature)) {
      generation.report_mismatch(*own, peer_rank, notice.call);
    } else if (!own && generation.discarding && may_have_skipped(generation, link, notice.call)) {
      generation.revoke_as_culprit(Fault::kSkipped);
    }
  }
}

void Monitor::beat(Generation& generation, Link& link, Watch& watch, double seconds,
                   const std::vector<Driver::Waiting>& waiting) {
  if (link.health.closed) return;
  Notice notice{.generation = generation.number, .entered = generation.entered()};
  link.notify(notice);
  notice.kind = Notice::kWaiting;
  const int peer_rank = generation.rank_of(link.peer_id);
  for (const Driver::Waiting& call : waiting) {
    if (!call.involves(generation, peer_rank)) continue;
    notice.call = call.call;
    link.notify(notice);
  }
  const bool stuck =
      std::exchange(watch.received, link.received()) == link.received() && link.data_missing();
  watch.stuck_seconds = stuck || link.stripes.is_stuck() ? watch.stuck_seconds + seconds : 0;
  watch.silent_seconds += seconds;
  if (std::max(watch.silent_seconds, watch.stuck_seconds) > link_timeout_) {
    generation.lose(link, Fault::kSilent);
  }
}

}  // namespace elastic
