// A plan from elastic_comm/algorithms/plan.py, checked and laid out for running.
#pragma once

#include <cstdint>
#include <optional>
#include <variant>
#include <vector>

namespace elastic {

struct Chunk {
  enum Buffer : uint8_t { kInput, kOutput, kScratch };
  Buffer buffer;
  uint32_t part;
};

struct Send {
  std::optional<Chunk> chunk;
  std::vector<int> ranks;
};

struct Combine {
  std::optional<Chunk> target;
  std::vector<std::variant<Chunk, int>> sources;
  bool final;
  std::vector<uint32_t> hazards{};  // The stage's sends that may read the target.
  bool last_touch = false;          // It writes output that no later stage uses.
  uint32_t first_operand = 0;       // The sources of all combines are numbered consecutively.
};

struct Stage {
  std::vector<Send> sends;
  std::vector<Combine> combines;
};

struct Plan {
  // A scratch chunk has one slot for each stage that it lives through.
  struct Slots {
    uint32_t first = 0;
    uint32_t count = 0;
  };

  // Throws std::invalid_argument for a plan that would reach outside its buffers or its group.
  Plan(uint32_t parts, std::vector<uint32_t> input, std::vector<uint32_t> output,
       std::vector<Stage> stages, size_t slice_bytes, int rank, int size);

  // Has all transfers go through the mailboxes. It throws unless only inputs travel.
  void use_mailboxes(size_t size);

  const uint32_t parts;
  const std::vector<uint32_t> input, output;
  const size_t slice_bytes;
  std::vector<Stage> stages;
  std::vector<int> peers;
  std::vector<Slots> scratch;
  uint32_t scratch_slots = 0, operands = 0, sends = 0;
  bool reads_input = false, writes_output = false, by_mailbox = false;
};

}  // namespace elastic
