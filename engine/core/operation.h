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
  // A collective that a proxy runs, for a GPU. The barrier, if there is one, runs after it.
  void prepare(std::shared_ptr<const RankGroup> group, const Signature& signature, double timeout,
               std::shared_ptr<Proxy> proxy, std::shared_ptr<const Plan> barrier, bool overlapped);
  // A proxy that is no call. It has no lane and no deadline.
  void prepare_standing(std::shared_ptr<const RankGroup> group, std::shared_ptr<Proxy> proxy);

  std::atomic<State> state{kDone};
  std::atomic<bool> announce{false};  // Ring the control thread when it ends.

  Generation& generation() const { return *generation_; }
  const std::shared_ptr<const RankGroup>& group() const { return group_; }
  const Call& call() const { return call_; }
  bool is_by_mailbox() const { return by_mailbox_; }
  bool is_proxy() const { return proxy_ != nullptr; }
  bool is_standing() const { return is_standing_; }
  int peer() const { return peer_; }
  Clock::time_point entered_at() const { return entered_at_; }
  int64_t nanoseconds() const { return nanoseconds_; }  // Once it has ended.
  bool shares_lane(const Operation& other) const {
    return call_.lane == other.call_.lane && peer_ == other.peer_ &&
           &generation() == &other.generation() && !is_standing_ && !other.is_standing_;
  }

  // The rest is for the driving thread only.
  std::unique_ptr<Memory> memory;

  void end(State outcome);
  // Moves what it can without blocking, and says whether anything moved.
  bool advance();
  bool begun() const { return tick_ > 0 || tick_begun_ || proxy_; }
  void invalidate() { invalid_ = true; }
  bool finished() const { return tick_ == ticks_ && !invalid_ && !runs_proxy_; }
  bool has_slack() const { return runs_proxy_ && proxy_->has_slack(); }
  // How long its thread may sleep. Nothing wakes it when a stream has come far enough.
  Clock::duration sleep_time(Clock::time_point now, Clock::duration at_most) const;
  // Revokes the generation if this operation can no longer finish.
  void check(bool overdue);
  // Copies received slices that cannot be combined yet out of shared memory, since their cells hold
  // up the sender's other lanes.
  void release_cells();
  Clock::time_point deadline() const { return deadline_; }
  std::span<Link* const> links() const {
    if (runs_proxy_) return proxy_->links();
    return by_mailbox_ ? generation().mailboxes.links() : links_;
  }
  bool waits_for(const Link& link) const {
    return by_mailbox_ ? tick_begun_ && std::ranges::count(unheard_, &link) : link.waits();
  }

 private:
  struct Part {
    size_t bytes, input_offset, output_offset;
    uint32_t weight;  // How many ranks have contributed to its first slice so far.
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

  void enter(const Signature& signature, int peer, double timeout);
  void measure_parts(const Request& request);
  // Returns the bytes of the input and of the output.
  std::pair<size_t, size_t> lay_out_parts();
  void begin_plan();
  bool advance_proxy();
  void end_proxy(bool failed);
  void check_proxy(bool overdue);
  void lay_out_posts(const Request& request);
  bool advance_by_mailbox();
  bool open_mailboxes();
  bool hears(const Link& link);
  uint64_t bytes_for_peers() const;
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
  Link* link_to(int group_rank) const { return generation().link(group_->members[group_rank]); }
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

  std::shared_ptr<Proxy> proxy_;
  bool runs_proxy_ = false, is_standing_ = false, overlapped_ = false;
  Clock::time_point proxy_moved_at_;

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
