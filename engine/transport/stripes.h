// A link's stripes: further TCP connections that carry only the bytes of puts. One connection is as
// fast as the core that copies for it. They last as long as the link.
#pragma once

#include <array>
#include <atomic>
#include <memory>
#include <mutex>

namespace elastic {

class Link;

constexpr size_t kStripesMax = 16;

class Stripes {
 public:
  struct Stripe {
    std::shared_ptr<Link> link;
    // For core/stripe_pool.h.
    int thread = -1;
    uint32_t generation = 0;
  };

  // Any thread may call these. Stripes are numbered from 0, and may be added in any order.
  void add(size_t number, std::shared_ptr<Link> link);
  bool has(size_t number) const;
  // How many there are before the first that is missing.
  size_t count() const { return count_.load(std::memory_order_acquire); }
  void shut_down() const;
  // Whether one has ended, or what it last sent is not getting through.
  bool is_stuck() const;

  Stripe& operator[](size_t number) { return stripes_[number]; }

 private:
  mutable std::mutex mutex_;
  std::array<Stripe, kStripesMax> stripes_;
  std::atomic<size_t> count_{0};
};

}  // namespace elastic
