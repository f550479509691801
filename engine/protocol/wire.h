// The structures that workers send to each other. A change here, or to Ring, Mailbox or
// ControlBlock, needs a new kProtocolVersion.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>

#include "reduce/reduce.h"

namespace elastic {

static_assert(std::endian::native == std::endian::little, "structures are sent as raw bytes");

constexpr uint32_t kProtocolVersion = 7;
constexpr uint32_t kSliceBytesMax = 1 << 20;
constexpr uint32_t kTickBytesMax = 4 << 20;

// Numbered as in elastic_comm/core/calls.py. The numbers go on the wire, so append a new one before
// kCount, and give it a row in kCollectiveTraits. Nothing else depends on their order.
enum class Collective : uint8_t {
  kBarrier,
  kAllReduce,
  kBroadcast,
  kReduce,
  kAllGather,
  kReduceScatter,
  kAllToAll,
  kGather,
  kScatter,
  kSend,
  kRecv,
  kCount,
};
constexpr size_t kCollectiveCount = static_cast<size_t>(Collective::kCount);

struct CollectiveTraits {
  // How the input and the output relate. A block is as long as the signature says.
  enum Layout : uint8_t {
    kNoData,
    kOneArray,   // A rank has only an input or only an output.
    kSameShape,  // The two have one shape, and may be the same array.
    kGathers,    // The input is one block, and the output has a block for each rank.
    kScatters,   // The input has a block for each rank, and the output is one block.
    kExchanges,  // Both have a block for each rank.
  };

  Collective collective;
  const char* name;  // As in metrics.
  Layout layout;
  bool has_root = false;
  bool is_point_to_point = false;
  // The bus bandwidth of nccl-tests counts (n - 1) / n of the bytes this many times. With 0, it
  // counts all bytes once.
  uint8_t bus_passes = 0;

  constexpr bool works_in_blocks() const {
    return layout == kGathers || layout == kScatters || layout == kExchanges;
  }
};

inline constexpr auto kCollectiveTraits = [] {
  using enum Collective;
  using enum CollectiveTraits::Layout;
  return std::to_array<CollectiveTraits>({
      {.collective = kBarrier, .name = "barrier", .layout = kNoData},
      {.collective = kAllReduce, .name = "all_reduce", .layout = kSameShape, .bus_passes = 2},
      {.collective = kBroadcast, .name = "broadcast", .layout = kSameShape, .has_root = true},
      {.collective = kReduce, .name = "reduce", .layout = kSameShape, .has_root = true},
      {.collective = kAllGather, .name = "all_gather", .layout = kGathers, .bus_passes = 1},
      {.collective = kReduceScatter,
       .name = "reduce_scatter",
       .layout = kScatters,
       .bus_passes = 1},
      {.collective = kAllToAll, .name = "all_to_all", .layout = kExchanges, .bus_passes = 1},
      {.collective = kGather,
       .name = "gather",
       .layout = kGathers,
       .has_root = true,
       .bus_passes = 1},
      {.collective = kScatter,
       .name = "scatter",
       .layout = kScatters,
       .has_root = true,
       .bus_passes = 1},
      {.collective = kSend, .name = "send", .layout = kOneArray, .is_point_to_point = true},
      {.collective = kRecv, .name = "recv", .layout = kOneArray, .is_point_to_point = true},
  });
}();

constexpr const CollectiveTraits& traits_of(Collective collective) {
  return kCollectiveTraits[static_cast<size_t>(collective)];
}

static_assert(kCollectiveTraits.size() == kCollectiveCount, "each collective needs a row");
static_assert(std::ranges::all_of(kCollectiveTraits,
                                  [](const CollectiveTraits& row) {
                                    return &traits_of(row.collective) == &row;
                                  }),
              "the rows must be in the order of the collectives");

// The values of Purpose in elastic_comm/core/calls.py that the engine needs.
constexpr uint8_t kCommitPurpose = 2, kAgreePurpose = 3;

struct Signature {
  Collective collective{};
  DType dtype{};
  Reduction reduction{};
  uint8_t purpose = 0;
  uint32_t root = 0;
  uint64_t elements = 0;
  uint32_t counts_digest = 0;
  // Its rank has discarded the step and may have skipped calls, so a difference is no user error.
  uint32_t discarding = 0;

  bool pairs_with(const Signature& other) const {
    auto family = [](Collective c) { return c == Collective::kRecv ? Collective::kSend : c; };
    return family(collective) == family(other.collective) && dtype == other.dtype &&
           reduction == other.reduction && purpose == other.purpose && root == other.root &&
           elements == other.elements && counts_digest == other.counts_digest;
  }
};

// Calls in one lane run in order, and lanes run side by side. A group has one lane for its
// collectives, and for each pair of ranks one in each direction.
enum LaneKind : uint32_t { kCollectives, kUpwards, kDownwards, kLaneKinds };

// The lanes from here on belong to no group. See relay/relay.h.
constexpr uint32_t kFirstRelayLane = 0xc0000000;

struct Call {
  uint32_t lane = 0;    // The group's id * kLaneKinds + the kind.
  uint32_t number = 0;  // From 1 in each lane and generation. It wraps.
  Signature signature;

  bool is_collective() const { return lane % kLaneKinds == kCollectives; }
  bool is_relay() const { return lane >= kFirstRelayLane; }
};

// Precedes each slice on a link.
struct Header {
  uint32_t generation = 0;
  uint32_t bytes : 24 = 0;
  uint32_t tag : 8 = 0;  // Frames of one lane and tag are taken in order. Those of plans have 0.
  uint64_t chunk_bytes : 43 = 0;
  uint64_t weight : 21 = 0;  // In a chunk's first slice: how many ranks have contributed to it.
  Call call;
};
static_assert(sizeof(Header) == 48);

// Why a generation stopped.
struct Fault {
  enum Kind : uint32_t {
    kNone,
    kDied,
    kClosed,
    kSilent,
    kLeft,     // The culprit closed while a call still needed it.
    kMovedOn,  // The culprit asked for the next generation while a call still needed it.
    kTimeout,
    kRevoked,
    kAborted,
    kMismatch,
    kOutOfMemory,
    kTold,     // By the controller, which tells everybody itself.
    kSkipped,  // The culprit votes against the step, and has left out a call of a peer's.
    kInterrupted,
    kNoRail,        // For data in the culprit's GPU.
    kStrayRequest,  // In the queue of the culprit's window.
  };
  Kind kind = kNone;
  int32_t culprit = -1;
  int32_t witness = -1;
  Call call;  // Of a mismatch or a timeout, as the witness made it.
};

// Travels on a link's side channel, which data never holds up.
struct Notice {
  enum Kind : uint32_t {
    kHeartbeat,
    kWaiting,  // In `call`. Ranks whose plans never meet would not see a mismatch otherwise.
    kRevoke,
    kMyCall,  // What the sender called where there was a mismatch.
    kPause,   // The sender makes no more calls in this generation.
    kClose,
    kRegionOffered,  // With the descriptor of symmetric memory.
    kRegionMapped,
    kRegionFreed,
    kRegionUnmapped,
  };
  Kind kind = kHeartbeat;
  uint32_t generation = 0;
  uint64_t sent = 0;     // How far the sender has written its data stream.
  uint32_t entered = 0;  // The sender's latest collective in the whole group.
  uint32_t region = 0;
  uint64_t votes = 0;  // Of a pause: the number of the last vote that the sender cast.
  Call call{};
  Fault fault{};
};

}  // namespace elastic
