#include "core/plan.h"

#include <algorithm>
#include <set>
#include <stdexcept>
#include <utility>

#include "protocol/wire.h"

namespace elastic {
namespace {

void require(bool condition, const char* complaint) {
  if (!condition) throw std::invalid_argument(complaint);
}

// Calls `on_chunk` and `on_rank` for everything that a stage names.
void visit(const Stage& stage, auto on_chunk, auto on_rank) {
  for (const Send& send : stage.sends) {
    if (send.chunk) on_chunk(*send.chunk);
    std::ranges::for_each(send.ranks, on_rank);
  }
  for (const Combine& combine : stage.combines) {
    require(!combine.sources.empty(), "a combine has no source");
    if (combine.target) on_chunk(*combine.target);
    for (const auto& source : combine.sources) {
      if (const Chunk* chunk = std::get_if<Chunk>(&source)) {
        require(combine.target.has_value(), "a combine without a target has a local source");
        on_chunk(*chunk);
      } else {
        on_rank(std::get<int>(source));
      }
    }
  }
}

void find_hazards(Stage& stage) {
  for (Combine& combine : stage.combines) {
    if (!combine.target) continue;
    require(combine.target->buffer != Chunk::kInput, "a combine writes to the input");
    for (uint32_t i = 0; i < stage.sends.size(); ++i) {
      const auto& chunk = stage.sends[i].chunk;
      if (chunk && chunk->part == combine.target->part) combine.hazards.push_back(i);
    }
  }
}

}  // namespace

Plan::Plan(uint32_t parts, std::vector<uint32_t> input_parts, std::vector<uint32_t> output_parts,
           std::vector<Stage> all_stages, size_t slice_bytes, int rank, int size)
    : parts(parts),
      input(std::move(input_parts)),
      output(std::move(output_parts)),
      slice_bytes(slice_bytes),
      stages(std::move(all_stages)),
      scratch(parts) {
  require(slice_bytes > 0 && slice_bytes % 64 == 0 && slice_bytes <= kSliceBytesMax,
          "the slice is not a multiple of 64 bytes within the engine's limit");
  std::vector<bool> present[] = {std::vector<bool>(parts), std::vector<bool>(parts)};
  for (uint32_t part : input) present[Chunk::kInput].at(part) = true;
  for (uint32_t part : output) present[Chunk::kOutput].at(part) = true;

  std::set<int> ranks;
  std::vector<uint32_t> first_stage(parts), last_output_stage(parts);
  for (uint32_t k = 0; k < stages.size(); ++k) {
    auto on_chunk = [&](Chunk chunk) {
      require(chunk.part < parts, "a chunk names an unknown part");
      if (chunk.buffer == Chunk::kOutput) last_output_stage[chunk.part] = k;
      if (chunk.buffer != Chunk::kScratch) {
        (chunk.buffer == Chunk::kInput ? reads_input : writes_output) = true;
        return require(present[chunk.buffer][chunk.part], "a chunk is not in its buffer");
      }
      if (scratch[chunk.part].count == 0) first_stage[chunk.part] = k;
      scratch[chunk.part].count = k - first_stage[chunk.part] + 1;
    };
    visit(stages[k], on_chunk, [&](int peer) {
      require(peer >= 0 && peer < size && peer != rank, "a transfer names no other rank");
      ranks.insert(peer);
    });
    find_hazards(stages[k]);
    sends += stages[k].sends.size();
  }
  for (uint32_t k = 0; k < stages.size(); ++k) {
    for (Combine& combine : stages[k].combines) {
      const auto& target = combine.target;
      combine.last_touch =
          target && target->buffer == Chunk::kOutput && last_output_stage[target->part] == k;
      combine.first_operand = std::exchange(operands, operands + combine.sources.size());
    }
  }
  peers.assign(ranks.begin(), ranks.end());
  for (Slots& slots : scratch)
    slots.first = std::exchange(scratch_slots, scratch_slots + slots.count);
}

void Plan::use_mailboxes(size_t size) {
  require(stages.size() == 1 && peers.size() + 1 == size && !scratch_slots,
          "a plan for mailboxes takes one stage, with every rank");
  for (const Stage& stage : stages) {
    for (const Send& send : stage.sends) {
      require(!send.chunk || send.chunk->buffer == Chunk::kInput, "only an input can be posted");
    }
  }
  by_mailbox = true;
}

}  // namespace elastic
