// Carries GPU messages between hosts. Each end has its own copy of the FIFO of
// elastic_comm/cuda/p2p/fifo.py, in which the relay acts for the other end. So the streams and
// their hosts work as they do within a host.
#pragma once

#include "relay/relay.h"

namespace elastic {

// As in elastic_comm/cuda/relays/counters.py, which explains the fields.
struct FifoCounters {
  using Word = std::atomic<uint64_t>;
  static constexpr size_t kCells = 74, kPiecesKept = 10, kCellSets = 3;
  static constexpr int kLengthBits = 24;

  Word gpu[2], scratch_bytes, invalid, posted, pieces[kPiecesKept][3], offers[kCellSets];
  Word sender_failed[kCells], filled[kCells];
  Word mapped, claimed, accepted[kCellSets], read[kCells];
  Word queued[kCells], arrived[kCells], forwarding, closed;
};

class FifoRelay : public Relay {
 public:
  // Consecutive cells of a FIFO, which lie in `memory` without gaps.
  struct Cells {
    uint32_t first, count;
    std::shared_ptr<const RegisteredMemory> memory;
    std::shared_ptr<const Mapping> owner;  // Of that memory, unless it is a GPU's.

    bool contains(uint64_t cell) const { return cell - first < count; }
    size_t bytes_each() const { return memory->bytes / count; }
    Slice slice(uint64_t cell, size_t bytes) const {
      return {memory.get(), (cell - first) * bytes_each(), bytes};
    }
  };
  struct Setting {
    int peer;
    std::shared_ptr<const Mapping> counters;
    Cells cells;
    bool mirrors_hosts;  // One of a FIFO's relays also carries what the two hosts tell each other.
  };

  static std::shared_ptr<FifoRelay> create(bool is_sender, const Route& route, Setting setting);

  bool advance(Generation& generation, const Call&) final;
  bool finished() const final { return is_finished_; }

 protected:
  FifoRelay(const Route& route, Setting setting);

  // Tells the peer what has changed in the counters. Says whether anything has.
  virtual bool mirror(const Generation& generation) = 0;
  // False if the note is garbage.
  virtual bool accept(const Note& note) = 0;
  // Whether it will never need to send anything more.
  virtual bool may_close() const = 0;
  virtual void on_peer_stopped(Generation& generation) = 0;

  const Setting setting_;
  FifoCounters& counters_;
  std::unique_ptr<PeerFlows> flows_;
  bool peer_has_closed_ = false;

 private:
  uint64_t queued_seen_ = 0;
  bool has_closed_ = false, is_finished_ = false;
};

}  // namespace elastic
