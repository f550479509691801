// The threads that move the bytes of stripes. See transport/stripes.h.
#pragma once

#include <thread>

#include "core/generation.h"
#include "transport/frames.h"

namespace elastic {

class StripePool {
 public:
  // One stripe's share of a put.
  struct Job {
    std::shared_ptr<Generation> generation;
    int peer_rank;
    std::shared_ptr<Link> stripe;
    Frames frames;
    bool is_first = false;  // Of its generation, on that stripe.
    std::atomic<bool> is_done{false};
  };

  // It rings the segment's doorbell when a job is done.
  explicit StripePool(std::shared_ptr<Segment> segment) : segment_(std::move(segment)) {}

  // For the driving thread. A stripe stays with the thread that it gets first, one of `threads`.
  void submit(Stripes::Stripe& stripe, std::shared_ptr<Job> job, size_t threads);
  // Returns once no thread touches the memory of a generation that has stopped.
  void cancel_stopped();
  void stop();

 private:
  class StripeThread {
   public:
    explicit StripeThread(const Doorbell& on_done);
    ~StripeThread();
    void submit(std::shared_ptr<Job> job);
    void cancel_stopped();

   private:
    void work();
    bool pass(std::vector<pollfd>& fds);
    void admit();

    const Doorbell& on_done_;
    Doorbell doorbell_;
    std::atomic<bool> stopping_{false};
    std::mutex queue_mutex_;
    std::vector<std::shared_ptr<Job>> queue_;
    std::mutex running_mutex_;  // Held while it moves bytes.
    std::vector<std::shared_ptr<Job>> running_;
    std::vector<Link*> links_;
    std::thread thread_;
  };

  const std::shared_ptr<Segment> segment_;
  std::mutex mutex_;
  std::array<std::unique_ptr<StripeThread>, kStripesMax> threads_;
  size_t assigned_ = 0;
};

}  // namespace elastic
