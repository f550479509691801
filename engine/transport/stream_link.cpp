#include "transport/stream_link.h"

#include <algorithm>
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

void StreamLink::shut_down() {
  Link::shut_down();
  data_.shut_down();
}

bool StreamLink::progress() {
  const bool wrote = write_frames();
  return read_frames() || wrote;
}

void StreamLink::on_reset() {
  if (front_written_) {
    const auto keep = [this](const iovec& span) {
      const auto* first = static_cast<const std::byte*>(span.iov_base);
      leftover_.insert(leftover_.end(), first, first + span.iov_len);
    };
    std::ranges::for_each(spans_of(*send_queue_.front(), std::exchange(front_written_, 0)), keep);
  }
  cursor_ = nullptr;
  receiving_ = nullptr;
  stalled_since_ = 0;
  stashing_.reset();
}

bool StreamLink::write_frames() {
  if (send_queue_.empty() || health.closed) return false;
  if (const Outgoing& front = *send_queue_.front();
      front.payload->file >= 0 && front_written_ >= sizeof(Header)) {
    const size_t done = front_written_ - sizeof(Header);
    const size_t written = write_from_file(front.payload->file, front.payload->file_offset + done,
                                           front.header.bytes - done);
    advance_send_queue(written);
    return written > 0;
  }
  iovec spans[kSpansMax];
  size_t count = 0;
  if (!leftover_.empty()) spans[count++] = {leftover_.data(), leftover_.size()};
  for (size_t i = 0; i < send_queue_.size() && count + 2 <= kSpansMax; ++i) {
    const auto [header, data] = spans_of(*send_queue_[i], i == 0 ? front_written_ : 0);
    if (header.iov_len) spans[count++] = header;
    if (send_queue_[i]->payload->file >= 0) break;
    if (data.iov_len) spans[count++] = data;
  }
  const size_t written = write_some({spans, count});
  advance_send_queue(written);
  return written > 0;
}

void StreamLink::advance_send_queue(size_t written) {
  const size_t of_leftover = std::min(written, leftover_.size());
  leftover_.erase(leftover_.begin(), leftover_.begin() + static_cast<ptrdiff_t>(of_leftover));
  front_written_ += written - of_leftover;
  while (!send_queue_.empty() &&
         front_written_ >= sizeof(Header) + send_queue_.front()->header.bytes) {
    front_written_ -= sizeof(Header) + send_queue_.front()->header.bytes;
    on_written(*send_queue_.front()->payload);
    send_queue_.pop_front();
  }
}

bool StreamLink::read_frames() {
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
    } else if (holds_header()) {
      if (!begin_frame()) break;
    } else if (!fill()) {
      if (receiving_ && !stalled_since_) stalled_since_ = nanoseconds_of(Clock::now());
      break;
    }
    moved = true;
  }
  return moved;
}

bool StreamLink::begin_frame() {
  Header header;
  std::memcpy(&header, buffer_.data() + buffer_begin_, sizeof header);
  Incoming* incoming = nullptr;
  switch (classify(header, incoming)) {
    case Arrival::kNotYet:
      return false;
    case Arrival::kExpected:
      receiving_ = incoming;
      cursor_ = incoming->destination;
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

void StreamLink::end_frame() {
  in_frame_ = false;
  cursor_ = nullptr;
  if (Incoming* incoming = std::exchange(receiving_, nullptr)) {
    incoming->data = incoming->destination;
    incoming->arrived = true;
    if (const int64_t since = std::exchange(stalled_since_, 0))
      add_to(receive_nanoseconds, nanoseconds_of(Clock::now()) - since);
  } else if (stashing_) {
    stash(*std::exchange(stashing_, std::nullopt));
  }
}

bool StreamLink::fill() {
  buffer_end_ -= buffer_begin_;
  std::memmove(buffer_.data(), buffer_.data() + std::exchange(buffer_begin_, 0), buffer_end_);
  const size_t direct = cursor_ ? remaining_ : 0;
  iovec spans[] = {{cursor_, direct}, {buffer_.data() + buffer_end_, kBufferBytes - buffer_end_}};
  const size_t got = read_some(std::span(spans).subspan(direct ? 0 : 1));
  const size_t placed = std::min(got, direct);
  if (placed) cursor_ += placed, remaining_ -= placed;
  buffer_end_ += got - placed;
  return got > 0;
}

}  // namespace elastic
