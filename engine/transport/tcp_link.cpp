#include "transport/tcp_link.h"

#include <sys/ioctl.h>
#include <sys/sendfile.h>
#include <sys/socket.h>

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

// For stripes only: their sockets do not block, and their threads take no SIGPIPE.
size_t TcpLink::write_from_file(int file, size_t offset, size_t bytes) {
  auto position = static_cast<off_t>(offset);
  return counted(sendfile(data_.fd(), file, &position, bytes), sent_);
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
