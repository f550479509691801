// The puts of one link, as RDMA writes that are spread over its rails.
#pragma once

#include <deque>
#include <functional>
#include <set>

#include "transport/rdma/rail.h"

namespace elastic {

struct Write {
  // In both of its ends, nothing of it can reach the inbox any more.
  enum State { kUnderWay, kLanded, kNoRail };

  bool needs_rail() const { return source.memory->is_on_device || inbox.is_on_device; }

  Slice source;
  Inbox inbox;
  State state = kUnderWay;
  size_t parts_left = 0;
  bool lacks_rail = false;
  std::set<uint32_t> unfenced{};  // Failed rails that had a part of it, by id.
};

class Writes {
 public:
  static constexpr size_t kPartsMax = 16;  // In flight.
  static constexpr uint64_t kFirstId = uint64_t{1} << 63;

  void add(Write& write);
  bool any() const { return !writes_.empty(); }
  // `choose` gives a rail that can carry a write, or null. `dead_there` has the ids of the rails
  // whose other end takes no more writes. Says whether anything moved.
  bool progress(const std::function<Rail*(const Write&)>& choose,
                const std::set<uint32_t>& dead_there);
  void on_confirmed(const RingConnection& rail, uint64_t id);
  void on_rail_failed(const Rail& rail);
  // What is in flight goes on, but is never announced.
  void forget();

 private:
  struct Part {
    Write* write;  // Null once it is forgotten.
    size_t offset, bytes;
    const Rail* rail = nullptr;
    uint64_t id = 0;
  };

  std::deque<Write*> writes_;
  std::deque<Part> waiting_, in_flight_;
  uint64_t next_id_ = kFirstId;
};

}  // namespace elastic
