// Relays: standing proxies that carry to other hosts what a GPU leaves in memory, and bring what
// their peers send. They make no CUDA call, so no stream or lock of CUDA's can hold them up.
#pragma once

#include "core/proxy.h"
#include "proxy/puts.h"

namespace elastic {

// The notes and puts of one relay on one link, in both directions.
class PeerFlows {
 public:
  PeerFlows(const Flow& flow, const Striping& striping)
      : link(*flow.link),
        puts(flow.plus(1), striping),
        inboxes(flow.plus(1), striping),
        notes_out_(flow),
        notes_in_(flow) {}

  Link& link;
  PutSender puts;
  PutReceiver inboxes;

  void send(const Note& note) {
    notes_out_.send(note);
    ++notes_sent_;
  }

  // Moves what it can, and passes each note to `on_note` for as long as `wants_note` holds.
  template <class OnNote, class WantsNote>
  bool progress(OnNote on_note, WantsNote wants_note) {
    bool moved = false;
    while (true) {
      if (!expects_note_ && wants_note()) {
        notes_in_.expect(true);
        expects_note_ = true;
      }
      moved |= link.progress();
      const std::optional<Note> note = notes_in_.take();
      if (!note) break;
      expects_note_ = false;
      on_note(*note);
      moved = true;
    }
    notes_out_.completed();
    return puts.progress() | inboxes.progress() | moved;
  }

  bool has_notes_pending() { return expects_note_ || notes_out_.completed() < notes_sent_; }

 private:
  NoteSender notes_out_;
  NoteReceiver notes_in_;
  uint64_t notes_sent_ = 0;
  bool expects_note_ = false;
};

class Relay : public Proxy {
 public:
  // Both ends must give the same lane, from kFirstRelayLane on.
  struct Route {
    uint32_t lane;
    StripePool* pool;
    size_t streams;
  };

  std::span<Link* const> links() const final { return links_; }
  int awaited(const Generation& generation) const final { return generation.rank; }
  int64_t end(bool failed) final {
    if (failed) route_.pool->cancel_stopped();
    return 0;
  }

 protected:
  explicit Relay(const Route& route) : route_(route) {}

  // Null until there is a link to that rank.
  std::unique_ptr<PeerFlows> open(Generation& generation, int rank) {
    Link* link = generation.link(rank);
    if (!link) return nullptr;
    links_.push_back(link);
    return std::make_unique<PeerFlows>(Flow{link, generation.number, {route_.lane, 0, {}}, 1},
                                       Striping{route_.pool, &generation, route_.streams});
  }

 private:
  const Route route_;
  std::vector<Link*> links_;
};

}  // namespace elastic
