// The methods of Operation that only proxies use. See core/proxy.h.
#include "core/operation.h"

namespace elastic {
namespace {

// A GPU is polled so often that the sleeps add only a small share to the wait for it.
constexpr Clock::duration kGpuPollMax = std::chrono::microseconds(250);
constexpr int kGpuPollsPerWait = 64;

}  // namespace

void Operation::prepare(std::shared_ptr<const RankGroup> group, const Signature& signature,
                        double timeout, std::shared_ptr<Proxy> proxy,
                        std::shared_ptr<const Plan> barrier, bool overlapped) {
  group_ = std::move(group);
  proxy_ = std::move(proxy);
  plan_ = std::move(barrier);
  runs_proxy_ = true;
  overlapped_ = overlapped;
  enter(signature, 0, timeout);
  proxy_moved_at_ = entered_at_;
}

void Operation::prepare_standing(std::shared_ptr<const RankGroup> group,
                                 std::shared_ptr<Proxy> proxy) {
  group_ = std::move(group);
  generation_ = group_->generation.get();
  proxy_ = std::move(proxy);
  runs_proxy_ = is_standing_ = true;
  proxy_moved_at_ = entered_at_ = Clock::now();
  deadline_ = Clock::time_point::max();
  state = kPending;
}

bool Operation::advance_proxy() {
  if (generation().stopped()) return false;
  const bool moved = proxy_->advance(generation(), call_);
  if (moved) proxy_moved_at_ = Clock::now();
  if (!proxy_->finished()) return moved;
  runs_proxy_ = false;
  if (plan_) {
    parts_.assign(plan_->parts, {});
    begin_plan();
  }
  return true;
}

void Operation::end_proxy(bool failed) {
  if (failed && !is_standing_) generation().give_up();
  nanoseconds_ = proxy_->end(failed);
  generation().recorder->end_on_device(slot_, nanoseconds_, failed, overlapped_);
}

void Operation::check_proxy(bool overdue) {
  auto fail = [this](Fault::Kind kind, int culprit) {
    generation().revoke({kind, culprit, generation().rank, call_});
  };
  if (is_standing_) return;  // It judges a peer's departure itself.
  if (const int rank = proxy_->unlinked(); rank >= 0 && generation().absent(rank))
    return fail(Fault::kLeft, rank);
  for (Link* link : proxy_->links()) {
    if (link->waits_for_stopped_peer())
      return fail(link->health.closed ? Fault::kLeft : Fault::kMovedOn, link->peer_rank());
  }
  if (overdue) fail(Fault::kTimeout, straggler());
}

Clock::duration Operation::sleep_time(Clock::time_point now, Clock::duration at_most) const {
  if (!runs_proxy_ || !proxy_->awaits_gpu()) return at_most;
  return std::min({at_most, kGpuPollMax, (now - proxy_moved_at_) / kGpuPollsPerWait});
}

}  // namespace elastic
