// The interface of a transport: the connection to one peer. It outlives generations, and carries
// frames of all lanes in order.
#pragma once

#include <poll.h>

#include <algorithm>
#include <atomic>
#include <deque>
#include <map>
#include <optional>
#include <vector>

#include "protocol/wire.h"
#include "telemetry/recorder.h"
#include "transport/segment.h"
#include "transport/side_channel.h"
#include "transport/stripes.h"

namespace elastic {

class Link;

// What a link needs of the generation that it serves. core/generation.h implements it.
class LinkOwner {
 public:
  LinkOwner(uint32_t number, int rank) : number(number), rank(rank) {}

  const uint32_t number;  // Of the generation.
  const int rank;         // This worker's.

  virtual bool stopped() const = 0;
  // Stops all work here, and then at the peers. Only the first fault counts.
  virtual void revoke(Fault fault) = 0;
  void revoke_as_culprit(Fault::Kind kind, const Call& call = {}) {
    revoke({kind, rank, rank, call});
  }
  // Marks the link as broken, reports that to the control thread, and revokes the generation.
  virtual void lose(Link& link, Fault::Kind how) = 0;
  virtual void report_mismatch(const Call& own, int peer_rank,
                               const std::optional<Call>& theirs) = 0;
  // For the driving thread: has every link free the arena blocks that its peer has read.
  virtual void reclaim_arena() = 0;

 protected:
  ~LinkOwner() = default;
};

// One slice on its way to one or more peers.
struct Payload {
  const std::byte* data = nullptr;
  const Region* region = nullptr;  // Set if peers may read `data` zero-copy.
  // If `data` maps this file, TCP sends from its pages, which it reads until the peer has the
  // bytes.
  int file = -1;
  size_t file_offset = 0;
  uint32_t holders = 0;        // Links that still need `data`.
  uint32_t arena_readers = 0;  // Links that will take it from the arena.
  std::optional<uint64_t> staged;
};

struct Outgoing {
  Header header;
  Payload* payload;
  Link* link;
  uint32_t place = 0;  // For the link to fill in.
};

struct Incoming {
  Header expected;
  Link* link;
  std::byte* destination = nullptr;  // Where a network link puts the bytes.
  const std::byte* data = nullptr;   // Valid from `arrived` until it is released.
  bool arrived = false;
  bool is_optional = false;  // Nothing waits for it, and it may never come.
  uint32_t weight = 0;       // From the header that arrived.
  std::optional<uint64_t> cell{};
  std::vector<std::byte> stashed{};
};

// Shared by the threads that move data and watch links.
struct Health {
  std::atomic<bool> broken{false};
  std::atomic<bool> closed{false};     // The peer has sent kClose.
  std::atomic<uint32_t> paused{0};     // The last generation in which it stopped making calls.
  std::atomic<uint64_t> peer_sent{0};  // As of its latest notice.
  std::atomic<uint64_t> entered{0};    // generation << 32 | its latest collective.
  std::atomic<uint64_t> votes{0};      // When it paused.
  std::atomic<uint64_t> waits_in{0};  // lane << 32 | number, if it has said so since its last beat.
  // generation << 32 | the last vote against a step in which it has said that it waits.
  std::atomic<uint64_t> against{0};
  std::atomic<bool> data_ended{false};

  bool has_entered(uint32_t generation, uint32_t call_number) const {
    const uint64_t latest = entered;
    return latest >> 32 == generation && static_cast<int32_t>(latest - call_number) >= 0;
  }
};

class Link {
 public:
  Link(uint64_t peer_id, int side_fd) : peer_id(peer_id), side(side_fd) {}
  virtual ~Link() = default;

  const uint64_t peer_id;
  SideChannel side;
  Health health;
  Stripes stripes;
  Traffic* traffic = nullptr;  // Set before the link is attached.
  // The payload bytes expected so far, and the time spent waiting for the rest of partly received
  // frames.
  std::atomic<uint64_t> bytes_expected{0}, receive_nanoseconds{0};

  virtual const char* transport() const { return is_shared_memory() ? "shm" : "tcp"; }
  void notify(Notice notice, int attached_fd = -1);
  virtual void shut_down();
  // Whether the peer has written data that has not reached this host.
  virtual bool data_missing() const { return false; }
  // Whether it has a rail other than the standby.
  virtual bool has_rails() const { return false; }
  virtual int data_fd() const { return -1; }
  // ControlBlock::gave_up of a peer on this host.
  virtual uint32_t peer_gave_up_in() const { return 0; }
  uint64_t received() const { return received_.load(std::memory_order_relaxed); }

  // The rest is for the driving thread only.

  // Forgets all transfers, and never touches their memory again.
  void reset(LinkOwner* generation, int peer_rank);
  // Between two generations. Once it returns, the peer can write to no inbox that it was lent.
  virtual void fence() {}
  void send(Outgoing& outgoing);
  void expect(Incoming& incoming);
  // Passes on what it can of the sends, where that is cheap. `progress` does so too.
  virtual void flush() {}
  // Reads what has arrived, and says whether a frame of that call waits for its receiver.
  bool has_early_frame(uint32_t lane, uint32_t call_number);
  // Moves what it can without blocking, and says whether anything moved.
  virtual bool progress() = 0;
  // False if the peer had given up the generation by then, so that the data may be garbage.
  virtual bool release(Incoming&) { return true; }
  // Wakes the peer if it is waiting for something that `progress` or `release` has done since the
  // last call.
  virtual void wake_peer() {}
  // After a sequentially consistent fence, wakes the peer if it sleeps at least that lightly.
  virtual void wake_if_asleep(ControlBlock::Sleep) {}
  virtual const Mailbox* mailbox() const { return nullptr; }  // The peer's.
  // If so, received slices are read in the peer's memory, and need no `destination`.
  virtual bool is_shared_memory() const = 0;
  // Whether what this rank has read of the memory of a peer on its host may be garbage.
  virtual bool peer_has_retired() const { return false; }
  virtual std::optional<int> peer_core() const { return std::nullopt; }
  // The memory in which the peer looks for the next frame, if that is worth prefetching.
  virtual const void* next_frame() const { return nullptr; }
  // Frees the send buffers that the peer has finished reading.
  virtual bool reclaim_buffers() { return false; }
  // Adds the descriptors to poll, or returns when a peer on this host should wake this thread.
  virtual ControlBlock::Sleep before_sleep(std::vector<pollfd>& fds) const = 0;

  bool serves(const LinkOwner* generation) const { return generation_ == generation; }
  int peer_rank() const { return peer_rank_; }
  virtual bool waits() const {
    // A relay's note may never leave, if the peer has closed just then.
    const auto is_relays = [](const Outgoing* each) { return each->header.call.is_relay(); };
    return !std::ranges::all_of(send_queue_, is_relays) ||
           !std::ranges::all_of(expected_, &Incoming::is_optional);
  }
  bool peer_stopped() const;
  // Whether transfers are pending that the peer, having stopped, will never complete.
  bool waits_for_stopped_peer();

 protected:
  enum class Arrival { kExpected, kStale, kStash, kNotYet };
  struct Early {
    Header header;
    std::vector<std::byte> data;
  };

  // Decides what becomes of the next frame; for kExpected, it sets `incoming`.
  Arrival classify(const Header& header, Incoming*& incoming);
  void stash(Early frame);
  void report_garbage();
  virtual void on_send(Outgoing&) {}
  virtual void on_reset() = 0;
  virtual bool wants_unread_data() const { return !expected_.empty(); }

  LinkOwner* generation_ = nullptr;
  std::deque<Outgoing*> send_queue_;
  std::vector<Incoming*> expected_;
  std::atomic<uint64_t> sent_{0};
  std::atomic<uint64_t> received_{0};

 private:
  Incoming* take_expected(const Header& header);
  bool accept(const Header& header, Incoming& incoming);
  void deliver(Early frame, Incoming& incoming);

  int peer_rank_ = -1;
  std::map<uint64_t, std::deque<Early>> stash_;  // By lane and tag.
  size_t stash_bytes_ = 0;
};

}  // namespace elastic
