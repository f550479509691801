#include "transport/tcp_link.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

#include <algorithm>
#include <cerrno>

namespace elastic {
namespace {

msghdr message_of(std::span<const iovec> spans) {
  msghdr message{};
  message.msg_iov = const_cast<iovec*>(spans.data());
  message.msg_iovlen = spans.size();
  return message;
}

}  // namespace

// A stripe sends no notices, so its one connection is passed as the side channel too.
void TcpLink::add_stripe(size_t number, int fd) {
  std::lock_guard lock(stripes_mutex_);
  stripes_.try_emplace(number, std::make_shared<TcpLink>(peer_id, fd, fd));
}

std::shared_ptr<TcpLink> TcpLink::stripe(size_t number) const {
  std::lock_guard lock(stripes_mutex_);
  const auto found = stripes_.find(number);
  return found == stripes_.end() ? nullptr : found->second;
}

void TcpLink::shut_down() {
  StreamLink::shut_down();
  std::lock_guard lock(stripes_mutex_);
  for (const auto& [number, stripe] : stripes_) stripe->shut_down();
}

// A peer that merely does not read closes its window, which takes no retransmission.
bool TcpLink::stripe_is_stuck() const {
  std::lock_guard lock(stripes_mutex_);
  return std::ranges::any_of(stripes_, [](const auto& entry) {
    tcp_info info{};
    socklen_t bytes = sizeof info;
    return getsockopt(entry.second->data_fd(), IPPROTO_TCP, TCP_INFO, &info, &bytes) == 0 &&
           (info.tcpi_state != TCP_ESTABLISHED || (info.tcpi_retransmits && info.tcpi_unacked));
  });
}

bool TcpLink::data_missing() const {
  int readable = 0;
  ioctl(data_.fd(), FIONREAD, &readable);
  return readable == 0 && received() < health.peer_sent;
}

ControlBlock::Sleep TcpLink::before_sleep(std::vector<pollfd>& fds) const {
  // A header that waits in the buffer is one that cannot be taken yet: more data would not help.
  const bool reads = wants_unread_data() && !holds_header();
  const int events = (send_queue_.empty() ? 0 : POLLOUT) | (reads ? POLLIN : 0);
  if (events && !health.data_ended) fds.push_back({data_.fd(), static_cast<short>(events), 0});
  return ControlBlock::kAwake;
}

size_t TcpLink::write_some(std::span<const iovec> spans) {
  const msghdr message = message_of(spans);
  return counted(sendmsg(data_.fd(), &message, MSG_DONTWAIT | MSG_NOSIGNAL), sent_);
}

size_t TcpLink::read_some(std::span<const iovec> spans) {
  msghdr message = message_of(spans);
  return counted(spans.size() > 1
                     ? recvmsg(data_.fd(), &message, MSG_DONTWAIT)
                     : recv(data_.fd(), spans[0].iov_base, spans[0].iov_len, MSG_DONTWAIT),
                 received_);
}

size_t TcpLink::counted(ssize_t result, std::atomic<uint64_t>& total) {
  if (result > 0) {
    add_to(total, result);
    return static_cast<size_t>(result);
  }
  // The monitor decides whether this is a fault or an orderly close.
  if (result == 0 || (errno != EAGAIN && errno != EINTR)) health.data_ended = true;
  return 0;
}

}  // namespace elastic
