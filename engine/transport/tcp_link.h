// A link whose stream is a TCP connection.
#pragma once

#include "transport/stream_link.h"

namespace elastic {

class TcpLink final : public StreamLink {
 public:
  using StreamLink::StreamLink;

  bool data_missing() const override;
  ControlBlock::Sleep before_sleep(std::vector<pollfd>& fds) const override;

 private:
  size_t write_some(std::span<const iovec> spans) override;
  size_t read_some(std::span<const iovec> spans) override;
  size_t write_from_file(int file, size_t offset, size_t bytes) override;
  size_t counted(ssize_t result, std::atomic<uint64_t>& total);
};

}  // namespace elastic
