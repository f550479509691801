// One rank's part in a call between hosts, as elastic_comm/cuda/internode/schedule.py describes it.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

namespace elastic {

// How many bytes something has in each round.
struct Extent {
  uint64_t left, stride, piece;

  uint64_t bytes(uint64_t round) const {
    return std::min(left - std::min(left, round * stride), piece);
  }
};

// Where those bytes are.
struct Place {
  enum Area : uint32_t { kInput, kOutput, kNetwork, kFirstWork };

  uint32_t area;
  uint64_t offset, stride;
  uint32_t depth;  // A buffer has this many slots, and an array 0.
  uint64_t pitch;  // From one row of a copy, or one summand, to the next.
  uint32_t count, shift;

  uint64_t offset_in(uint64_t round) const {
    return offset + (depth ? round % depth : round) * stride;
  }
};

struct Move {
  Place target;
  std::vector<Place> sources;
  Extent extent;
  uint32_t rows, divisor;  // A copy has the divisor 0.
};

// It may begin round r once each node that it comes after has completed round r - lag, or its last.
struct Node {
  struct Dependency {
    uint32_t node, lag;
  };

  uint32_t rounds;
  std::vector<Dependency> after;
};

// Work of the GPU's.
struct Step : Node {
  std::vector<Move> moves;
  uint32_t level, stream, blocks;
  bool is_gated;  // If not, the order of its stream is enough.
  bool uses_copy_engine;
};

// Work of the engine's.
struct Transfer : Node {
  enum Kind : uint32_t {
    kPut,
    kReceive,
    kSignal,
    kRelease,  // A signal that this rank has finished reading the peer's memory.
    kAwait,
  };

  Kind kind;
  int peer;  // Its rank in the generation.
  uint8_t tag;
  Place place;
  Extent extent;
};

// Nodes are numbered through the steps and then the transfers.
struct Schedule {
  static constexpr size_t kStepsMax = 24, kBlocksMax = 16;

  std::vector<Step> steps;
  std::vector<Transfer> transfers;
  std::vector<int> peers;  // Of the transfers, each once.
  bool is_resident;        // One kernel runs all steps, each on blocks of its own.
};

}  // namespace elastic
