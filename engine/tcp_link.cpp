#include "tcp_link.h"

#include <sys/ioctl.h>
#include <sys/socket.h>

#include <cerrno>
#include <cstring>

namespace elastic {
namespace {

constexpr size_t kSpansMax = 64;

// The parts of a frame that are not among its first `skip` bytes.
std::array<iovec, 2> spans_of(const Outgoing& outgoing, size_t skip) {
  const size_t of_header = std::min(skip, sizeof(Header));
  auto* header = reinterpret_cast<std::byte*>(const_cast<Header*>(&outgoing.header));
  auto* data = const_cast<std::byte*>(outgoing.payload->data);
  return {{{header + of_header, sizeof(Header) - of_header},
           {data + (skip - of_header), outgoing.header.bytes - (skip - of_header)}}};
}

}  // namespace

void TcpLink::shut_down() {
  Link::shut_down();
  data_.shut_down();
}

bool TcpLink::data_missing() const {
  int readable = 0;
  ioctl(data_.fd(), FIONREAD, &readable);
  return readable == 0 && received() < health.peer_sent;
}

bool TcpLink::progress() {
  const bool wrote = write_frames();
  return read_frames() || wrote;
}

Bulletin::Sleep TcpLink::before_sleep(std::vector<pollfd>& fds) const {
  // A header that waits in the buffer is one that cannot be taken yet: more data would not help.
  const bool blocked = !in_frame_ && buffer_end_ - buffer_begin_ >= sizeof(Header);
  const int events =
      (outbox_.empty() ? 0 : POLLOUT) | (wants_unread_data() && !blocked ? POLLIN : 0);
  if (events && !health.data_ended) fds.push_back({data_.fd(), static_cast<short>(events), 0});
  return Bulletin::kAwake;
}

void TcpLink::on_reset() {
  if (front_written_) {
    for (const iovec& span : spans_of(*outbox_.front(), std::exchange(front_written_, 0))) {
      const auto* first = static_cast<const std::byte*>(span.iov_base);
      leftover_.insert(leftover_.end(), first, first + span.iov_len);
    }
  }
  cursor_ = nullptr;
  landing_ = nullptr;
  trickles_since_ = 0;
  stashing_.reset();
}

size_t TcpLink::counted(ssize_t result, std::atomic<uint64_t>& total) {
  if (result > 0) {
    total.store(total.load(std::memory_order_relaxed) + result, std::memory_order_relaxed);
    return static_cast<size_t>(result);
  }
  // The monitor decides whether this is a fault or a goodbye.
  if (result == 0 || (errno != EAGAIN && errno != EINTR)) health.data_ended = true;
  return 0;
}

bool TcpLink::write_frames() {
  if (outbox_.empty() || health.closed) return false;
  iovec spans[kSpansMax];
  size_t count = 0;
  if (!leftover_.empty()) spans[count++] = {leftover_.data(), leftover_.size()};
  for (size_t i = 0; i < outbox_.size() && count + 2 <= kSpansMax; ++i) {
    for (const iovec& span : spans_of(*outbox_[i], i == 0 ? front_written_ : 0)) {
      if (span.iov_len) spans[count++] = span;
    }
  }
  msghdr message{};
  message.msg_iov = spans;
  message.msg_iovlen = count;
  const size_t written = counted(sendmsg(data_.fd(), &message, MSG_DONTWAIT | MSG_NOSIGNAL), sent_);
  advance_outbox(written);
  return written > 0;
}

void TcpLink::advance_outbox(size_t written) {
  const size_t of_leftover = std::min(written, leftover_.size());
  leftover_.erase(leftover_.begin(), leftover_.begin() + static_cast<ptrdiff_t>(of_leftover));
  front_written_ += written - of_leftover;
  while (!outbox_.empty() && front_written_ >= sizeof(Header) + outbox_.front()->header.bytes) {
    front_written_ -= sizeof(Header) + outbox_.front()->header.bytes;
    --outbox_.front()->payload->holders;
    outbox_.pop_front();
  }
}

bool TcpLink::read_frames() {
  bool moved = false;
  while (wants_unread_data()) {
    const size_t buffered = buffer_end_ - buffer_begin_;
    if (in_frame_ && remaining_ == 0) {
      end_frame();
    } else if (in_frame_ && buffered) {
      const size_t bytes = std::min(buffered, remaining_);
      if (cursor_) cursor_ = std::copy_n(buffer_.data() + buffer_begin_, bytes, cursor_);
      buffer_begin_ += bytes;
      remaining_ -= bytes;
    } else if (!in_frame_ && buffered >= sizeof(Header)) {
      if (!begin_frame()) break;
    } else if (!fill()) {
      if (landing_ && !trickles_since_) trickles_since_ = nanoseconds_of(Clock::now());
      break;
    }
    moved = true;
  }
  return moved;
}

bool TcpLink::begin_frame() {
  Header header;
  std::memcpy(&header, buffer_.data() + buffer_begin_, sizeof header);
  Incoming* incoming = nullptr;
  switch (classify(header, incoming)) {
    case Arrival::kNotYet:
      return false;
    case Arrival::kExpected:
      landing_ = incoming;
      cursor_ = incoming->landing;
      break;
    case Arrival::kStash:
      stashing_ = Early{header, std::vector<std::byte>(header.bytes)};
      cursor_ = stashing_->data.data();
      break;
    case Arrival::kStale:
      cursor_ = nullptr;
  }
  buffer_begin_ += sizeof header;
  remaining_ = header.bytes;
  in_frame_ = true;
  return true;
}

void TcpLink::end_frame() {
  in_frame_ = false;
  cursor_ = nullptr;
  if (Incoming* incoming = std::exchange(landing_, nullptr)) {
    incoming->data = incoming->landing;
    incoming->arrived = true;
    if (const int64_t since = std::exchange(trickles_since_, 0))
      add_to(trickle_nanoseconds, nanoseconds_of(Clock::now()) - since);
  } else if (stashing_) {
    stash(*std::exchange(stashing_, std::nullopt));
  }
}

bool TcpLink::fill() {
  buffer_end_ -= buffer_begin_;
  std::memmove(buffer_.data(), buffer_.data() + std::exchange(buffer_begin_, 0), buffer_end_);
  const size_t direct = cursor_ ? remaining_ : 0;
  iovec spans[] = {{cursor_, direct}, {buffer_.data() + buffer_end_, kBufferBytes - buffer_end_}};
  msghdr message{};
  message.msg_iov = spans;
  message.msg_iovlen = 2;
  const size_t got =
      counted(direct ? recvmsg(data_.fd(), &message, MSG_DONTWAIT)
                     : recv(data_.fd(), spans[1].iov_base, spans[1].iov_len, MSG_DONTWAIT),
              received_);
  const size_t landed = std::min(got, direct);
  if (landed) cursor_ += landed, remaining_ -= landed;
  buffer_end_ += got - landed;
  return got > 0;
}

}  // namespace elastic
