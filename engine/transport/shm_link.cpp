#include "transport/shm_link.h"

#include <cstring>
#include <system_error>

namespace elastic {
namespace {

// Reading the peer's counter costs a cache miss, so small slices skip it until this much is in use.
constexpr size_t kUnreclaimedBytesMax = 64 << 10;
// However small a slice is, it takes a page of the arena, and lengthens the search for a free one.
constexpr size_t kUnreclaimedSlicesMax = kUnreclaimedBytesMax / Segment::kGranuleBytes;

}  // namespace

ShmLink::ShmLink(uint64_t peer_id, const Files& files, std::shared_ptr<Segment> segment,
                 std::function<void()> on_death)
    : Link(peer_id, files.side),
      segment_(std::move(segment)),
      own_ring_(files.own_ring, Mapping::kWritable, sizeof(Ring)),
      peer_ring_(files.peer_ring, Mapping::kReadOnly, sizeof(Ring)),
      peer_segment_(files.peer_segment, Mapping::kReadOnly, Segment::kBytes),
      peer_doorbell_(files.peer_doorbell),
      watcher_(peer_control_block().liveness, std::move(on_death)) {}

void ShmLink::on_region_notice(const Notice& notice, const Descriptor& attached) {
  std::lock_guard lock(regions_mutex_);
  if (notice.kind == Notice::kRegionOffered) {
    try {
      peer_regions_[notice.region] =
          std::make_shared<Mapping>(attached.fd(), Mapping::kReadOnly, 1);
      notify({.kind = Notice::kRegionMapped, .region = notice.region});
    } catch (const std::system_error&) {
      // Without an answer, the owner goes on staging that array.
    }
  } else if (notice.kind == Notice::kRegionMapped) {
    mapped_by_peer_.insert(notice.region);
  } else if (notice.kind == Notice::kRegionUnmapped) {
    mapped_by_peer_.erase(notice.region);
  } else if (peer_regions_.erase(notice.region)) {
    notify({.kind = Notice::kRegionUnmapped, .region = notice.region});
  }
}

void ShmLink::flush() {
  advance_sends();
  // So the answers of all peers are fetched side by side.
  __builtin_prefetch(&theirs().cells[received() % Ring::kCells]);
}

bool ShmLink::progress() {
  const bool moved = advance_sends();
  return read_cells() || moved;
}

bool ShmLink::advance_sends() {
  if (!zero_copy_sends_ && send_queue_.empty()) return false;
  const uint64_t cells = sent_.load(std::memory_order_relaxed) - reclaimed_;
  const bool many = cells >= (arena_bytes_ ? kUnreclaimedSlicesMax : Ring::kCells / 2);
  const bool due = zero_copy_sends_ || many || arena_bytes_ >= kUnreclaimedBytesMax;
  const bool reclaimed = due && reclaim_buffers();
  return write_cells() || reclaimed;
}

ControlBlock::Sleep ShmLink::before_sleep(std::vector<pollfd>&) const {
  return zero_copy_sends_ || !send_queue_.empty() ? ControlBlock::kUntilDataOrRoom
                                                  : ControlBlock::kUntilData;
}

void ShmLink::on_send(Outgoing& outgoing) {
  Payload& payload = *outgoing.payload;
  const uint32_t bytes = outgoing.header.bytes;
  outgoing.place = bytes <= Cell::kInlineBytes ? Cell::kInline : Cell::kArena;
  if (payload.region) {
    std::lock_guard lock(regions_mutex_);
    if (mapped_by_peer_.contains(payload.region->id)) outgoing.place = payload.region->id;
  }
  payload.arena_readers += outgoing.place == Cell::kArena;
}

void ShmLink::on_reset() {
  // The arena is cleared as a whole; the retired generation tells late readers.
  held_.fill({});
  arena_bytes_ = zero_copy_sends_ = 0;
  for (uint64_t position = consumed_; position < received(); ++position) {
    if (position >= consumed_) consume(position);
  }
}

bool ShmLink::reclaim_buffers() {
  const uint64_t consumed = std::min(theirs().consumed.load(std::memory_order_acquire),
                                     sent_.load(std::memory_order_relaxed));
  if (consumed <= reclaimed_) return false;
  for (; reclaimed_ < consumed; ++reclaimed_) {
    const HeldBuffer held = std::exchange(held_[reclaimed_ % Ring::kCells], {});
    if (held.arena_bytes) segment_->unstage(held.arena_offset);
    arena_bytes_ -= held.arena_bytes;
    if (held.zero_copy) --held.zero_copy->holders, --zero_copy_sends_;
  }
  return true;
}

bool ShmLink::write_cells() {
  bool wrote = false;
  while (!send_queue_.empty() && !health.closed && write_cell(*send_queue_.front())) {
    send_queue_.pop_front();
    wrote = wrote_ = true;
  }
  return wrote;
}

bool ShmLink::write_cell(const Outgoing& outgoing) {
  const uint64_t position = sent_.load(std::memory_order_relaxed);
  if (position - reclaimed_ == Ring::kCells) return false;
  Cell& cell = own().cells[position % Ring::kCells];
  HeldBuffer& held = held_[position % Ring::kCells];
  Payload& payload = *outgoing.payload;
  const uint32_t bytes = outgoing.header.bytes;

  if (outgoing.place == Cell::kInline) {
    if (bytes) std::memcpy(cell.bytes, payload.data, bytes);
  } else if (outgoing.place != Cell::kArena) {
    cell.offset = static_cast<uint64_t>(payload.data - payload.region->memory.data());
    held.zero_copy = &payload;
    ++zero_copy_sends_;
  } else {
    if (arena_bytes_ + bytes > kTickBytesMax) return false;
    if (!payload.staged)
      payload.staged = segment_->stage(payload.data, bytes, payload.arena_readers);
    if (!payload.staged) {
      generation_->reclaim_arena();
      return false;
    }
    cell.offset = *payload.staged;
    held = {.arena_offset = *payload.staged, .arena_bytes = bytes};
    arena_bytes_ += bytes;
  }
  if (!held.zero_copy) --payload.holders;
  cell.place = outgoing.place;
  cell.header = outgoing.header;
  cell.stamp.store(static_cast<uint32_t>(position + 1), std::memory_order_release);
  sent_.store(position + 1, std::memory_order_relaxed);
  return true;
}

bool ShmLink::read_cells() {
  bool read = false;
  while (!expected_.empty()) {
    const uint64_t position = received();
    const Cell& cell = theirs().cells[position % Ring::kCells];
    if (cell.stamp.load(std::memory_order_acquire) != static_cast<uint32_t>(position + 1)) break;
    const Header header = cell.header;
    Incoming* incoming = nullptr;
    const Arrival arrival = classify(header, incoming);
    if (arrival == Arrival::kNotYet) break;
    if (arrival != Arrival::kStale && !take(cell, header, incoming)) {
      // The monitor is about to report the cause.
      if (incoming) expected_.insert(expected_.begin(), incoming);
      break;
    }
    received_.store(position + 1, std::memory_order_relaxed);
    if (!incoming) consume(position);
    read = true;
  }
  return read;
}

// Hands the frame to `incoming`, or without one to the stash. False if its data is gone.
bool ShmLink::take(const Cell& cell, const Header& header, Incoming* incoming) {
  const std::byte* data = locate(cell, header);
  if (!data) return false;
  if (incoming) {
    incoming->data = data;
    incoming->cell = received();
    incoming->arrived = true;
    return true;
  }
  Early frame{header, {data, data + header.bytes}};
  if (retired(cell.place)) return false;
  stash(std::move(frame));
  return true;
}

const std::byte* ShmLink::locate(const Cell& cell, const Header& header) {
  const uint32_t place = cell.place;
  if (place == Cell::kInline && header.bytes <= Cell::kInlineBytes) return cell.bytes;
  const Mapping* memory = place == Cell::kArena ? &peer_segment_ : nullptr;
  if (place >= Segment::kFirstRegion) {
    std::lock_guard lock(regions_mutex_);
    if (const auto region = peer_regions_.find(place); region != peer_regions_.end()) {
      memory = (regions_in_use_[received() % Ring::kCells] = region->second).get();
    }
  }
  const uint64_t offset = cell.offset;
  if (memory && memory->contains(offset, header.bytes)) return memory->data() + offset;
  // A peer that has given up the generation may well have freed the array.
  if (!retired(place)) report_garbage();
  return nullptr;
}

bool ShmLink::release(Incoming& incoming) {
  if (!incoming.cell) return true;
  const bool sound = !retired(theirs().cells[*incoming.cell % Ring::kCells].place);
  consume(*std::exchange(incoming.cell, std::nullopt));
  return sound;
}

void ShmLink::consume(uint64_t position) {
  regions_in_use_[position % Ring::kCells].reset();
  released_.set(position % Ring::kCells);
  for (; released_.test(consumed_ % Ring::kCells); ++consumed_) {
    released_.reset(consumed_ % Ring::kCells);
  }
  own().consumed.store(consumed_, std::memory_order_release);
  consumed_any_ = true;
}

bool ShmLink::retired(uint32_t place) const {
  // A cell itself stays as it is until it is consumed, whatever becomes of the generation.
  if (place == Cell::kInline) return false;
  // The owner retires memory before it reuses it, so this must be read after the data.
  std::atomic_thread_fence(std::memory_order_acquire);
  const ControlBlock& control_block = peer_control_block();
  const auto& retired =
      place == Cell::kArena ? control_block.arena_retired : control_block.arrays_retired;
  return retired.load(std::memory_order_relaxed) >= generation_->number;
}

void ShmLink::wake_peer() {
  if (!wrote_ && !consumed_any_) return;
  const auto at_least = wrote_ ? ControlBlock::kUntilData : ControlBlock::kUntilDataOrRoom;
  wrote_ = consumed_any_ = false;
  // The sleeper announces its sleep and then polls once more. This side writes and then reads the
  // announcement.
  std::atomic_thread_fence(std::memory_order_seq_cst);
  wake_if_asleep(at_least);
}

void ShmLink::wake_if_asleep(ControlBlock::Sleep at_least) {
  const uint32_t announced = peer_control_block().sleep.load(std::memory_order_relaxed);
  if (announced % ControlBlock::kSleepKinds >= at_least && announced != last_sleep_) {
    last_sleep_ = announced;
    peer_doorbell_.ring();
  }
}

}  // namespace elastic
