// Serves a window that spans hosts. It drains the queue that kernels fill with puts and signals,
// and lends each peer the parts of this rank's array that its puts name.
#pragma once

#include "relay/relay.h"

namespace elastic {

// As in kernels/window_abi.cuh.
struct WindowQueue {
  static constexpr size_t kRequests = 64, kChannels = 2048;
  struct alignas(64) Request {
    std::atomic<uint64_t> offset;
    std::atomic<uint32_t> rank, bytes;
    std::atomic<uint64_t> ticket;
  };

  std::atomic<uint64_t> finished;
  Request requests[kRequests];
};

class WindowRelay final : public Relay {
 public:
  struct Setting {
    std::shared_ptr<const Mapping> queue;  // It owns the slots too.
    std::shared_ptr<const RegisteredMemory> slots, array;
    // By rank, and null for those of other hosts. Each begins with that rank's counts of signals.
    // This rank's owns its array, unless that is in a GPU's memory.
    std::vector<std::shared_ptr<const Mapping>> counts;
  };

  WindowRelay(const Route& route, Setting setting);

  // For any thread, once no kernel uses the window. The relay finishes when all its peers have
  // closed too, since until then they may put.
  void close() { is_closed_ = true; }

  bool advance(Generation& generation, const Call&) override;
  bool finished() const override { return is_finished_; }
  bool awaits_gpu() const override { return !is_closed_; }

 private:
  // A put, or without bytes a signal on channel `offset`.
  struct Access {
    uint64_t offset, bytes;
  };
  struct Request : Access {
    uint32_t rank;
    bool is_sent = false;
    uint64_t number = 0;  // Among those that were sent to that rank.
  };
  struct Peer {
    std::unique_ptr<PeerFlows> flows;
    uint64_t sent = 0, confirmed = 0, puts_sent = 0;
    // What the peer has asked for and is not done. The first `credited` have their inboxes.
    std::deque<Access> asked;
    size_t credited = 0;
    uint64_t done = 0, puts_done = 0;
    bool has_closed = false, knows_of_close = false;
  };

  bool is_valid(const Access& access) const;
  bool take_requests(Generation& generation);
  bool send_signals(int own_rank);
  void send(Request& request);
  bool has_arrived(const Request& request) const;
  bool finish_requests();
  bool serve(Generation& generation, int rank, Peer& peer);
  bool accept(Peer& peer, const Note& note) const;
  bool grant(int own_rank, int rank, Peer& peer);
  void count_signal(int receiver, int sender, uint64_t channel) const;

  const Setting setting_;
  WindowQueue& queue_;
  const size_t slot_bytes_;
  std::map<int, Peer> peers_;     // Those of other hosts, by rank.
  std::deque<Request> requests_;  // From the ticket after `finished_` on.
  uint64_t finished_ = 0;
  std::atomic<bool> is_closed_{false};
  bool is_finished_ = false;
};

}  // namespace elastic
