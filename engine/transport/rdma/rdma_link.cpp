#include "transport/rdma/rdma_link.h"

#include <algorithm>
#include <cstring>
#include <system_error>

namespace elastic {
namespace {

// Each takes up to two places in a send queue. The rest of that is for notices.
constexpr size_t kPiecesMax = 48;
static_assert(2 * (kPiecesMax + Writes::kPartsMax) <= Rail::kSendsMax / 2);
// Twice as many as can be alive at once.
constexpr size_t kDeadAnnounced = 10;
// Credit is given for this part of what may be uncredited, in bytes or in pieces.
constexpr size_t kCreditsPerRing = 4;
// Below this, a copy costs less than a write of its own.
constexpr size_t kZeroCopyBytesMin = 16 << 10;
constexpr std::chrono::milliseconds kZeroCopyGrace{4}, kFlushMax{20}, kRecentPoll{100};

// Small pieces run out of receives before they fill the ring. The rest is for notices and repeats.
size_t uncredited_max(const Rings& rings) { return rings.receives * 3 / 4; }

void drop_before(std::deque<uint64_t>& positions, uint64_t end) {
  while (!positions.empty() && positions.front() < end) positions.pop_front();
}

}  // namespace

void RdmaLinkState::hand_over(std::shared_ptr<Rail> rail) {
  if (closed) throw std::system_error(ENOTCONN, std::generic_category(), "the link has closed");
  std::lock_guard lock(mutex);
  std::erase_if(handed_over, [](const auto& each) { return each.expired(); });
  handed_over.push_back(rail);
  waiting.push_back(std::move(rail));
  any_waiting = true;
}

bool RdmaLinkState::has_rails() {
  std::lock_guard lock(mutex);
  return std::ranges::any_of(handed_over, [](const auto& each) {
    const auto rail = each.lock();
    return rail && rail->may_send && !(rail->is_standby() || rail->failure || rail->given_up);
  });
}

RdmaLink::RdmaLink(uint64_t peer_id, int side_fd, int data_fd,
                   std::shared_ptr<RdmaLinkState> link_state, std::shared_ptr<Segment> segment,
                   bool may_use_tcp, double outage_seconds)
    : StreamLink(peer_id, side_fd, data_fd),
      link_state_(std::move(link_state)),
      rings_(*link_state_->rings),
      segment_(std::move(segment)),
      may_use_tcp_(may_use_tcp),
      outage_seconds_(outage_seconds),
      socket_(data_.fd(), rings_) {}

RdmaLink::~RdmaLink() {
  if (!link_state_->closed.exchange(true) && !abandoned_ && !health.closed) socket_.linger();
  adopt_rails();
  for (const auto& rail : rails_) rail->close();
  for (const auto& rail : failed_) rail->close();
}

void RdmaLink::shut_down() {
  link_state_->closed = true;
  StreamLink::shut_down();
}

// Only the driving thread can tell what has arrived, so this is true only while that thread polls.
bool RdmaLink::data_missing() const {
  return received() < health.peer_sent && Clock::now() - starved_at_.load() < kRecentPoll;
}

bool RdmaLink::progress() {
  abandoned_ = stranded_ = false;
  if (link_state_->any_waiting) adopt_rails();
  bool moved = poll_rails();
  if (!to_fail_.empty()) {
    fail_those_dead_there();
    poll_rails();
  }
  moved |= StreamLink::progress();
  moved |= post_pieces();
  moved |= post_writes();
  moved |= post_notices();
  // They must be sent now: the call may end with this pass.
  if (moved && socket_.has_unsent()) socket_.poll(*this);
  moved |= release_payloads();
  if (socket_.ended()) health.data_ended = true;
  if (garbled_) report_garbage();
  limit_outage();
  return moved;
}

// Heartbeats do not end this wait, since they count only the bytes that have been confirmed.
void RdmaLink::limit_outage() {
  if (!stranded_ || health.closed) return outage_deadline_.reset();
  if (!outage_deadline_) outage_deadline_ = after(outage_seconds_);
  if (Clock::now() < *outage_deadline_) return;
  // With TCP, it is GPU memory that waits. The next generation sends that through pinned memory.
  may_use_tcp_ ? generation_->revoke_as_culprit(Fault::kNoRail)
               : generation_->lose(*this, Fault::kSilent);
}

ControlBlock::Sleep RdmaLink::before_sleep(std::vector<pollfd>& fds) const {
  for (const auto& rail : rails_) rail->before_sleep(fds);
  socket_.before_sleep(fds);
  return ControlBlock::kAwake;
}

void RdmaLink::adopt_rails() {
  std::lock_guard lock(link_state_->mutex);
  for (auto& rail : std::exchange(link_state_->waiting, {})) rails_.push_back(std::move(rail));
  if (link_state_->any_waiting.exchange(false)) outage_deadline_.reset();
}

bool RdmaLink::poll_rails() {
  bool moved = socket_.poll(*this);
  std::erase_if(failed_, [&](const auto& rail) {
    // The device may have acknowledged a piece whose completion comes after the error's.
    const bool active = rail->poll(*this);
    moved |= active;
    if (active || !rail->drained()) return false;
    rail->close();
    return true;
  });
  std::erase_if(rails_, [&](const auto& rail) {
    moved |= rail->poll(*this);
    if (!rail->failure) return false;
    on_rail_failed(*rail);
    failed_.push_back(rail);
    moved = true;
    return true;
  });
  return moved;
}

void RdmaLink::on_rail_failed(const Rail& rail) {
  for (Piece& piece : pieces_) {
    if (piece.connection != &rail || piece.confirmed) continue;
    piece.connection = nullptr;
    if (!dead_there_.contains(rail.id())) unfenced_.try_emplace(rail.id(), piece.position);
  }
  writes_.on_rail_failed(rail);
  note_dead_here(rail.id());
}

void RdmaLink::note_dead_here(uint32_t id) {
  if (dead_here_.insert(id).second) lately_dead_.push_back(id);
  if (lately_dead_.size() > kDeadAnnounced) lately_dead_.pop_front();
  notices_due_ = true;
}

void RdmaLink::on_peers_end_dead(uint32_t id) {
  dead_there_.insert(id);
  unfenced_.erase(id);
  // Not now, since the rails are being polled.
  if (!dead_here_.contains(id)) to_fail_.push_back(id);
}

void RdmaLink::fail_those_dead_there() {
  adopt_rails();
  for (const uint32_t id : std::exchange(to_fail_, {})) {
    for (const auto& rail : rails_) {
      if (rail->id() == id) rail->fail("its other end failed");
    }
    note_dead_here(id);
  }
}

template <class Suits>
Rail* RdmaLink::next_rail(Suits suits) {
  Rail* standby = nullptr;
  for (size_t tries = rails_.size(); tries--;) {
    Rail* rail = rails_[turn_++ % rails_.size()].get();
    if (!suits(*rail)) continue;
    if (!rail->is_standby()) return rail;
    standby = rail;
  }
  return standby;
}

RingConnection* RdmaLink::next_connection() {
  if (Rail* rail = next_rail([](const Rail& each) { return each.may_send.load(); })) return rail;
  if (may_use_tcp_) return &socket_;
  stranded_ = true;
  return nullptr;
}

bool RdmaLink::post_writes() {
  // The peer may have fenced this generation's credits, and a rail that is new would get past that.
  if (!writes_.any() || generation_->stopped()) return false;
  const auto choose = [this](const Write& write) {
    Rail* rail = next_rail(
        [&](const Rail& each) { return each.can_write(*write.source.memory, write.inbox); });
    // Copying a GPU's memory could queue behind the stream that waits for this put.
    stranded_ |= !rail && write.needs_rail();
    return rail;
  };
  return writes_.progress(choose, dead_there_);
}

void RdmaLink::fence() {
  if (!std::exchange(inboxes_lent_, 0)) return;
  adopt_rails();
  for (const auto& rail : rails_) rail->fail(Rail::kFenced);
}

bool RdmaLink::post_pieces() {
  bool moved = false;
  for (Piece& piece : pieces_) {
    if (piece.connection || piece.confirmed) continue;
    if (!(piece.connection = next_connection())) break;
    piece.open = false;
    piece.connection->post(piece);
    if (piece.connection == &socket_) link_state_->tcp_bytes_sent += piece.bytes;
    moved = true;
  }
  return moved;
}

bool RdmaLink::post_notices() {
  const size_t pieces = uncredited_max(rings_) / kCreditsPerRing;
  const bool many_read = owed_.size() > pieces && owed_[pieces] < received();
  const bool much_read = received() - credited_ >= rings_.bytes / kCreditsPerRing;
  if (!notices_due_ && !many_read && !much_read) return false;
  RingConnection* connection = next_connection();
  if (!connection) return false;
  connection->post_notice({Tag::kCredit, credited_ = received()});
  drop_before(owed_, credited_);
  if (std::exchange(notices_due_, false)) {
    for (const uint32_t id : lately_dead_) connection->post_notice({Tag::kDead, id});
  }
  return true;
}

size_t RdmaLink::write_some(std::span<const iovec> spans) {
  const uint64_t start = written_;
  for (const iovec& span : spans) {
    const auto* data = static_cast<const std::byte*>(span.iov_base);
    const Region* region = span.iov_len >= kZeroCopyBytesMin ? segment_->region_of(data) : nullptr;
    for (size_t done = 0; done < span.iov_len;) {
      const size_t taken = append(data + done, span.iov_len - done, region);
      if (!taken) return written_ - start;
      done += taken;
      // The device works on a full piece while the next one is copied.
      if (pieces_.back().bytes == rings_.piece_bytes_max) post_pieces();
    }
  }
  return written_ - start;
}

// Adds to the last piece if that is still open, or else begins one.
size_t RdmaLink::append(const std::byte* data, size_t bytes, const Region* region) {
  const bool zero_copy = region != nullptr;
  uint64_t free_from = std::min(peer_has_read_, sent_.load(std::memory_order_relaxed));
  for (const auto& [id, position] : unfenced_) free_from = std::min(free_from, position);
  const size_t offset = rings_.offset_of(written_);
  const Piece* last = pieces_.empty() ? nullptr : &pieces_.back();
  const bool extends =
      last && !zero_copy && offset && last->open && last->bytes < rings_.piece_bytes_max;
  bytes = std::min({bytes, rings_.bytes - offset, free_from + rings_.bytes - written_,
                    rings_.piece_bytes_max - (extends ? last->bytes : 0)});
  if (!bytes) return 0;
  if (!extends) {
    if (pieces_.size() == kPiecesMax || uncredited_.size() == uncredited_max(rings_)) return 0;
    uncredited_.push_back(written_);
    pieces_.push_back({.position = written_,
                       .zero_copy_source = zero_copy ? data : nullptr,
                       .region = region,
                       .open = !zero_copy});
  }
  if (!zero_copy) copy_bytes(rings_.out() + offset, data, bytes);
  pieces_.back().bytes += static_cast<uint32_t>(bytes);
  written_ += bytes;
  return bytes;
}

void RdmaLink::on_confirmed(const RingConnection& connection, uint64_t position) {
  if (position >= Writes::kFirstId) return writes_.on_confirmed(connection, position);
  const auto piece = std::ranges::find(pieces_, position, &Piece::position);
  // Once a piece has been posted again, only the new connection may confirm it: it may still be
  // reading.
  if (piece != pieces_.end() && piece->connection == &connection) piece->confirmed = true;
}

// A call ends only when its bytes have arrived, since nobody would resend them while Python runs.
bool RdmaLink::release_payloads() {
  for (; !pieces_.empty() && pieces_.front().confirmed; pieces_.pop_front()) {
    sent_.store(pieces_.front().position + pieces_.front().bytes, std::memory_order_relaxed);
  }
  if (unconfirmed_.empty()) return false;
  // A peer that has stopped has all that it needs, and may never acknowledge it.
  const bool peer_is_done = peer_stopped();
  if (peer_is_done) end_zero_copy();
  const size_t before = unconfirmed_.size();
  while (!unconfirmed_.empty() && (peer_is_done || unconfirmed_.front().first <= sent_)) {
    --unconfirmed_.front().second->holders;
    unconfirmed_.pop_front();
  }
  return unconfirmed_.size() < before;
}

Tag RdmaLink::tag_of(uint32_t immediate) const {
  const Tag::Kind kind = Tag::kind_of(immediate);
  if (kind == Tag::kDead) return {kind, immediate % (1u << Tag::kNumberBits)};
  return Tag::nearest_to(kind == Tag::kCredit ? peer_has_read_ : arrived_, immediate);
}

void RdmaLink::on_arrived(Tag tag, uint32_t bytes) {
  if (tag.kind == Tag::kDead) return on_peers_end_dead(static_cast<uint32_t>(tag.number));
  if (tag.kind == Tag::kCredit) {
    peer_has_read_ = std::max(peer_has_read_, tag.number);
    garbled_ |= peer_has_read_ > written_;
    drop_before(uncredited_, peer_has_read_);
    return;
  }
  const uint64_t position = tag.number;
  if (has_arrived(position)) return;
  if (tag.kind == Tag::kBulk)
    std::memcpy(&bytes, rings_.in() + rings_.length_offset_of(position), sizeof bytes);
  if (!bytes || bytes > rings_.bytes || position - received() > rings_.bytes - bytes) {
    garbled_ = true;
    return;
  }
  if (position > arrived_) return void(beyond_gap_.emplace(position, bytes));
  owed_.push_back(std::exchange(arrived_, arrived_ + bytes));
  while (!beyond_gap_.empty() && beyond_gap_.begin()->first == arrived_) {
    owed_.push_back(arrived_);
    arrived_ += beyond_gap_.extract(beyond_gap_.begin()).mapped();
  }
}

size_t RdmaLink::read_some(std::span<const iovec> spans) {
  const uint64_t start = received();
  uint64_t position = start;
  for (const iovec& span : spans) {
    for (size_t done = 0; done < span.iov_len && position < arrived_;) {
      const size_t offset = rings_.offset_of(position);
      const size_t bytes =
          std::min({span.iov_len - done, arrived_ - position, rings_.bytes - offset});
      copy_bytes(static_cast<std::byte*>(span.iov_base) + done, rings_.in() + offset, bytes);
      done += bytes;
      position += bytes;
    }
  }
  received_.store(position, std::memory_order_relaxed);
  starved_at_.store(position == start ? Clock::now() : Clock::time_point{},
                    std::memory_order_relaxed);
  return position - start;
}

void RdmaLink::on_reset() {
  abandoned_ |= waits() || !unconfirmed_.empty();
  end_zero_copy();
  unconfirmed_.clear();
  writes_.forget();
  outage_deadline_.reset();
  StreamLink::on_reset();
}

// Returns once no device reads the caller's arrays, which could otherwise change on their way.
void RdmaLink::end_zero_copy() {
  auto reads_array = [](const Piece& piece) {
    return piece.zero_copy_source && piece.connection && !piece.confirmed;
  };
  auto poll_while = [this](auto&& condition, Clock::duration at_most) {
    for (const auto until = Clock::now() + at_most; condition() && Clock::now() < until;) {
      poll_rails();
    }
  };
  poll_while([&] { return std::ranges::any_of(pieces_, reads_array); }, kZeroCopyGrace);
  for (Piece& piece : pieces_) {
    if (reads_array(piece)) static_cast<Rail*>(piece.connection)->fail("a write was cut short");
    if (!piece.confirmed) piece.stage(rings_);
  }
  auto flushing = [](const auto& rail) { return rail->failure && rail->sending(); };
  poll_while(
      [&] {
        return std::ranges::any_of(rails_, flushing) || std::ranges::any_of(failed_, flushing);
      },
      kFlushMax);
}

}  // namespace elastic
