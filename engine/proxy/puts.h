// Puts: bytes that go from registered memory straight into an inbox of the peer's.
//
// The receiver lends an inbox to the link with a *credit*. The sender moves the bytes, and then
// ends the loan with an *announcement*. The k-th put of a flow lands in its k-th inbox, and the two
// must be equally long. An RDMA link writes the bytes. Any other link, and one whose rails cannot
// reach the memory, sends them as frames, over its stripes if it has some.
//
// TCP sends a large put from its source's pages, which a GPU overwrites once the sender has failed.
// So the receiver gives a *receipt* for those bytes, and only then are they announced.
#pragma once

#include "core/stripe_pool.h"
#include "proxy/notes.h"
#include "transport/rdma/rdma_link.h"

namespace elastic {

constexpr uint8_t kTagsPerPut = 4;

// How a flow may use stripes. With fewer than two streams it uses none.
struct Striping {
  StripePool* pool;
  Generation* generation;
  size_t streams;  // The most stripes of a link, and threads of the pool.
};

// The bytes of one put as frames, at either end.
class FramedPut {
 public:
  // Both ends must give the same `number`, which counts the flow's puts, and `stripes`.
  FramedPut(const Flow& flow, const Striping& striping, const Slice& slice, uint64_t number,
            size_t stripes, bool is_outgoing, bool in_place = false);

  bool is_done();

 private:
  std::optional<Frames> unstriped_;
  std::vector<std::shared_ptr<StripePool::Job>> jobs_;
};

// These two are for the driving thread. Their owner calls `progress` and `wake_peer` on the link,
// and may destroy them only once they are idle or the link has been reset.
class PutSender {
 public:
  PutSender(const Flow& flow, const Striping& striping);

  void put(const Slice& source);
  // Says whether anything moved.
  bool progress();
  // How many puts have been announced. Their sources are free.
  uint64_t completed() const { return completed_; }

 private:
  struct Put {
    Slice source;
    std::optional<Note> credit{};
    std::optional<Write> write{};
    std::optional<FramedPut> frames{};
  };

  bool start(Put& put, uint64_t number);
  bool announce(Put& put, uint64_t number);

  const Flow flow_;
  const Striping striping_;
  RdmaLink* const rdma_;
  NoteReceiver credits_, receipts_;
  NoteSender announcements_;
  std::deque<Put> puts_;
  // These count from the front of `puts_`.
  size_t credited_ = 0, started_ = 0, announced_ = 0;
  uint64_t completed_ = 0;
};

class PutReceiver {
 public:
  PutReceiver(const Flow& flow, const Striping& striping);

  void credit(const Slice& inbox);
  bool progress();
  // How many inboxes are full and flushed. The peer cannot write to them any more.
  uint64_t arrived() const { return arrived_; }

 private:
  struct Put {
    Slice inbox;
    std::optional<FramedPut> frames{};
    std::optional<Note> announcement{};
    bool owes_receipt = false;
  };

  void accept_announced();

  const Flow flow_;
  const Striping striping_;
  RdmaLink* const rdma_;
  NoteSender credits_, receipts_;
  NoteReceiver announcements_;
  std::deque<Put> puts_;
  size_t landed_ = 0, announced_ = 0, accepted_ = 0;  // From the front of `puts_`.
  uint64_t arrived_ = 0, receipts_sent_ = 0;
};

}  // namespace elastic
