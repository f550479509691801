// A rail is one way to a peer. It writes pieces of a stream into that peer's ring.
#pragma once

#include <poll.h>

#include <atomic>
#include <vector>

#include "segment.h"

namespace elastic {

// Byte `p` of a stream passes through offset `p % kBytes` of the sender's `out` and the
// receiver's `in`, so a piece lands in the same place whichever rail brings it.
class Rings {
 public:
  static constexpr size_t kBytes = 1 << 20;
  static constexpr size_t kPieceBytesMax = 64 << 10;
  // Follows each ring. It is larger than any MTU, so that a proof also finds a path that is narrow.
  static constexpr size_t kProofBytes = 8 << 10;
  static constexpr size_t kHalfBytes = kBytes + kProofBytes;

  std::byte* out() const { return memory_.data(); }
  std::byte* in() const { return memory_.data() + kHalfBytes; }

 private:
  const Mapping memory_{Descriptor::shared_memory("elastic-comm-rails", 2 * kHalfBytes).fd(),
                        Mapping::kWritable, 2 * kHalfBytes};
};

// Travels with each write: the low bits of a position in the stream, and what it is.
struct Tag {
  static constexpr uint32_t kCredit = 1u << 31;  // The receiver has read the stream up to there.

  static Tag of(uint64_t position, uint32_t kind = 0) {
    return {(static_cast<uint32_t>(position) & ~kCredit) | kind};
  }
  bool is_credit() const { return bits & kCredit; }
  size_t offset() const { return bits % Rings::kBytes; }
  int32_t distance_from(uint64_t position) const {
    return static_cast<int32_t>((bits - static_cast<uint32_t>(position)) << 1) >> 1;
  }

  uint32_t bits;
};

// A part of the stream that does not wrap round the ring.
struct Piece {
  uint64_t position;
  uint32_t bytes = 0;
  // Set while its bytes are in symmetric memory only, and not in the ring.
  const std::byte* borrowed = nullptr;
  const Region* region = nullptr;
  class Rail* rail = nullptr;  // Null until it is posted, and again if that rail fails.
  bool open = false;           // It may still grow.
  bool confirmed = false;

  void stage(const Rings& rings) {
    if (!borrowed) return;
    copy_bytes(rings.out() + position % Rings::kBytes, std::exchange(borrowed, nullptr), bytes);
  }
};

// For the driving thread only.
class Rail {
 public:
  struct Listener {
    virtual void on_confirmed(const Rail& rail, uint64_t position) = 0;
    virtual void on_arrived(Tag tag, uint32_t bytes) = 0;
    virtual bool has_arrived(Tag tag) const = 0;

   protected:
    ~Listener() = default;
  };

  virtual ~Rail() = default;

  virtual void post(Piece& piece) = 0;
  virtual void post_credit(Tag tag) = 0;
  // Says whether anything happened.
  virtual bool poll(Listener& listener) = 0;
  virtual void before_sleep(std::vector<pollfd>& fds) = 0;
};

}  // namespace elastic
