// A link's second connection, for notices.
#pragma once

#include <mutex>
#include <string>

#include "base/os.h"
#include "protocol/wire.h"

namespace elastic {

class SideChannel {
 public:
  enum class Received { kNotice, kNothing, kEnd };

  explicit SideChannel(int fd) : socket_(fd) {}

  const Socket& socket() const { return socket_; }

  // Never blocks, and any thread may call it. For a peer that does not read, heartbeats are dropped
  // and other notices are kept, up to a bound.
  void send(const Notice& notice, int attached_fd = -1);

  // Never blocks. Only one thread may call it.
  Received receive(Notice& notice, Descriptor& attached);

 private:
  size_t write(const void* data, size_t bytes, int attached_fd);

  Socket socket_;
  std::mutex mutex_;
  std::string unsent_;
  Notice partial_;
  size_t partial_bytes_ = 0;
  Descriptor partial_attached_;
};

}  // namespace elastic
