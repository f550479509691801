#include "transport/segment.h"

#include <algorithm>

namespace elastic {

Segment::Segment()
    : file_(Descriptor::shared_memory("elastic-comm-segment", kBytes)),
      memory_(file_.fd(), Mapping::kWritable, kBytes) {}

void Segment::retire_arrays(uint32_t generation) {
  uint32_t seen = control_block().arrays_retired.load();
  while (seen < generation &&
         !control_block().arrays_retired.compare_exchange_weak(seen, generation)) {
  }
}

void Segment::release() {
  file_ = Descriptor();
  doorbell_.release();
  for (const auto& region : regions()) {
    region->file = Descriptor();
    region->pinned.clear();
  }
  memory_.release();
  blocks_ = std::vector<Block>();
}

std::optional<uint64_t> Segment::stage(const std::byte* data, size_t bytes, uint32_t readers) {
  const size_t needed = (bytes + kGranuleBytes - 1) / kGranuleBytes;
  size_t first = 0;
  for (size_t next = 0; next < first + needed;) {
    if (next == kGranules) return std::nullopt;
    if (blocks_[next].readers) {
      first = next += blocks_[next].granules;
    } else {
      ++next;
    }
  }
  blocks_[first] = {static_cast<uint32_t>(needed), readers};
  const uint64_t offset = kArenaOffset + first * kGranuleBytes;
  copier_.copy(memory_.data() + offset, data, bytes);
  return offset;
}

void Segment::unstage(uint64_t offset) {
  --blocks_[(offset - kArenaOffset) / kGranuleBytes].readers;
}

void Segment::retire_arena(uint32_t generation) {
  control_block().arena_retired = generation;
  std::ranges::fill(blocks_, Block{});
}

std::shared_ptr<Region> Segment::add_region(size_t bytes) {
  auto region = std::make_shared<Region>(next_region_++, bytes);
  std::lock_guard lock(regions_mutex_);
  regions_.push_back(region);
  return region;
}

void Segment::remove_region(uint32_t id) {
  std::lock_guard lock(regions_mutex_);
  std::erase_if(regions_, [id](const auto& region) { return region->id == id; });
}

std::vector<std::shared_ptr<Region>> Segment::regions() const {
  std::lock_guard lock(regions_mutex_);
  return regions_;
}

const Region* Segment::region_of(const std::byte* address) const {
  if (next_region_.load(std::memory_order_relaxed) == kFirstRegion) return nullptr;
  std::lock_guard lock(regions_mutex_);
  for (const auto& region : regions_) {
    const Mapping& memory = region->memory;
    if (address >= memory.data() && address < memory.data() + memory.size()) return region.get();
  }
  return nullptr;
}

}  // namespace elastic
