// A run of bytes that crosses a link as frames. A network link receives them straight into place.
#pragma once

#include "transport/link.h"

namespace elastic {

// For the thread that drives the link. It may be destroyed once it is done, or the link was reset.
class Frames {
 public:
  // Each frame has that header, with its own length.
  Frames(const Header& header, std::byte* data, size_t bytes, bool is_outgoing);

  // For a stripe: the bytes are at that offset of a file. See Payload.
  void send_from(int file, size_t offset);
  void start(Link& link);
  bool is_done();

 private:
  struct Frame {
    Payload payload;
    Outgoing outgoing;
    Incoming incoming;
  };

  const bool is_outgoing_;
  std::vector<Frame> frames_;
  size_t done_ = 0;
  bool is_spoilt_ = false;
};

}  // namespace elastic
