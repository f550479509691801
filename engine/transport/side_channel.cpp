#include "transport/side_channel.h"

#include <sys/socket.h>

#include <cerrno>
#include <cstring>

namespace elastic {
namespace {

constexpr size_t kUnsentBytesMax = 1 << 20;

struct Message {
  Message(const void* data, size_t bytes) : span{const_cast<void*>(data), bytes} {
    header.msg_iov = &span;
    header.msg_iovlen = 1;
  }
  void make_room_for_descriptor() {
    header.msg_control = control;
    header.msg_controllen = sizeof control;
  }

  iovec span;
  msghdr header{};
  alignas(cmsghdr) char control[CMSG_SPACE(sizeof(int))]{};
};

}  // namespace

size_t SideChannel::write(const void* data, size_t bytes, int attached_fd) {
  Message message(data, bytes);
  if (attached_fd >= 0) {
    message.make_room_for_descriptor();
    cmsghdr* rights = CMSG_FIRSTHDR(&message.header);
    rights->cmsg_level = SOL_SOCKET;
    rights->cmsg_type = SCM_RIGHTS;
    rights->cmsg_len = CMSG_LEN(sizeof(int));
    std::memcpy(CMSG_DATA(rights), &attached_fd, sizeof(int));
  }
  // The reading side reports a broken connection.
  const ssize_t written = sendmsg(socket_.fd(), &message.header, MSG_DONTWAIT | MSG_NOSIGNAL);
  return written < 0 ? 0 : static_cast<size_t>(written);
}

void SideChannel::send(const Notice& notice, int attached_fd) {
  std::lock_guard lock(mutex_);
  if (!unsent_.empty()) unsent_.erase(0, write(unsent_.data(), unsent_.size(), -1));
  const size_t written = unsent_.empty() ? write(&notice, sizeof notice, attached_fd) : 0;
  const bool dispensable = notice.kind == Notice::kHeartbeat || notice.kind == Notice::kWaiting ||
                           notice.kind == Notice::kRegionOffered;
  if (written == 0 && dispensable) return;
  if (unsent_.size() > kUnsentBytesMax) return socket_.shut_down();
  unsent_.append(reinterpret_cast<const char*>(&notice) + written, sizeof notice - written);
}

SideChannel::Received SideChannel::receive(Notice& notice, Descriptor& attached) {
  while (partial_bytes_ < sizeof partial_) {
    Message message(reinterpret_cast<char*>(&partial_) + partial_bytes_,
                    sizeof partial_ - partial_bytes_);
    message.make_room_for_descriptor();
    const ssize_t got = recvmsg(socket_.fd(), &message.header, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
    if (got < 0 && (errno == EAGAIN || errno == EINTR)) return Received::kNothing;
    if (got <= 0) return Received::kEnd;
    partial_bytes_ += static_cast<size_t>(got);
    if (cmsghdr* rights = CMSG_FIRSTHDR(&message.header);
        rights && rights->cmsg_type == SCM_RIGHTS) {
      int fd;
      std::memcpy(&fd, CMSG_DATA(rights), sizeof fd);
      partial_attached_ = Descriptor(fd);
    }
  }
  partial_bytes_ = 0;
  notice = partial_;
  attached = std::exchange(partial_attached_, Descriptor());
  return Received::kNotice;
}

}  // namespace elastic
