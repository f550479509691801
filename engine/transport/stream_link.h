// A link between hosts: frames on a stream of bytes, read and written without blocking.
#pragma once

#include <sys/uio.h>

#include <span>

#include "transport/link.h"

namespace elastic {

class StreamLink : public Link {
 public:
  StreamLink(uint64_t peer_id, int side_fd, int data_fd) : Link(peer_id, side_fd), data_(data_fd) {}

  void shut_down() override;
  int data_fd() const override { return data_.fd(); }

  bool progress() override;
  bool is_shared_memory() const override { return false; }
  bool waits() const override { return Link::waits() || receiving_; }

 protected:
  // Both move what they can without blocking, and return how many bytes that was.
  virtual size_t write_some(std::span<const iovec> spans) = 0;
  virtual size_t read_some(std::span<const iovec> spans) = 0;
  // Likewise, for a payload that has a file.
  virtual size_t write_from_file(int, size_t, size_t) { return 0; }
  // The stream has taken the last byte of this payload.
  virtual void on_written(Payload& payload) { --payload.holders; }
  void on_reset() override;
  bool wants_unread_data() const override { return !expected_.empty() || receiving_; }
  bool holds_header() const { return !in_frame_ && buffer_end_ - buffer_begin_ >= sizeof(Header); }

  Socket data_;

 private:
  // A header and a small slice come in one system call; a large slice goes straight to its place.
  static constexpr size_t kBufferBytes = 8 << 10;

  bool write_frames();
  void advance_send_queue(size_t written);
  bool read_frames();
  bool begin_frame();
  void end_frame();
  bool fill();

  size_t front_written_ = 0;
  // The rest of a frame whose call was given up. It is still sent, or the peer would lose the frame
  // boundaries.
  std::vector<std::byte> leftover_;

  std::array<std::byte, kBufferBytes> buffer_;
  size_t buffer_begin_ = 0, buffer_end_ = 0;
  bool in_frame_ = false;
  size_t remaining_ = 0;
  std::byte* cursor_ = nullptr;  // Null while a stale frame is being skipped.
  Incoming* receiving_ = nullptr;
  int64_t stalled_since_ = 0;  // When the current frame first ran out of data.
  std::optional<Early> stashing_;
};

}  // namespace elastic
