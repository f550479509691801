// A link whose stream is a TCP connection.
#pragma once

#include <mutex>

#include "transport/stream_link.h"

namespace elastic {

class TcpLink final : public StreamLink {
 public:
  using StreamLink::StreamLink;

  // Stripes are further connections, numbered from 1, that last as long as this link. Any thread
  // may use these two methods. See core/stripe_pool.h.
  void add_stripe(size_t number, int fd);
  std::shared_ptr<TcpLink> stripe(size_t number) const;

  void shut_down() override;
  bool data_missing() const override;
  bool stripe_is_stuck() const override;
  ControlBlock::Sleep before_sleep(std::vector<pollfd>& fds) const override;

 private:
  size_t write_some(std::span<const iovec> spans) override;
  size_t read_some(std::span<const iovec> spans) override;
  size_t counted(ssize_t result, std::atomic<uint64_t>& total);

  mutable std::mutex stripes_mutex_;
  std::map<size_t, std::shared_ptr<TcpLink>> stripes_;
};

}  // namespace elastic
