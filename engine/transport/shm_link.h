// A link within a host. Each side writes a ring of cells that the other maps read-only. A cell
// holds a small slice itself, or points into the sender's arena or symmetric memory.
#pragma once

#include <bitset>
#include <functional>
#include <set>

#include "base/liveness.h"
#include "transport/link.h"

namespace elastic {

struct alignas(128) Cell {
  enum Place : uint32_t { kInline, kArena };  // Larger values name regions.
  static constexpr size_t kInlineBytes = 72;

  std::atomic<uint32_t> stamp;  // Its position in the stream plus one, written last.
  uint32_t place;
  Header header;
  union {
    uint64_t offset;
    std::byte bytes[kInlineBytes];
  };
};
static_assert(sizeof(Cell) == 128);

struct Ring {
  static constexpr size_t kCells = 256;

  alignas(128) std::atomic<uint64_t> consumed;  // Of the other side's cells.
  Cell cells[kCells];
};

class ShmLink final : public Link {
 public:
  struct Files {
    int side, own_ring, peer_ring, peer_segment, peer_doorbell;
  };

  ShmLink(uint64_t peer_id, const Files& files, std::shared_ptr<Segment> segment,
          std::function<void()> on_death);

  bool peer_died() const { return peer_control_block().liveness & FUTEX_OWNER_DIED; }
  void on_region_notice(const Notice& notice, const Descriptor& attached);

  void flush() override;
  bool progress() override;
  bool release(Incoming& incoming) override;
  void wake_peer() override;
  void wake_if_asleep(ControlBlock::Sleep at_least) override;
  const Mailbox* mailbox() const override {
    return reinterpret_cast<const Mailbox*>(peer_segment_.data() + Segment::kMailboxOffset);
  }
  bool is_shared_memory() const override { return true; }
  bool peer_has_retired() const override { return retired(Segment::kFirstRegion); }
  uint32_t peer_gave_up_in() const override { return peer_control_block().gave_up; }
  std::optional<int> peer_core() const override {
    return peer_control_block().core.load(std::memory_order_relaxed);
  }
  const void* next_frame() const override {
    return &own().cells[sent_.load(std::memory_order_relaxed) % Ring::kCells];
  }
  bool reclaim_buffers() override;
  ControlBlock::Sleep before_sleep(std::vector<pollfd>& fds) const override;
  bool waits() const override { return Link::waits() || zero_copy_sends_ > 0; }

 private:
  // What a cell keeps busy until the peer has consumed it.
  struct HeldBuffer {
    uint64_t arena_offset = 0;
    uint32_t arena_bytes = 0;
    Payload* zero_copy = nullptr;
  };

  void on_send(Outgoing& outgoing) override;
  void on_reset() override;
  bool advance_sends();
  bool write_cells();
  bool write_cell(const Outgoing& outgoing);
  bool read_cells();
  bool take(const Cell& cell, const Header& header, Incoming* incoming);
  const std::byte* locate(const Cell& cell, const Header& header);
  void consume(uint64_t position);
  bool retired(uint32_t place) const;

  Ring& own() const { return *reinterpret_cast<Ring*>(own_ring_.data()); }
  const Ring& theirs() const { return *reinterpret_cast<const Ring*>(peer_ring_.data()); }
  const ControlBlock& peer_control_block() const {
    return *reinterpret_cast<const ControlBlock*>(peer_segment_.data());
  }

  const std::shared_ptr<Segment> segment_;
  const Mapping own_ring_, peer_ring_, peer_segment_;
  const Doorbell peer_doorbell_;
  uint32_t last_sleep_ = 0;
  bool wrote_ = false, consumed_any_ = false;

  std::array<HeldBuffer, Ring::kCells> held_{};
  uint64_t reclaimed_ = 0;
  size_t arena_bytes_ = 0;
  size_t zero_copy_sends_ = 0;

  uint64_t consumed_ = 0;
  std::bitset<Ring::kCells> released_;
  // Keeps a region mapped while a cell that points into it is being read.
  std::array<std::shared_ptr<Mapping>, Ring::kCells> regions_in_use_;

  std::mutex regions_mutex_;
  std::set<uint32_t> mapped_by_peer_;
  std::map<uint32_t, std::shared_ptr<Mapping>> peer_regions_;

  LivenessWatcher watcher_;  // Last, so that it stops before the segment is unmapped.
};

}  // namespace elastic
