#include "transport/stripes.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include <algorithm>

#include "transport/link.h"

namespace elastic {

void Stripes::add(size_t number, std::shared_ptr<Link> link) {
  std::lock_guard lock(mutex_);
  if (!stripes_.at(number).link) stripes_[number].link = std::move(link);
  while (count_ < kStripesMax && stripes_[count_].link) ++count_;
}

bool Stripes::has(size_t number) const {
  std::lock_guard lock(mutex_);
  return stripes_.at(number).link != nullptr;
}

void Stripes::shut_down() const {
  std::lock_guard lock(mutex_);
  for (const Stripe& stripe : stripes_) {
    if (stripe.link) stripe.link->shut_down();
  }
}

// A peer that merely does not read closes its window, which takes no retransmission.
bool Stripes::is_stuck() const {
  std::lock_guard lock(mutex_);
  return std::ranges::any_of(stripes_, [](const Stripe& stripe) {
    tcp_info info{};
    socklen_t bytes = sizeof info;
    return stripe.link &&
           getsockopt(stripe.link->data_fd(), IPPROTO_TCP, TCP_INFO, &info, &bytes) == 0 &&
           (info.tcpi_state != TCP_ESTABLISHED || (info.tcpi_retransmits && info.tcpi_unacked));
  });
}

}  // namespace elastic
