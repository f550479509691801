// The thread pool that runs the stripes of proxy calls. The driver runs the first stripe itself.
//
// A TCP connection is as fast as the core that copies for it. So a large call is split into
// stripes, each with connections and a thread of its own, which all run the same plan.
#pragma once

#include <condition_variable>
#include <deque>
#include <thread>

#include "core/operation.h"

namespace elastic {

class StripePool {
 public:
  // Stripes run in the order in which they come. They must all end by the time of the destructor.
  void submit(size_t stripe, std::unique_ptr<Operation> operation);

 private:
  class StripeThread {
   public:
    StripeThread();
    ~StripeThread();
    void submit(std::unique_ptr<Operation> operation);

   private:
    void work();
    void run(Operation& operation);

    std::mutex mutex_;
    std::condition_variable has_work_;
    std::deque<std::unique_ptr<Operation>> queue_;
    bool stopping_ = false;
    std::thread thread_;
  };

  std::array<std::unique_ptr<StripeThread>, kStripesMax> threads_;
};

}  // namespace elastic
