#include "relay/window_relay.h"

#include <stdexcept>

namespace elastic {
namespace {

// A note's first word.
enum Kind : uint64_t {
  kAccess,  // Its offset and bytes.
  kDone,    // How many of the other end's accesses have taken effect.
  kClosed,  // No more accesses follow.
};

}  // namespace

WindowRelay::WindowRelay(const Route& route, Setting setting)
    : Relay(route),
      setting_(std::move(setting)),
      queue_(*reinterpret_cast<WindowQueue*>(setting_.queue->data())),
      slot_bytes_(setting_.slots->bytes / WindowQueue::kRequests) {
  const size_t counts_bytes = WindowQueue::kChannels * setting_.counts.size() * sizeof(uint32_t);
  const auto is_short = [&](const auto& counts) { return counts && counts->size() < counts_bytes; };
  if (setting_.queue->size() < sizeof(WindowQueue) ||
      std::ranges::any_of(setting_.counts, is_short)) {
    throw std::invalid_argument("the memory does not fit a window");
  }
  for (int rank = 0; rank < std::ssize(setting_.counts); ++rank) {
    if (!setting_.counts[rank]) peers_.try_emplace(rank);
  }
}

bool WindowRelay::advance(Generation& generation, const Call&) {
  for (auto& [rank, peer] : peers_) {
    if (!peer.flows && !(peer.flows = open(generation, rank))) return false;
  }
  // Read first, so that the queue then has all that kernels have posted.
  const bool is_closed = is_closed_;
  bool moved = take_requests(generation);
  moved |= send_signals(generation.rank);
  moved |= finish_requests();
  const bool is_drained = is_closed && !moved && requests_.empty();
  is_finished_ = is_drained;
  for (auto& [rank, peer] : peers_) {
    PeerFlows& flows = *peer.flows;
    if (flows.link.peer_stopped()) {
      moved |= flows.link.progress();  // Unread data would keep the driver from sleeping.
    } else {
      if (is_drained && !std::exchange(peer.knows_of_close, true)) flows.send({kClosed});
      moved |= serve(generation, rank, peer);
    }
    is_finished_ &= peer.has_closed && peer.asked.empty() && !flows.has_notes_pending() &&
                    flows.puts.completed() == peer.puts_sent;
  }
  return moved;
}

bool WindowRelay::is_valid(const Access& access) const {
  const size_t bytes = setting_.array->bytes;
  if (!access.bytes) return access.offset < WindowQueue::kChannels;
  return access.bytes <= slot_bytes_ && access.offset <= bytes &&
         access.bytes <= bytes - access.offset;
}

bool WindowRelay::take_requests(Generation& generation) {
  const size_t before = requests_.size();
  while (requests_.size() < WindowQueue::kRequests) {
    const uint64_t ticket = finished_ + requests_.size() + 1;
    const WindowQueue::Request& posted = queue_.requests[ticket % WindowQueue::kRequests];
    if (posted.ticket != ticket) break;
    Request request{{posted.offset, posted.bytes}, posted.rank};
    // Kernels check this too, so only a stray write to the queue gets here.
    if (!is_valid(request) || request.rank >= setting_.counts.size() ||
        (request.bytes && setting_.counts[request.rank])) {
      generation.revoke_as_culprit(Fault::kStrayRequest);
      break;
    }
    if (request.bytes) {
      send(request);
      Peer& peer = peers_.at(request.rank);
      const size_t slot = ticket % WindowQueue::kRequests * slot_bytes_;
      if (request.number) peer.flows->puts.put({setting_.slots.get(), slot, request.bytes});
      peer.puts_sent += request.number > 0;
    }
    requests_.push_back(request);
  }
  return requests_.size() > before;
}

// A signal's receiver holds it behind the puts that it gets itself. Earlier puts to other ranks
// must have arrived, since it may pass the signal on to those.
bool WindowRelay::send_signals(int own_rank) {
  bool moved = false;
  std::optional<uint32_t> awaited;  // The one rank that has earlier puts under way.
  for (Request& request : requests_) {
    if (request.is_sent && (!request.bytes || has_arrived(request))) continue;
    if (awaited && *awaited != request.rank) break;
    if (request.bytes) {
      awaited = request.rank;
      continue;
    }
    if (setting_.counts[request.rank]) {
      count_signal(request.rank, own_rank, request.offset);
      request.is_sent = true;
    } else {
      send(request);
    }
    moved = true;
  }
  return moved;
}

// As within a host, it is no fault if the peer has left.
void WindowRelay::send(Request& request) {
  Peer& peer = peers_.at(request.rank);
  request.is_sent = true;
  if (peer.flows->link.peer_stopped()) return;
  request.number = ++peer.sent;
  peer.flows->send({kAccess, request.offset, request.bytes});
}

bool WindowRelay::has_arrived(const Request& request) const {
  if (!request.number) return request.is_sent;
  const Peer& peer = peers_.at(request.rank);
  return request.number <= peer.confirmed || peer.flows->link.peer_stopped();
}

bool WindowRelay::finish_requests() {
  const uint64_t before = finished_;
  for (; !requests_.empty() && has_arrived(requests_.front()); ++finished_) requests_.pop_front();
  if (finished_ == before) return false;
  queue_.finished = finished_;
  return true;
}

bool WindowRelay::serve(Generation& generation, int rank, Peer& peer) {
  const auto on_note = [&](const Note& note) {
    if (!accept(peer, note)) generation.lose(peer.flows->link, Fault::kClosed);
  };
  // A note is expected only if one will come, or the relay could never finish.
  const auto wants_note = [&] { return !peer.has_closed || peer.confirmed < peer.sent; };
  const bool moved = peer.flows->progress(on_note, wants_note);
  return grant(generation.rank, rank, peer) || moved;
}

bool WindowRelay::accept(Peer& peer, const Note& note) const {
  if (note[0] == kClosed) return peer.has_closed = true;
  if (note[0] == kDone) return (peer.confirmed = note[1]) <= peer.sent;
  const Access access{note[1], note[2]};
  if (note[0] != kAccess || !is_valid(access) || peer.asked.size() == WindowQueue::kRequests)
    return false;
  peer.asked.push_back(access);
  return true;
}

bool WindowRelay::grant(int own_rank, int rank, Peer& peer) {
  const uint64_t done = peer.done, marks = peer.done + peer.credited;
  for (; peer.credited < peer.asked.size(); ++peer.credited) {
    const Access& next = peer.asked[peer.credited];
    // Puts may land in any order, so one that overlaps an earlier one waits for it.
    const auto overlaps = [&](const Access& other) {
      return other.bytes && other.offset < next.offset + next.bytes &&
             next.offset < other.offset + other.bytes;
    };
    if (!next.bytes) continue;
    if (std::any_of(peer.asked.begin(), peer.asked.begin() + peer.credited, overlaps)) break;
    peer.flows->inboxes.credit({setting_.array.get(), next.offset, next.bytes});
  }
  for (; peer.credited; --peer.credited, ++peer.done, peer.asked.pop_front()) {
    const Access& first = peer.asked.front();
    if (first.bytes && peer.puts_done == peer.flows->inboxes.arrived()) break;
    first.bytes ? void(++peer.puts_done) : count_signal(own_rank, rank, first.offset);
  }
  if (peer.done > done) peer.flows->send({kDone, peer.done});
  return peer.done > done || peer.done + peer.credited > marks;
}

void WindowRelay::count_signal(int receiver, int sender, uint64_t channel) const {
  auto* counts = reinterpret_cast<std::atomic<uint32_t>*>(setting_.counts[receiver]->data());
  ++counts[channel * setting_.counts.size() + sender];
}

}  // namespace elastic
