#include "transport/rdma/writes.h"

#include <algorithm>

namespace elastic {
namespace {

// A rail has one flush in flight at a time, which must take less time than the next part does.
constexpr size_t kPartBytesMax = 1 << 20;

}  // namespace

void Writes::add(Write& write) {
  writes_.push_back(&write);
  for (size_t offset = 0; offset < write.source.bytes; offset += kPartBytesMax) {
    waiting_.push_back({&write, offset, std::min(write.source.bytes - offset, kPartBytesMax)});
    ++write.parts_left;
  }
}

bool Writes::progress(const std::function<Rail*(const Write&)>& choose,
                      const std::set<uint32_t>& dead_there) {
  bool moved = false;
  for (auto part = waiting_.begin(); part != waiting_.end() && in_flight_.size() < kPartsMax;) {
    Write& write = *part->write;
    if (Rail* rail = write.lacks_rail ? nullptr : choose(write)) {
      in_flight_.push_back({&write, part->offset, part->bytes, rail, next_id_});
      const Slice source{write.source.memory, write.source.offset + part->offset, part->bytes};
      rail->write(next_id_++, source, write.inbox, part->offset);
    } else if (write.needs_rail()) {
      ++part;
      continue;
    } else {
      write.lacks_rail = true;
      --write.parts_left;
    }
    part = waiting_.erase(part);
    moved = true;
  }
  // A failed rail's writes may yet arrive until its other end is dead too, and by then the inbox
  // could hold something else.
  const size_t ended = std::erase_if(writes_, [&](Write* write) {
    if (write->parts_left || !std::ranges::includes(dead_there, write->unfenced)) return false;
    write->state = write->lacks_rail ? Write::kNoRail : Write::kLanded;
    return true;
  });
  return moved || ended;
}

void Writes::on_confirmed(const RingConnection& rail, uint64_t id) {
  const auto part = std::ranges::find(in_flight_, id, &Part::id);
  if (part == in_flight_.end() || part->rail != &rail) return;
  if (part->write) --part->write->parts_left;
  in_flight_.erase(part);
}

void Writes::on_rail_failed(const Rail& rail) {
  std::erase_if(in_flight_, [&](const Part& part) {
    if (part.rail == &rail && part.write) {
      part.write->unfenced.insert(rail.id());
      waiting_.push_front(part);
    }
    return part.rail == &rail;
  });
}

void Writes::forget() {
  writes_.clear();
  waiting_.clear();
  for (Part& part : in_flight_) part.write = nullptr;
}

}  // namespace elastic
