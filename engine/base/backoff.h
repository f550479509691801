// Decides whether a thread that waits for its peers spins, yields its core, or sleeps.
#pragma once

#include <sched.h>

#include <algorithm>

#include "base/os.h"

namespace elastic {

class Backoff {
 public:
  enum Contention {
    kNone,     // No peer needs this core.
    kUnknown,  // A peer might.
    kCertain,
  };

  void on_progress() {
    idle_since_ = {};
    idle_yields_ = 0;
  }

  // Waits a moment, or returns false if it is time to sleep.
  bool wait(Clock::time_point now, Contention contention) {
    if (idle_since_ == Clock::time_point{}) idle_since_ = now;
    const auto idle = now - idle_since_;
    if (idle >= kAwakeMax) return false;
    if (contention == kNone || (contention == kUnknown && idle < kSpinIfUnknown)) {
      relax();
      return true;
    }
    if (now < no_yield_until_) return false;
    // The scheduler may keep passing over the peer that is needed, but not while this one sleeps.
    if (contention == kCertain && ++idle_yields_ > kIdleYieldsMax) return false;
    sched_yield();
    // A peer that waits gives the core back at once. Other work keeps it for a whole time slice,
    // where a sleeper would have been woken sooner. One slow yield may be chance.
    const auto back = Clock::now();
    slow_yields_ =
        back - now > kSlowYield ? slow_yields_ + kSlowYieldWeight : std::max(slow_yields_ - 1, 0);
    if (slow_yields_ >= kSlowYieldsMax) {
      slow_yields_ = kSlowYieldsMax - kSlowYieldWeight;
      no_yield_until_ = back + kYieldPause;
    }
    return true;
  }

  static void relax() {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
  }

 private:
  static constexpr std::chrono::microseconds kSpinIfUnknown{10};
  // Waking a sleeper takes tens of microseconds, which is little after a wait as long as this.
  static constexpr std::chrono::microseconds kAwakeMax{1000};
  static constexpr std::chrono::microseconds kSlowYield{700};
  static constexpr std::chrono::milliseconds kYieldPause{20};
  static constexpr int kIdleYieldsMax = 16;
  static constexpr int kSlowYieldWeight = 16, kSlowYieldsMax = 48;

  Clock::time_point idle_since_{}, no_yield_until_{};
  int slow_yields_ = 0, idle_yields_ = 0;
};

}  // namespace elastic
