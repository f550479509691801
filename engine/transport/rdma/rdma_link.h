// A link whose stream is spread over RDMA rails. It keeps each piece until a rail has confirmed it,
// so when one fails the stream goes on without a gap: over the others, then over the standby, and
// at last over TCP. What none of these can carry waits for a rail to be replaced.
// Puts use the same rails, but write straight into their inboxes.
#pragma once

#include <mutex>
#include <set>

#include "transport/rdma/rail.h"
#include "transport/rdma/tcp_fallback.h"
#include "transport/rdma/writes.h"
#include "transport/stream_link.h"

namespace elastic {

// What a link shares with the control thread, which makes its rails and replaces failed ones.
struct RdmaLinkState {
  explicit RdmaLinkState(size_t ring_bytes) : rings(std::make_shared<Rings>(ring_bytes)) {}

  // Throws std::system_error once the link has closed.
  void hand_over(std::shared_ptr<Rail> rail);
  // Other than the standby.
  bool has_rails();

  const std::shared_ptr<Rings> rings;
  std::atomic<uint64_t> tcp_bytes_sent{0};
  std::atomic<bool> closed{false};

  std::mutex mutex;
  std::vector<std::shared_ptr<Rail>> waiting;
  std::atomic<bool> any_waiting{false};
  std::vector<std::weak_ptr<Rail>> handed_over;
};

class RdmaLink final : public StreamLink, private RingConnection::Listener {
 public:
  RdmaLink(uint64_t peer_id, int side_fd, int data_fd, std::shared_ptr<RdmaLinkState> link_state,
           std::shared_ptr<Segment> segment, bool may_use_tcp, double outage_seconds);
  ~RdmaLink() override;

  const char* transport() const override { return "rdma"; }
  void shut_down() override;
  bool data_missing() const override;
  bool has_rails() const override { return link_state_->has_rails(); }
  bool progress() override;
  ControlBlock::Sleep before_sleep(std::vector<pollfd>& fds) const override;
  bool waits() const override { return StreamLink::waits() || writes_.any(); }
  void fence() override;

  // It must stay where it is until it has ended, or the link is reset.
  void write(Write& write) { writes_.add(write); }
  // An inbox is lent from its credit until its announcement.
  void note_lent(int inboxes) { inboxes_lent_ += inboxes; }
  void note_striped(size_t bytes) { link_state_->tcp_bytes_sent += bytes; }

 private:
  size_t write_some(std::span<const iovec> spans) override;
  size_t read_some(std::span<const iovec> spans) override;
  void on_written(Payload& payload) override { unconfirmed_.emplace_back(written_, &payload); }
  void on_reset() override;

  void on_confirmed(const RingConnection& connection, uint64_t position) override;
  void on_arrived(Tag tag, uint32_t bytes) override;
  bool has_arrived(uint64_t position) const override { return position < arrived_; }
  Tag tag_of(uint32_t immediate) const override;

  size_t append(const std::byte* data, size_t bytes, const Region* region);
  void adopt_rails();
  bool poll_rails();
  bool post_pieces();
  bool post_notices();
  bool post_writes();
  template <class Suits>
  Rail* next_rail(Suits suits);
  RingConnection* next_connection();
  void limit_outage();
  void on_rail_failed(const Rail& rail);
  void on_peers_end_dead(uint32_t id);
  void fail_those_dead_there();
  void note_dead_here(uint32_t id);
  bool release_payloads();
  void end_zero_copy();

  const std::shared_ptr<RdmaLinkState> link_state_;
  const Rings& rings_;
  const std::shared_ptr<Segment> segment_;
  const bool may_use_tcp_;
  const double outage_seconds_;
  std::vector<std::shared_ptr<Rail>> rails_, failed_;
  Writes writes_;
  int inboxes_lent_ = 0;
  mutable TcpFallback socket_;
  size_t turn_ = 0;
  bool garbled_ = false;
  bool stranded_ = false;  // In this pass, something has found no connection to carry it.
  std::optional<Clock::time_point> outage_deadline_;
  bool abandoned_ = false;  // The last call failed, so nobody needs what is still on its way.

  // A failed rail's writes may yet arrive, until its other end is dead too. So the stream must not
  // come round to where they would land: this has the first such position, by the rail's id.
  std::map<uint32_t, uint64_t> unfenced_;
  std::set<uint32_t> dead_here_, dead_there_;
  std::deque<uint32_t> lately_dead_, to_fail_;
  bool notices_due_ = false;  // Also set where some may have been lost with a rail.

  // Positions in the outgoing stream. `sent_` says how far it is confirmed.
  uint64_t written_ = 0, peer_has_read_ = 0;
  std::deque<Piece> pieces_;
  std::deque<uint64_t> uncredited_;  // Where the pieces begin that the peer may not have read.
  std::deque<std::pair<uint64_t, Payload*>> unconfirmed_;

  // Positions in the incoming stream. `received_` says how far it has been read.
  uint64_t arrived_ = 0, credited_ = 0;
  std::map<uint64_t, uint32_t> beyond_gap_;
  std::deque<uint64_t> owed_;  // Where the pieces begin for which no credit has been given.
  std::atomic<Clock::time_point> starved_at_{};  // When a read last found nothing.
};

}  // namespace elastic
