// A link whose stream is a TCP connection.
#pragma once

#include "stream_link.h"

namespace elastic {

class TcpLink final : public StreamLink {
 public:
  using StreamLink::StreamLink;

  bool data_missing() const override;
  Bulletin::Sleep before_sleep(std::vector<pollfd>& fds) const override;

 private:
  size_t write_some(std::span<const iovec> spans) override;
  size_t read_some(std::span<const iovec> spans) override;
  size_t counted(ssize_t result, std::atomic<uint64_t>& total);
};

}  // namespace elastic
