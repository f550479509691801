#include "core/stripe_pool.h"

#include <algorithm>

namespace elastic {

void StripePool::submit(Stripes::Stripe& stripe, std::shared_ptr<Job> job, size_t threads) {
  std::lock_guard lock(mutex_);
  if (stripe.thread < 0)
    stripe.thread = static_cast<int>(assigned_++ % std::clamp<size_t>(threads, 1, kStripesMax));
  auto& thread = threads_[stripe.thread];
  if (!thread) thread = std::make_unique<StripeThread>(segment_->doorbell());
  job->is_first =
      std::exchange(stripe.generation, job->generation->number) != job->generation->number;
  thread->submit(std::move(job));
}

void StripePool::cancel_stopped() {
  std::lock_guard lock(mutex_);
  for (const auto& thread : threads_) {
    if (thread) thread->cancel_stopped();
  }
}

void StripePool::stop() {
  std::lock_guard lock(mutex_);
  threads_ = {};
}

StripePool::StripeThread::StripeThread(const Doorbell& on_done)
    : on_done_(on_done), thread_(start_thread("ec-stripe", [this] { work(); })) {}

StripePool::StripeThread::~StripeThread() {
  stopping_ = true;
  doorbell_.ring();
  thread_.join();
}

void StripePool::StripeThread::submit(std::shared_ptr<Job> job) {
  {
    std::lock_guard lock(queue_mutex_);
    queue_.push_back(std::move(job));
  }
  doorbell_.ring();
}

void StripePool::StripeThread::cancel_stopped() {
  std::lock_guard lock(running_mutex_);
  admit();
  doorbell_.ring();  // It may be polling a stripe that is about to close.
}

// These threads do not spin: there are so many that it would take cores from those that have work.
void StripePool::StripeThread::work() {
  std::vector<pollfd> fds;
  while (!stopping_) {
    if (pass(fds)) continue;
    if (poll(fds.data(), fds.size(), -1) > 0 && fds[0].revents) doorbell_.clear();
  }
}

// Drops the jobs of a stopped generation first, since a stripe serves one generation at a time.
void StripePool::StripeThread::admit() {
  const auto has_stopped = [](const auto& job) { return job->generation->stopped(); };
  if (!running_.empty() && has_stopped(running_.front())) {
    for (const auto& job : running_) job->stripe->reset(nullptr, -1);
    running_.clear();
  }
  std::lock_guard lock(queue_mutex_);
  for (auto& job : queue_) {
    if (has_stopped(job)) continue;
    if (job->is_first) job->stripe->reset(job->generation.get(), job->peer_rank);
    job->frames.start(*job->stripe);
    running_.push_back(std::move(job));
  }
  queue_.clear();
}

// If nothing has moved, `fds` has what to wait for.
bool StripePool::StripeThread::pass(std::vector<pollfd>& fds) {
  std::lock_guard lock(running_mutex_);
  bool moved = false;
  links_.clear();
  try {
    admit();
    for (const auto& job : running_) {
      if (!std::ranges::count(links_, job->stripe.get())) links_.push_back(job->stripe.get());
    }
    for (Link* link : links_) moved |= link->progress();
  } catch (const std::bad_alloc&) {
    if (!running_.empty()) running_.front()->generation->revoke_as_culprit(Fault::kOutOfMemory);
    return true;
  }
  if (std::erase_if(running_,
                    [](const auto& job) { return job->is_done = job->frames.is_done(); })) {
    on_done_.ring();
    return true;
  }
  fds.assign({{doorbell_.fd(), POLLIN, 0}});
  for (const Link* link : links_) link->before_sleep(fds);
  return moved;
}

}  // namespace elastic
