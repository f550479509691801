#include "transport/frames.h"

namespace elastic {

Frames::Frames(const Header& header, std::byte* data, size_t bytes, bool is_outgoing)
    : is_outgoing_(is_outgoing), frames_((bytes + kSliceBytesMax - 1) / kSliceBytesMax) {
  for (size_t offset = 0; Frame & frame : frames_) {
    Header own = header;
    own.bytes = static_cast<uint32_t>(std::min<size_t>(bytes - offset, kSliceBytesMax));
    frame.payload.data = frame.incoming.destination = data + offset;
    frame.outgoing.header = frame.incoming.expected = own;
    frame.outgoing.payload = &frame.payload;
    offset += own.bytes;
  }
}

void Frames::send_from(int file, size_t offset) {
  for (Frame& frame : frames_) {
    frame.payload.file = file;
    frame.payload.file_offset = std::exchange(offset, offset + frame.outgoing.header.bytes);
  }
}

void Frames::start(Link& link) {
  for (Frame& frame : frames_) {
    frame.outgoing.link = frame.incoming.link = &link;
    is_outgoing_ ? link.send(frame.outgoing) : link.expect(frame.incoming);
  }
}

bool Frames::is_done() {
  for (; done_ < frames_.size(); ++done_) {
    Incoming& incoming = frames_[done_].incoming;
    if (is_outgoing_ ? frames_[done_].payload.holders > 0 : !incoming.arrived) return false;
    if (is_outgoing_) continue;
    // It is in the peer's memory, or came before it was expected.
    if (incoming.data != incoming.destination)
      copy_bytes(incoming.destination, incoming.data, incoming.expected.bytes);
    // The peer has then given up the generation, and a notice will say why.
    is_spoilt_ |= !incoming.link->release(incoming);
  }
  return !is_spoilt_;
}

}  // namespace elastic
