// The methods of Operation that turn a plan's stages into one tick's transfers and tasks.
#include <algorithm>

#include "core/operation.h"

namespace elastic {
namespace {

// Below this, copying a slice costs less than waiting for its readers.
constexpr size_t kZeroCopyBytesMin = 16 << 10;

}  // namespace

void Operation::begin_tick() {
  payloads_.clear();
  payloads_.reserve(plan_->sends);  // They must not move, since each Outgoing points to one.
  outgoing_.clear();
  incoming_.clear();
  sources_.clear();
  hazards_.clear();
  tasks_.clear();
  next_task_ = 0;
  // Later stages first: their slices are older, still in the cache, and awaited by others.
  const size_t earliest = tick_ < slices_ ? 0 : tick_ - slices_ + 1;
  const size_t end = std::min(tick_ + 1, plan_->stages.size());
  for (size_t k = end; k-- > earliest;) add_sends(plan_->stages[k], tick_ - k);
  for (Outgoing& outgoing : outgoing_) outgoing.link->send(outgoing);
  // The frames travel while this rank does the rest, and fetches those of its peers.
  for (Link* link : links_) link->flush();
  for (size_t k = end, first_payload = 0; k-- > earliest;) {
    add_combines(plan_->stages[k], tick_ - k, first_payload);
    first_payload += plan_->stages[k].sends.size();
  }
  post_receives();
  tick_begun_ = true;
}

bool Operation::travels(const std::optional<Chunk>& chunk, size_t slice) const {
  // A signal, or an empty chunk, travels once.
  return slice == 0 || (chunk && slice * plan_->slice_bytes < parts_[chunk->part].bytes);
}

uint32_t Operation::bytes_of(const std::optional<Chunk>& chunk, size_t slice) const {
  if (!chunk) return 0;
  const size_t left = parts_[chunk->part].bytes - slice * plan_->slice_bytes;
  return static_cast<uint32_t>(std::min(plan_->slice_bytes, left));
}

// A tick's records are filled in where they stay. Copying one whose fields have only just been
// written stalls the CPU for longer than filling it takes.
void Operation::describe(Header& header, const std::optional<Chunk>& chunk, uint32_t bytes) const {
  header.generation = generation().number;
  header.bytes = bytes;
  header.chunk_bytes = chunk ? parts_[chunk->part].bytes : 0;
  header.weight = chunk ? weight_of(*chunk) : 0;
  header.call = call_;
}

std::byte* Operation::address(Chunk chunk, size_t slice) const {
  const size_t offset = slice * plan_->slice_bytes;
  if (chunk.buffer == Chunk::kOutput) return output_ + parts_[chunk.part].output_offset + offset;
  if (chunk.buffer == Chunk::kInput) {
    return const_cast<std::byte*>(input_) + parts_[chunk.part].input_offset + offset;
  }
  const Plan::Slots slots = plan_->scratch[chunk.part];
  return scratch_ + (slots.first + slice % slots.count) * slot_bytes_;
}

void Operation::add_sends(const Stage& stage, size_t slice) {
  for (const Send& send : stage.sends) {
    Payload& payload = payloads_.emplace_back();
    if (!travels(send.chunk, slice)) continue;
    const uint32_t bytes = bytes_of(send.chunk, slice);
    if (send.chunk) payload.data = address(*send.chunk, slice);
    if (bytes >= kZeroCopyBytesMin && send.chunk->buffer != Chunk::kScratch) {
      // A zero-copy send of what the stage overwrites would keep both sides waiting for the other
      // to finish first.
      const auto is_hazard = [&](const Combine& each) {
        return each.target && each.target->part == send.chunk->part &&
               overwrites(each, slice, payload);
      };
      const Region* region = regions_[send.chunk->buffer];
      if (region && std::ranges::none_of(stage.combines, is_hazard)) payload.region = region;
    }
    for (int rank : send.ranks) {
      Outgoing& outgoing = outgoing_.emplace_back();
      describe(outgoing.header, send.chunk, bytes);
      outgoing.payload = &payload;
      outgoing.link = link_to(rank);
    }
  }
}

// For a combine whose target is the same part as the payload's chunk.
bool Operation::overwrites(const Combine& combine, size_t slice, const Payload& payload) const {
  if (!travels(combine.target, slice) || address(*combine.target, slice) != payload.data)
    return false;
  const Chunk* only =
      combine.sources.size() == 1 ? std::get_if<Chunk>(&combine.sources[0]) : nullptr;
  return !only || combine.final || address(*only, slice) != payload.data;
}

void Operation::add_combines(const Stage& stage, size_t slice, size_t first_payload) {
  for (const Combine& combine : stage.combines) {
    if (!travels(combine.target, slice)) continue;
    const uint32_t bytes = bytes_of(combine.target, slice);
    Task& task = tasks_.emplace_back();
    task = {.target = combine.target ? address(*combine.target, slice) : nullptr,
            .bytes = bytes,
            .first_source = static_cast<uint32_t>(sources_.size()),
            .sources = static_cast<uint32_t>(combine.sources.size()),
            .first_hazard = static_cast<uint32_t>(hazards_.size()),
            .hazards = 0,
            .combine = &combine,
            .is_first_slice = slice == 0,
            .non_temporal = non_temporal_ && combine.last_touch};
    for (const auto& source : combine.sources) {
      if (const Chunk* chunk = std::get_if<Chunk>(&source)) {
        sources_.emplace_back() = {address(*chunk, slice), -1};
        continue;
      }
      sources_.emplace_back() = {nullptr, static_cast<int>(incoming_.size())};
      Incoming& incoming = incoming_.emplace_back();
      describe(incoming.expected, combine.target, bytes);
      incoming.link = link_to(std::get<int>(source));
      incoming.destination = task.sources == 1 ? task.target : nullptr;
    }
    for (uint32_t send : combine.hazards) {
      if (!overwrites(combine, slice, payloads_[first_payload + send])) continue;
      hazards_.push_back(first_payload + send);
      ++task.hazards;
    }
  }
}

// The tick's vectors no longer move, so links may now point into them.
void Operation::post_receives() {
  auto room_for = [](const Incoming& incoming) {
    const bool has_place = incoming.destination || incoming.link->is_shared_memory();
    return has_place ? 0 : whole_lines(incoming.expected.bytes);
  };
  size_t bytes = 0;
  for (const Incoming& incoming : incoming_) bytes += room_for(incoming);
  std::byte* destination = memory->receive.reserve(bytes);
  for (Incoming& incoming : incoming_) {
    if (const size_t room = room_for(incoming))
      incoming.destination = std::exchange(destination, destination + room);
    incoming.link->expect(incoming);
  }
}

}  // namespace elastic
