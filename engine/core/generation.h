// One membership: its links, the calls made in it, and the fault that ended it.
#pragma once

#include <array>
#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "core/mailboxes.h"
#include "transport/link.h"

namespace elastic {

// What the engine reports to Python's control thread.
class Events {
 public:
  struct LinkFailure {
    uint64_t peer_id;
    Fault::Kind kind;
  };

  Doorbell doorbell;

  void add(LinkFailure failure);
  std::vector<LinkFailure> take();

 private:
  std::mutex mutex_;
  std::vector<LinkFailure> failures_;
};

// Shared from this, so that no copy of the pointer is tied to a Python object and needs the GIL.
class Generation final : public LinkOwner, public std::enable_shared_from_this<Generation> {
 public:
  Generation(uint32_t number, int rank, std::vector<uint64_t> peer_ids, bool oversubscribed,
             std::shared_ptr<Segment> segment, std::shared_ptr<Events> events,
             std::shared_ptr<Recorder> recorder);

  const std::vector<uint64_t> peer_ids;
  const bool oversubscribed;  // The host has more ranks than cores.
  const std::shared_ptr<Recorder> recorder;
  std::atomic<bool> discarding{false};
  Mailboxes mailboxes;

  int rank_of(uint64_t peer_id) const;
  // False if that peer is no member, or has a link already.
  bool attach(const std::shared_ptr<Link>& link);
  std::vector<std::shared_ptr<Link>> links() const;
  // For any thread. It is null until the link is made.
  std::shared_ptr<Link> shared_link(int peer_rank) const;
  // Drops the links. No operation may be running.
  void detach_links();
  // For the driving thread: null until the link is made.
  Link* link(int peer_rank) {
    Link* link = peers_[peer_rank].link.load(std::memory_order_acquire);
    if (link && !link->serves(this)) link->reset(this, peer_rank);
    return link;
  }
  void reclaim_arena() override;

  // For a member that closed before it had a link.
  void mark_absent(int peer_rank);
  bool absent(int peer_rank) const { return peers_[peer_rank].absent; }

  // Revokes if this rank has entered a collective that a peer, having stopped, never will.
  void check_for_departed_peers();

  // Call it before a stream is released from a failed call. The work behind that call passes its
  // undefined output on, and reaches the neighbours' GPUs sooner than a notice reaches their hosts.
  void give_up() const { segment_->control_block().gave_up = number; }
  // Any thread, after it has seen a result that may stem from a neighbour's GPU. If it is true,
  // this generation is about to stop. It means nothing once it has.
  bool neighbour_gave_up() const;

  // Numbers a call and remembers it. `peer_rank` is -1 for a collective.
  Call enter(uint32_t lane, int peer_rank, const Signature& signature);
  std::optional<Call> recall(uint32_t lane, uint32_t call_number, int peer_rank) const;
  void forget_calls();
  uint32_t next_number(uint32_t lane, int peer_rank) const;
  uint32_t entered() const { return entered_; }
  // How many collectives this rank has entered in each group's lane.
  std::map<uint32_t, uint32_t> entered_by_lane() const;
  // For a child's collective that a kernel runs. The next heartbeat tells those ranks that this one
  // waits in it, as it does of the engine's own calls.
  struct KernelWait {
    Call call;
    std::vector<int> members;
  };
  void note_kernel_wait(KernelWait wait);
  std::map<uint32_t, KernelWait> take_kernel_waits();
  // The linked ranks that had not entered that collective of the whole group at their last
  // heartbeat.
  std::vector<int> yet_to_enter(uint32_t call_number) const;

  bool stopped() const override { return stopped_.load(std::memory_order_acquire); }
  Fault fault() const;
  void revoke(Fault fault) override;
  // Stops without a fault: peers fail only if they still need this rank.
  void pause(Notice::Kind notice, uint64_t votes = UINT64_MAX);
  // A rank that has paused without casting that vote, or -1.
  int paused_before(uint64_t vote) const;
  void lose(Link& link, Fault::Kind how) override;

  void report_mismatch(const Call& own, int peer_rank, const std::optional<Call>& theirs) override;
  void note_call_of(int peer_rank, const Call& call);
  // Tells the peers what this rank called where the mismatch was, and returns what all are known
  // to have called.
  std::map<int, Signature> share_mismatch();

 private:
  static constexpr size_t kCallsKept = 4096;
  struct Peer {
    std::atomic<Link*> link{nullptr};
    std::atomic<bool> absent{false};
  };
  struct Entry {
    Call call;
    int peer_rank;
  };

  void notify_all_peers(const Notice& notice) const;

  const std::shared_ptr<Segment> segment_;
  const std::shared_ptr<Events> events_;
  std::map<uint64_t, int> ranks_;
  std::vector<Peer> peers_;
  std::atomic<bool> stopped_{false};

  mutable std::mutex mutex_;
  std::vector<std::shared_ptr<Link>> links_;
  std::vector<const Link*> neighbours_;  // Those of `links_` that share memory.
  Fault fault_;
  std::optional<Notice> final_notice_;
  std::map<int, Call> peers_calls_;
  bool shared_mismatch_ = false;
  std::map<uint32_t, KernelWait> kernel_waits_;  // By lane.

  mutable std::mutex calls_mutex_;
  std::map<std::pair<uint32_t, int>, uint32_t> call_counts_;
  std::vector<Entry> calls_;
  uint64_t calls_made_ = 0;
  std::atomic<uint32_t> entered_{0};
};

}  // namespace elastic
