// One call in flight: it runs a plan over the caller's arrays.
//
// The arrays are cut into slices, which are pipelined through the plan's stages. In one tick, each
// stage works on one slice.
#pragma once

#include <atomic>
#include <memory>
#include <span>
#include <vector>

#include "base/copy.h"
#include "core/generation.h"
#include "core/plan.h"
#include "core/proxy.h"

namespace elastic {

inline size_t divide_up(size_t value, size_t unit) { return (value + unit - 1) / unit; }
inline size_t whole_lines(size_t bytes) { return divide_up(bytes, kLineBytes) * kLineBytes; }

// Some or all of a generation's ranks, with lanes of their own.
struct RankGroup {
  std::shared_ptr<Generation> generation;
  uint32_t id;
  int rank;
  std::vector<int> members;  // Their ranks in the generation.

  uint32_t collective_lane() const { return id * kLaneKinds + kCollectives; }
  uint32_t message_lane(int sender, int receiver) const {
    return id * kLaneKinds + (sender < receiver ? kUpwards : kDownwards);
  }
};

struct Request {
  Signature signature;
  std::span<const std::byte> input;
  std::span<std::byte> output;
  std::span<const uint64_t> lengths;  // Elements in each part, where they are uneven.
  int peer = 0;                       // Of a send or recv.
};

// Memory that grows to the largest size asked for, and is never cleared.
class Workspace {
 public:
  std::byte* reserve(size_t bytes);

 private:
  std::unique_ptr<std::byte[]> memory_;
  size_t bytes_ = 0;
};

class Operation {
 public:
  enum State : uint8_t { kPending, kDone, kFailed };
  // The driver assigns this only while the operation runs, so that queued ones take no memory.
  struct Memory {
    Workspace scratch, receive;
  };

  // Throws std::invalid_argument if the plan does not fit the arrays. An object can be used again.
  void prepare(const std::shared_ptr<const RankGroup>& group, const Request& request,
               const std::shared_ptr<const Plan>& plan, double timeout, const Segment& segment);
  // A proxy call, whose data a GPU's stream copies in and out. The stream continues however the
  // call ends.
  void prepare(std::shared_ptr<const RankGroup> group, const Signature& signature, double timeout,
               std::shared_ptr<ProxyOp> proxy);
  // A further stripe of a proxy call, for a thread of the stripe pool.
  void prepare(const Operation& first, size_t stripe);

  std::atomic<State> state{kDone};
  std::atomic<bool> announce{false};  // Ring the control thread when it ends.

  Generation& generation() const { return *generation_; }
  const std::shared_ptr<const RankGroup>& group() const { return group_; }
  const Call& call() const { return call_; }
  bool is_by_mailbox() const { return by_mailbox_; }
  bool is_proxy() const { return proxy_ != nullptr; }
  int peer() const { return peer_; }
  Clock::time_point entered_at() const { return entered_at_; }
  int64_t nanoseconds() const { return nanoseconds_; }  // Once it has ended.
  bool shares_lane(const Operation& other) const {
    return call_.lane == other.call_.lane && peer_ == other.peer_ &&
           &generation() == &other.generation();
  }

  // The rest is for the driving thread only.
  std::unique_ptr<Memory> memory;

  void end(State outcome);
  // Moves what it can without blocking, and says whether anything moved.
  bool advance();
  bool begun() const { return tick_ > 0 || tick_begun_; }
  void invalidate() { invalid_ = true; }
  bool finished() const { return tick_ == ticks_ && !invalid_ && !awaits_stream(); }
  // How long its thread may sleep. Nothing wakes it when a stream has come far enough.
  Clock::duration sleep_time(Clock::time_point now, Clock::duration at_most) const;
  // Revokes the generation if this operation can no longer finish.
  void check(bool overdue);
  // Copies received slices that cannot be combined yet out of shared memory, since their cells hold
  // up the sender's other lanes.
  void release_cells();
  Clock::time_point deadline() const { return deadline_; }
  std::span<Link* const> links() const {
    return by_mailbox_ ? generation().mailboxes.links() : links_;
  }
  bool waits_for(const Link& link) const {
    return by_mailbox_ ? tick_begun_ && std::ranges::count(unheard_, &link) : link.waits();
  }

  // The stripe pool calls these instead of `advance` and `end`.
  bool advance_stripe();
  void leave_stripe();

 private:
  struct Part {
    size_t bytes, input_offset, output_offset;
    size_t whole_bytes;  // Of all rounds.
    uint32_t weight;     // How many ranks have contributed to its first slice so far.
  };
  struct Source {
    const std::byte* local;
    int incoming;  // -1 for a local chunk.
  };
  // A combine, for one slice.
  struct Task {
    std::byte* target;
    size_t bytes;
    uint32_t first_source, sources;
    uint32_t first_hazard, hazards;
    const Combine* combine;
    bool is_first_slice, non_temporal;
  };

  void enter(uint32_t lane, const Signature& signature, double timeout);
  void measure_parts(const Request& request);
  // Returns the bytes of the input and of the output.
  std::pair<size_t, size_t> lay_out_parts();
  bool awaits_stream() const { return awaits_stream_since_.has_value(); }
  bool find_stripe_links();
  void begin_plan();
  void end_plan();
  void begin_round();
  void end_proxy(bool failed);
  int straggler_of_stripes() const;
  void lay_out_posts(const Request& request);
  bool advance_by_mailbox();
  bool open_mailboxes();
  bool hears(const Link& link);
  void combine_posts();
  void check_unanswered_post(const Link& link);
  bool waits_for_stopped_peer(Link& link);
  bool find_links();
  void note_next_frames();
  void begin_tick();
  void add_sends(const Stage& stage, size_t slice);
  void add_combines(const Stage& stage, size_t slice, size_t first_payload);
  bool travels(const std::optional<Chunk>& chunk, size_t slice) const;
  uint32_t bytes_of(const std::optional<Chunk>& chunk, size_t slice) const;
  void describe(Header& header, const std::optional<Chunk>& chunk, uint32_t bytes) const;
  std::byte* address(Chunk chunk, size_t slice) const;
  Link* link_to(int group_rank) const {
    if (stripe_) return stripe_links_.at(group_rank).get();
    return generation().link(group_->members[group_rank]);
  }
  bool overwrites(const Combine& combine, size_t slice, const Payload& payload) const;
  void post_receives();
  bool ready(const Task& task) const;
  uint32_t weight_of(Chunk chunk) const;
  std::span<const uint32_t> weigh(const Task& task);
  bool has_weights() const {
    return call_.signature.reduction == Reduction::kAvg && is_narrow_float(call_.signature.dtype);
  }
  void run(const Task& task);
  void combine_operands(const Combine& combine, std::byte* target, size_t bytes,
                        std::span<const uint32_t> weights, bool non_temporal);
  int straggler() const;

  std::shared_ptr<const RankGroup> group_;
  Generation* generation_ = nullptr;  // The group's.
  std::shared_ptr<const Plan> plan_;
  Call call_;
  int peer_ = -1;
  Clock::time_point entered_at_, deadline_;
  size_t slot_ = Recorder::kNoSlot, bytes_ = 0;
  int64_t nanoseconds_ = 0;
  const std::byte* input_;
  std::byte* output_;
  const Region* regions_[2];
  std::vector<Part> parts_;
  size_t slices_ = 0, slot_bytes_ = 0;
  std::byte* scratch_;

  std::shared_ptr<ProxyOp> proxy_;
  size_t stripe_ = 0;
  std::map<int, std::shared_ptr<Link>> stripe_links_;  // By rank in the group.
  uint64_t rounds_begun_ = 0;                          // The last barrier counts as one more.
  std::optional<Clock::time_point> awaits_stream_since_;
  Clock::time_point first_round_at_;

  bool by_mailbox_ = false;
  size_t input_bytes_ = 0;   // What this rank posts,
  size_t posted_bytes_ = 0;  // and what those do that have an input.
  size_t read_offset_ = 0;   // Of this rank's part in a peer's post.
  std::vector<const Link*> unheard_;

  std::vector<Link*> links_;
  std::vector<const void*> next_frames_;  // Of those links, when the last call ended.
  size_t tick_ = 0, ticks_ = 0;
  bool tick_begun_ = false;
  bool invalid_ = false;
  bool non_temporal_ = false;
  std::vector<Payload> payloads_;
  std::vector<Outgoing> outgoing_;
  std::vector<Incoming> incoming_;
  std::vector<Source> sources_;
  std::vector<size_t> hazards_;
  std::vector<Task> tasks_;
  size_t next_task_ = 0;
  std::vector<const std::byte*> operands_;
  std::vector<uint32_t> weights_;  // Of the plan's operands, in an average of narrow floats.
};

}  // namespace elastic
