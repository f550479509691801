// A connection that writes pieces of a stream into a peer's ring: an RDMA rail, or the TCP
// fallback.
#pragma once

#include <poll.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <stdexcept>
#include <vector>

#include "transport/segment.h"

namespace elastic {

// Byte `p` of a stream passes through offset `p % bytes` of the sender's `out` and the
// receiver's `in`, so a piece lands in the same place whichever connection brings it.
class Rings {
 public:
  static constexpr size_t kBytesMin = 64 << 10, kBytesMax = 1 << 20;
  static constexpr size_t kPieceBytesMax = 64 << 10;
  // Each ring is followed by room for a proof, a test write. It is larger than any MTU, so that it
  // also fails on a path whose MTU is too small.
  static constexpr size_t kProofBytes = 8 << 10;
  // Pieces from this size on are bulk. After the proof, each has a word for its length.
  static constexpr size_t kBulkBytesMin = 8 << 10, kLengthsBytes = 4 << 10;
  static_assert(kBytesMax / kBulkBytesMin * sizeof(uint32_t) < kLengthsBytes,
                "the last byte takes what a flush reads");

  explicit Rings(size_t bytes) : bytes(checked_size(bytes)) {}

  const size_t bytes;
  const size_t half_bytes = bytes + kProofBytes + kLengthsBytes;
  const size_t piece_bytes_max = std::min(bytes / 4, kPieceBytesMax);
  // How many a rail keeps posted. Each piece and each notice takes one.
  const size_t receives = std::max<size_t>(bytes >> 10, 256);

  std::byte* out() const { return memory_.data(); }
  std::byte* in() const { return memory_.data() + half_bytes; }
  size_t offset_of(uint64_t position) const { return position & (bytes - 1); }
  size_t length_offset_of(uint64_t position) const {
    return bytes + kProofBytes + offset_of(position) / kBulkBytesMin * sizeof(uint32_t);
  }

 private:
  static size_t checked_size(size_t bytes) {
    if (std::has_single_bit(bytes) && bytes >= kBytesMin && bytes <= kBytesMax) return bytes;
    throw std::invalid_argument("a ring's size must be a power of two from 64 KiB to 1 MiB");
  }

  const Mapping memory_{Descriptor::shared_memory("elastic-comm-rails", 2 * half_bytes).fd(),
                        Mapping::kWritable, 2 * half_bytes};
};

// Travels with each write: what it is, and a number.
struct Tag {
  enum Kind : uint32_t {
    kData,    // From this position in the stream.
    kCredit,  // The receiver has read the stream up to this position.
    kDead,    // The rail of this id takes no more writes at the sender's end.
    kBulk,    // Data that came in the write before this one, which brings only its length.
  };
  static constexpr int kKindBits = 2, kNumberBits = 32 - kKindBits;

  // A rail has room only for the number's low bits.
  uint32_t immediate() const {
    return kind << kNumberBits | static_cast<uint32_t>(number % (1u << kNumberBits));
  }
  static Kind kind_of(uint32_t immediate) { return Kind{immediate >> kNumberBits}; }
  static Tag nearest_to(uint64_t number, uint32_t immediate) {
    const auto shifted = (immediate - static_cast<uint32_t>(number)) << kKindBits;
    return {kind_of(immediate), number + (static_cast<int32_t>(shifted) >> kKindBits)};
  }

  Kind kind;
  uint64_t number;
};

// A part of the stream that does not wrap round the ring.
struct Piece {
  uint64_t position;
  uint32_t bytes = 0;
  // Set while its bytes are in symmetric memory only, and not in the ring.
  const std::byte* zero_copy_source = nullptr;
  const Region* region = nullptr;
  class RingConnection* connection = nullptr;  // Null until it is posted, or if its rail fails.
  bool open = false;                           // It may still grow.
  bool confirmed = false;

  // Copies the piece into the ring.
  void stage(const Rings& rings) {
    const std::byte* source = std::exchange(zero_copy_source, nullptr);
    if (source) copy_bytes(rings.out() + rings.offset_of(position), source, bytes);
  }
};

// For the driving thread only.
class RingConnection {
 public:
  struct Listener {
    virtual void on_confirmed(const RingConnection& connection, uint64_t position) = 0;
    virtual void on_arrived(Tag tag, uint32_t bytes) = 0;
    virtual bool has_arrived(uint64_t position) const = 0;
    virtual Tag tag_of(uint32_t immediate) const = 0;

   protected:
    ~Listener() = default;
  };

  virtual ~RingConnection() = default;

  virtual void post(Piece& piece) = 0;
  virtual void post_notice(Tag tag) = 0;
  // Says whether anything happened.
  virtual bool poll(Listener& listener) = 0;
  virtual void before_sleep(std::vector<pollfd>& fds) = 0;
};

}  // namespace elastic
