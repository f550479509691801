#include "transport/link.h"

#include <algorithm>

namespace elastic {
namespace {

constexpr size_t kStashBytesMax = 4 * kTickBytesMax;

uint64_t key_of(const Header& header) { return uint64_t{header.tag} << 32 | header.call.lane; }

}  // namespace

void Link::notify(Notice notice, int attached_fd) {
  notice.sent = sent_.load(std::memory_order_relaxed);
  side.send(notice, attached_fd);
}

void Link::shut_down() {
  side.socket().shut_down();
  stripes.shut_down();
}

void Link::reset(LinkOwner* generation, int peer_rank) {
  on_reset();
  generation_ = generation;
  peer_rank_ = peer_rank;
  send_queue_.clear();
  expected_.clear();
  stash_.clear();
  stash_bytes_ = 0;
}

void Link::send(Outgoing& outgoing) {
  ++outgoing.payload->holders;
  // A put counts its own bytes, whichever way they go.
  if (!outgoing.header.tag) add_to(traffic->sent, outgoing.header.bytes);
  on_send(outgoing);
  send_queue_.push_back(&outgoing);
}

void Link::expect(Incoming& incoming) {
  if (!incoming.expected.tag) add_to(traffic->received, incoming.expected.bytes);
  add_to(bytes_expected, incoming.expected.bytes);
  const auto lane = stash_.find(key_of(incoming.expected));
  if (lane == stash_.end()) return expected_.push_back(&incoming);
  Early frame = std::move(lane->second.front());
  lane->second.pop_front();
  if (lane->second.empty()) stash_.erase(lane);
  stash_bytes_ -= sizeof(Early) + frame.data.size();
  deliver(std::move(frame), incoming);
}

bool Link::has_early_frame(uint32_t lane, uint32_t call_number) {
  // A link reads only while something is expected. No frame has this lane, so all are stashed.
  Incoming placeholder{.expected = {}, .link = this};
  placeholder.expected.call.lane = UINT32_MAX;
  expected_.push_back(&placeholder);
  try {
    if (progress()) wake_peer();
  } catch (...) {
    std::erase(expected_, &placeholder);
    throw;
  }
  std::erase(expected_, &placeholder);
  const auto found = stash_.find(lane);
  return found != stash_.end() && std::ranges::any_of(found->second, [&](const Early& frame) {
           return frame.header.call.number == call_number;
         });
}

bool Link::peer_stopped() const { return health.closed || health.paused >= generation_->number; }

bool Link::waits_for_stopped_peer() {
  if (!peer_stopped()) return false;
  // All that the peer did before its notice is visible by now, unless it is still on the wire.
  const bool moved = progress();
  wake_peer();
  if (moved || !waits()) return false;
  return !wants_unread_data() || received() >= health.peer_sent || health.data_ended;
}

Link::Arrival Link::classify(const Header& header, Incoming*& incoming) {
  if (header.bytes > kSliceBytesMax) {
    report_garbage();
    return Arrival::kNotYet;
  }
  if (header.generation < generation_->number) return Arrival::kStale;
  if (header.generation > generation_->number) return Arrival::kNotYet;
  if ((incoming = take_expected(header))) {
    return accept(header, *incoming) ? Arrival::kExpected : Arrival::kNotYet;
  }
  // Different calls may use different tags, and would then wait for each other.
  for (const Incoming* other : expected_) {
    const Call& own = other->expected.call;
    if (own.lane != header.call.lane || own.number != header.call.number ||
        header.call.signature.pairs_with(own.signature)) {
      continue;
    }
    generation_->report_mismatch(own, peer_rank_, header.call);
    return Arrival::kNotYet;
  }
  // Another lane needs what lies behind this frame.
  return stash_bytes_ < kStashBytesMax ? Arrival::kStash : Arrival::kNotYet;
}

void Link::stash(Early frame) {
  if (Incoming* incoming = take_expected(frame.header)) {
    return deliver(std::move(frame), *incoming);
  }
  stash_bytes_ += sizeof(Early) + frame.data.size();
  stash_[key_of(frame.header)].push_back(std::move(frame));
}

void Link::report_garbage() { generation_->lose(*this, Fault::kClosed); }

Incoming* Link::take_expected(const Header& header) {
  const auto found = std::ranges::find(expected_, key_of(header),
                                       [](const Incoming* each) { return key_of(each->expected); });
  if (found == expected_.end()) return nullptr;
  Incoming* incoming = *found;
  expected_.erase(found);
  return incoming;
}

bool Link::accept(const Header& header, Incoming& incoming) {
  const Header& expected = incoming.expected;
  if (header.call.number == expected.call.number && header.bytes == expected.bytes &&
      header.chunk_bytes == expected.chunk_bytes &&
      header.call.signature.pairs_with(expected.call.signature)) {
    incoming.weight = header.weight;
    return true;
  }
  generation_->report_mismatch(expected.call, peer_rank_, header.call);
  return false;
}

void Link::deliver(Early frame, Incoming& incoming) {
  if (!accept(frame.header, incoming)) return;
  incoming.stashed = std::move(frame.data);
  incoming.data = incoming.stashed.data();
  incoming.arrived = true;
}

}  // namespace elastic
