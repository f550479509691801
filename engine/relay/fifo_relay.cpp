#include "relay/fifo_relay.h"

#include <ranges>
#include <stdexcept>

namespace elastic {
namespace {

// A note's first word.
enum Kind : uint64_t {
  kOffers,   // The sender's `offers`.
  kPosted,   // A piece.
  kFilled,   // A cell and its `filled`. A put of its bytes follows.
  kSound,    // The next of those puts has read what was filled in. With its `sender_failed`.
  kClaimed,  // The receiver's `claimed` and `accepted`.
  kArrived,  // A cell and a use.
  kRead,     // Likewise.
  kClosed,   // Each end's last note. The sender's comes first.
};

constexpr uint64_t kNeverAwaited = uint64_t{1} << 62;
using Uses = std::array<uint64_t, FifoCounters::kCells>;

uint64_t use_in(uint64_t filled) { return filled >> FifoCounters::kLengthBits; }
size_t bytes_in(uint64_t filled) { return filled % (1 << FifoCounters::kLengthBits); }

auto numbers_of(const FifoRelay::Cells& cells) {
  return std::views::iota(uint64_t{cells.first}, uint64_t{cells.first} + cells.count);
}

class SendingRelay final : public FifoRelay {
 public:
  SendingRelay(const Route& route, Setting setting) : FifoRelay(route, std::move(setting)) {}

  bool awaits_gpu() const override {
    return std::ranges::any_of(numbers_of(setting_.cells), [this](uint64_t cell) {
      return counters_.queued[cell] > std::max(sent_[cell], counters_.arrived[cell].load());
    });
  }

 private:
  bool mirror(const Generation& generation) override {
    bool moved = setting_.mirrors_hosts && mirror_host();
    // After a fault the sender's stream fills cells without waiting, and a forwarder may not have
    // heard of it. Either mark is set before that, and so is read after the cell.
    while (vouched_ < flows_->puts.completed() && !counters_.invalid &&
           !generation.neighbour_gave_up()) {
      flows_->send({kSound, counters_.sender_failed[under_way_.front()]});
      under_way_.pop_front();
      ++vouched_;
      moved = true;
    }
    for (const uint64_t cell : numbers_of(setting_.cells)) {
      // The stream has waited until the peer had read the last use, so the peer's cell is free.
      const uint64_t filled = counters_.filled[cell];
      if (use_in(filled) <= sent_[cell] || counters_.invalid) continue;
      sent_[cell] = use_in(filled);
      under_way_.push_back(cell);
      flows_->send({kFilled, cell, filled});
      flows_->puts.put(
          setting_.cells.slice(cell, std::min(bytes_in(filled), setting_.cells.bytes_each())));
      moved = true;
    }
    return moved;
  }

  bool mirror_host() {
    const Note offers{kOffers, counters_.offers[0], counters_.offers[1], counters_.offers[2]};
    const bool moved = offers != offers_ || posted_ < counters_.posted;
    if (offers != offers_) flows_->send(offers_ = offers);
    for (; posted_ < counters_.posted; ++posted_) {
      const auto& piece = counters_.pieces[posted_ % FifoCounters::kPiecesKept];
      flows_->send({kPosted, piece[0], piece[1], piece[2]});
    }
    return moved;
  }

  bool accept(const Note& note) override {
    if (note[0] == kClaimed) {
      counters_.claimed = note[1];
      for (size_t i = 0; i < FifoCounters::kCellSets; ++i) counters_.accepted[i] = note[2 + i];
      return true;
    }
    if (!setting_.cells.contains(note[1]) || (note[0] != kArrived && note[0] != kRead))
      return false;
    (note[0] == kArrived ? counters_.arrived : counters_.read)[note[1]] = note[2];
    return true;
  }

  bool may_close() const override { return counters_.closed && under_way_.empty(); }

  // As within a host, a send does not fail because its receiver has left. That may have taken all
  // pieces, and gone before it could say so.
  void on_peer_stopped(Generation&) override {
    for (const uint64_t cell : numbers_of(setting_.cells)) counters_.arrived[cell] = kNeverAwaited;
  }

  Uses sent_{};
  std::deque<uint64_t> under_way_;
  uint64_t posted_ = 0, vouched_ = 0;
  Note offers_{kOffers};
};

class ReceivingRelay final : public FifoRelay {
 public:
  ReceivingRelay(const Route& route, Setting setting) : FifoRelay(route, std::move(setting)) {}

  bool awaits_gpu() const override {
    return std::ranges::any_of(numbers_of(setting_.cells), [this](uint64_t cell) {
      return std::min(counters_.queued[cell].load(), counters_.arrived[cell].load()) > told_[cell];
    });
  }

 private:
  bool mirror(const Generation&) override {
    bool moved = false;
    for (; landed_ < std::min(flows_->inboxes.arrived(), vouched_);
         ++landed_, under_way_.pop_front()) {
      const auto [cell, filled] = under_way_.front();
      counters_.arrived[cell] = use_in(filled);
      counters_.filled[cell] = filled;
      flows_->send({kArrived, cell, use_in(filled)});
      moved = true;
    }
    for (const uint64_t cell : numbers_of(setting_.cells)) {
      const uint64_t read = counters_.read[cell];
      if (read <= told_[cell]) continue;
      flows_->send({kRead, cell, told_[cell] = read});
      moved = true;
    }
    const auto& accepted = counters_.accepted;
    const Note claims{kClaimed, counters_.claimed, accepted[0], accepted[1], accepted[2]};
    if (!setting_.mirrors_hosts || claims == claims_) return moved;
    flows_->send(claims_ = claims);
    return true;
  }

  bool accept(const Note& note) override {
    if (note[0] == kOffers) {
      for (size_t i = 0; i < FifoCounters::kCellSets; ++i) counters_.offers[i] = note[1 + i];
      return true;
    }
    if (note[0] == kPosted) {
      auto& piece = counters_.pieces[counters_.posted % FifoCounters::kPiecesKept];
      for (size_t i = 0; i < std::size(piece); ++i) piece[i] = note[1 + i];
      ++counters_.posted;
      return note[2] < FifoCounters::kCells;
    }
    if (note[0] == kSound) {
      if (vouched_ - landed_ == under_way_.size()) return false;
      const uint64_t cell = under_way_[vouched_++ - landed_].first;
      if (note[1]) counters_.sender_failed[cell] = note[1];
      return true;
    }
    const uint64_t cell = note[1], filled = note[2];
    if (note[0] != kFilled || !setting_.cells.contains(cell) || use_in(filled) != told_[cell] + 1 ||
        bytes_in(filled) > setting_.cells.bytes_each() ||
        under_way_.size() == setting_.cells.count) {
      return false;
    }
    under_way_.emplace_back(cell, filled);
    flows_->inboxes.credit(setting_.cells.slice(cell, bytes_in(filled)));
    return true;
  }

  // Pieces that nobody has read yet stay in their cells.
  bool may_close() const override { return peer_has_closed_ && under_way_.empty(); }

  // A send ends only once its pieces have arrived, so one that is missing now will never come.
  void on_peer_stopped(Generation& generation) override {
    const auto is_missing = [this](uint64_t cell) {
      return counters_.queued[cell] > counters_.arrived[cell];
    };
    if (std::ranges::none_of(numbers_of(setting_.cells), is_missing)) return;
    const auto kind = flows_->link.health.closed ? Fault::kLeft : Fault::kMovedOn;
    generation.revoke({kind, setting_.peer, generation.rank, {}});
  }

  std::deque<std::pair<uint64_t, uint64_t>> under_way_;  // Cells, each with its `filled`.
  uint64_t landed_ = 0, vouched_ = 0;
  Uses told_{};  // The `read` that the sender knows.
  Note claims_{kClaimed};
};

}  // namespace

std::shared_ptr<FifoRelay> FifoRelay::create(bool is_sender, const Route& route, Setting setting) {
  const Cells& cells = setting.cells;
  if (setting.counters->size() < sizeof(FifoCounters) || !cells.count ||
      uint64_t{cells.first} + cells.count > FifoCounters::kCells) {
    throw std::invalid_argument("the cells do not fit a FIFO");
  }
  if (is_sender) return std::make_shared<SendingRelay>(route, std::move(setting));
  return std::make_shared<ReceivingRelay>(route, std::move(setting));
}

FifoRelay::FifoRelay(const Route& route, Setting setting)
    : Relay(route),
      setting_(std::move(setting)),
      counters_(*reinterpret_cast<FifoCounters*>(setting_.counters->data())) {}

bool FifoRelay::advance(Generation& generation, const Call&) {
  if (!flows_ && !(flows_ = open(generation, setting_.peer))) return false;
  if (flows_->link.peer_stopped()) {
    on_peer_stopped(generation);
    return flows_->link.progress();  // Unread data would keep the driver from sleeping.
  }
  // New work counts as progress, so that the GPU is polled closely again.
  uint64_t queued = 0;
  for (const uint64_t cell : numbers_of(setting_.cells)) queued += counters_.queued[cell];
  bool moved = std::exchange(queued_seen_, queued) != queued;
  if (!has_closed_) {
    moved |= mirror(generation);
    if ((has_closed_ = may_close())) flows_->send({kClosed});
  }
  const auto on_note = [&](const Note& note) {
    if (note[0] == kClosed) {
      peer_has_closed_ = true;
    } else if (!accept(note)) {
      generation.lose(flows_->link, Fault::kClosed);
    }
  };
  moved |= flows_->progress(on_note, [this] { return !peer_has_closed_; });
  is_finished_ = has_closed_ && peer_has_closed_ && !flows_->has_notes_pending();
  return moved;
}

}  // namespace elastic
