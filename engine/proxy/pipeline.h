// The engine's half of a call between hosts. It runs a schedule's transfers, and lets the GPU run
// each round of each step once that round's inputs are there and its outputs have room.
#pragma once

#include <variant>

#include "core/proxy.h"
#include "proxy/counters.h"
#include "proxy/puts.h"

namespace elastic {

class Pipeline final : public Proxy {
 public:
  struct Setting {
    std::shared_ptr<const Schedule> schedule;
    std::shared_ptr<Counters> counters;
    std::shared_ptr<const RegisteredMemory> network;
    StripePool* pool;
    size_t streams;
    uint64_t token;
    bool is_replay;
  };

  explicit Pipeline(Setting setting);

  bool advance(Generation& generation, const Call& call) override;
  bool finished() const override { return unfinished_ == 0 && is_started_; }
  std::span<Link* const> links() const override { return links_; }
  bool has_slack() const override { return has_slack_ && is_started_; }
  int unlinked() const override;
  int awaited(const Generation& generation) const override;
  int64_t end(bool failed) override;

 private:
  struct Progress {
    uint32_t rounds, begun = 0, completed = 0;
  };
  using Mover = std::variant<PutSender, PutReceiver, NoteSender, NoteReceiver>;

  bool start(Generation& generation, const Call& call);
  bool note_steps(Generation& generation);
  void end_steps();
  bool has_read_sound_data(Generation& generation) const;
  bool advance_transfers();
  bool open_gates();
  uint32_t rounds_allowed(const Node& node) const;
  bool complete(size_t node, uint64_t rounds);

  const Setting setting_;
  const Schedule& schedule_;
  Counters::Page& page_;
  std::vector<Link*> links_;
  std::deque<Mover> movers_;        // By transfer.
  std::vector<Progress> progress_;  // By node.
  size_t unfinished_ = 0, unfinished_steps_ = 0;
  bool is_started_ = false, has_slack_ = false;
  Clock::time_point started_at_, steps_ended_at_;
};

}  // namespace elastic
