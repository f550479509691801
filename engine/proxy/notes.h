// Notes: small records that reach one peer in order. Credits, announcements and signals are notes.
#pragma once

#include <array>
#include <deque>
#include <optional>

#include "transport/link.h"

namespace elastic {

// Names one ordered flow of frames on a link. Both ends must give the same fields but `link`, or
// the generation is revoked for a mismatch. Flows do not hold each other up.
struct Flow {
  Link* link;  // From Generation::link.
  uint32_t generation;
  Call call;
  uint8_t tag;               // From 1. A flow of puts takes kTagsPerPut tags.
  uint64_t total_bytes = 0;  // Any further number on which the ends must agree.

  Header header(uint32_t bytes) const {
    return {.generation = generation,
            .bytes = bytes,
            .tag = tag,
            .chunk_bytes = total_bytes,
            .call = call};
  }
  Flow plus(uint8_t tags) const {
    return {link, generation, call, static_cast<uint8_t>(tag + tags), total_bytes};
  }
};

using Note = std::array<uint64_t, 8>;

// These classes are for the driving thread. Their owner calls `progress` and `wake_peer` on the
// link, and may destroy them only once they are idle or the link has been reset.
class NoteSender {
 public:
  explicit NoteSender(const Flow& flow) : flow_(flow) {}

  void send(const Note& note = {});
  // How many the link has finished with.
  uint64_t completed();

 private:
  struct Entry {
    Note note;
    Payload payload;
    Outgoing outgoing;
  };

  const Flow flow_;
  std::deque<Entry> entries_;
  uint64_t completed_ = 0;
};

class NoteReceiver {
 public:
  explicit NoteReceiver(const Flow& flow) : flow_(flow) {}

  // Asks for one more note. No call takes an optional one for a sign that the peer is late.
  void expect(bool is_optional = false);
  // The next of those, if it has arrived.
  std::optional<Note> take();

 private:
  struct Entry {
    Note note;
    Incoming incoming;
  };

  const Flow flow_;
  std::deque<Entry> entries_;
};

}  // namespace elastic
