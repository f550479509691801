#include "core/stripe_pool.h"

namespace elastic {
namespace {

// No doorbell wakes these threads, so this is how soon they see that a generation has stopped.
constexpr std::chrono::milliseconds kSleepMax{2};

}  // namespace

void StripePool::submit(size_t stripe, std::unique_ptr<Operation> operation) {
  if (!threads_.at(stripe)) threads_[stripe] = std::make_unique<StripeThread>();
  threads_[stripe]->submit(std::move(operation));
}

StripePool::StripeThread::StripeThread() : thread_(start_thread("ec-stripe", [this] { work(); })) {}

StripePool::StripeThread::~StripeThread() {
  {
    std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  has_work_.notify_one();
  thread_.join();
}

void StripePool::StripeThread::submit(std::unique_ptr<Operation> operation) {
  {
    std::lock_guard lock(mutex_);
    queue_.push_back(std::move(operation));
  }
  has_work_.notify_one();
}

void StripePool::StripeThread::work() {
  auto memory = std::make_unique<Operation::Memory>();
  while (true) {
    std::unique_lock lock(mutex_);
    has_work_.wait(lock, [this] { return stopping_ || !queue_.empty(); });
    if (queue_.empty()) return;
    const std::unique_ptr<Operation> operation = std::move(queue_.front());
    queue_.pop_front();
    lock.unlock();
    operation->memory = std::move(memory);
    try {
      run(*operation);
      operation->leave_stripe();
    } catch (const std::bad_alloc&) {
      operation->generation().revoke_as_culprit(Fault::kOutOfMemory, operation->call());
    }
    memory = std::move(operation->memory);
  }
}

// The first stripe's deadline is the call's, and ends this by stopping the generation. These
// threads do not spin: there are so many that it would take cores from those that have work.
void StripePool::StripeThread::run(Operation& operation) {
  std::vector<pollfd> fds;
  while (!operation.finished() && !operation.generation().stopped()) {
    if (operation.advance_stripe()) continue;
    fds.clear();
    for (const Link* link : operation.links()) link->before_sleep(fds);
    const timespec sleep_time{
        0, std::chrono::nanoseconds(operation.sleep_time(Clock::now(), kSleepMax)).count()};
    ppoll(fds.data(), fds.size(), &sleep_time, nullptr);
  }
}

}  // namespace elastic
