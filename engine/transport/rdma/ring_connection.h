// A connection that writes pieces of a stream into a peer's ring: an RDMA rail, or the TCP
// fallback.
#pragma once

#include <poll.h>

#include <atomic>
#include <vector>

#include "transport/rdma/device_region.h"
#include "transport/segment.h"

namespace elastic {

// Byte `p` of a stream passes through offset `p % kBytes` of the sender's `out` and the
// receiver's `in`, so a piece lands in the same place whichever connection brings it.
class Rings {
 public:
  static constexpr size_t kBytes = 1 << 20;
  static constexpr size_t kPieceBytesMax = 64 << 10;
  // Each ring is followed by room for a proof, a test write. It is larger than any MTU, so that it
  // also fails on a path whose MTU is too small.
  static constexpr size_t kProofBytes = 8 << 10;
  static constexpr size_t kHalfBytes = kBytes + kProofBytes;

  std::byte* out() const { return memory_.data(); }
  std::byte* in() const { return memory_.data() + kHalfBytes; }

 private:
  const Mapping memory_{Descriptor::shared_memory("elastic-comm-rails", 2 * kHalfBytes).fd(),
                        Mapping::kWritable, 2 * kHalfBytes};
};

// Travels with each write: what it is, and the low bits of a number.
struct Tag {
  enum Kind : uint32_t {
    kData,    // From this position in the stream.
    kCredit,  // The receiver has read the stream up to this position.
    kDead,    // The rail of this id takes no more writes at the sender's end.
  };
  static constexpr int kKindBits = 2, kNumberBits = 32 - kKindBits;

  static Tag of(Kind kind, uint64_t number) {
    return {kind << kNumberBits | static_cast<uint32_t>(number % (1u << kNumberBits))};
  }
  Kind kind() const { return Kind{bits >> kNumberBits}; }
  uint32_t number() const { return bits % (1u << kNumberBits); }
  size_t offset() const { return bits % Rings::kBytes; }
  int32_t distance_from(uint64_t position) const {
    return static_cast<int32_t>((bits - static_cast<uint32_t>(position)) << kKindBits) >> kKindBits;
  }

  uint32_t bits;
};

// A part of the stream that does not wrap round the ring.
struct Piece {
  uint64_t position;
  uint32_t bytes = 0;
  // Set while its bytes are in symmetric or a GPU's memory only, and not in the ring.
  const std::byte* zero_copy_source = nullptr;
  const Region* region = nullptr;
  const DeviceRegion* device = nullptr;
  class RingConnection* connection = nullptr;  // Null until it is posted, or if its rail fails.
  bool open = false;                           // It may still grow.
  bool confirmed = false;

  // Copies the piece into the ring. Bytes in GPU memory are dropped instead, which is safe only
  // once their call has ended.
  void stage(const Rings& rings) {
    const std::byte* source = std::exchange(zero_copy_source, nullptr);
    if (std::exchange(device, nullptr) || !source) return;
    copy_bytes(rings.out() + position % Rings::kBytes, source, bytes);
  }
};

// For the driving thread only.
class RingConnection {
 public:
  struct Listener {
    virtual void on_confirmed(const RingConnection& connection, uint64_t position) = 0;
    virtual void on_arrived(Tag tag, uint32_t bytes) = 0;
    virtual bool has_arrived(Tag tag) const = 0;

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
