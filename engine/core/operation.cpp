#include "core/operation.h"

#include <algorithm>
#include <numeric>
#include <stdexcept>

#include "base/copy.h"

namespace elastic {
namespace {

constexpr size_t kNonTemporalBytesMin = 8 << 20;

}  // namespace

std::byte* Workspace::reserve(size_t bytes) {
  if (bytes > bytes_) {
    memory_ = std::make_unique_for_overwrite<std::byte[]>(bytes + kLineBytes);
    bytes_ = bytes;
  }
  return memory_.get() + (-reinterpret_cast<uintptr_t>(memory_.get()) % kLineBytes);
}

void Operation::prepare(const std::shared_ptr<const RankGroup>& group, const Request& request,
                        const std::shared_ptr<const Plan>& plan, double timeout,
                        const Segment& segment) {
  // Copying a shared pointer takes two locked instructions.
  if (group_ != group) group_ = group;
  if (plan_ != plan) plan_ = plan;
  input_ = request.input.data();
  output_ = request.output.data();
  regions_[Chunk::kInput] = segment.region_of(input_);
  regions_[Chunk::kOutput] = segment.region_of(output_);
  measure_parts(request);
  by_mailbox_ = plan_->by_mailbox;
  if (by_mailbox_) lay_out_posts(request);
  // An all-reduce in place has only just read what it overwrites, so that is in the cache.
  const bool is_cached =
      request.signature.collective == Collective::kAllReduce && input_ == output_;
  non_temporal_ = request.output.size() >= kNonTemporalBytesMin && !is_cached;

  enter(request.signature, request.peer, timeout);
  // For a message on the GPU, the engine carries only a header.
  bytes_ = peer_ >= 0 ? request.signature.elements * item_bytes(request.signature.dtype)
                      : std::max(request.input.size(), request.output.size());
  // Peers poll these lines, and getting them back is half of a small call's latency. From here that
  // overlaps the way to the first send. Much earlier, the peers would take them again.
  std::ranges::for_each(next_frames_, prefetch_for_writing);
  begin_plan();
}

void Operation::enter(const Signature& signature, int peer, double timeout) {
  uint32_t lane = group_->collective_lane();
  peer_ = -1;
  if (traits_of(signature.collective).is_point_to_point) {
    peer_ = group_->members.at(peer);
    lane = signature.collective == Collective::kSend ? group_->message_lane(group_->rank, peer)
                                                     : group_->message_lane(peer, group_->rank);
  }
  entered_at_ = Clock::now();
  generation_ = group_->generation.get();
  call_ = generation().enter(lane, peer_, signature);
  deadline_ = after(timeout, entered_at_);
  slot_ = generation().recorder->begin(
      generation().number, call_, peer_, group_->members.size(),
      proxy_ ? Recorder::Entry::kOnDevice : Recorder::Entry::kOnHost, entered_at_);
  invalid_ = false;
  state.store(kPending, std::memory_order_relaxed);
}

void Operation::end(State outcome) {
  const bool failed = outcome == kFailed;
  if (proxy_) {
    end_proxy(failed);
  } else {
    nanoseconds_ = generation().recorder->end(slot_, failed, bytes_);
    // Its caller keeps it for the next call, which may never come.
    for (Incoming& incoming : incoming_) incoming.stashed = std::vector<std::byte>();
  }
  state = outcome;
}

void Operation::begin_plan() {
  size_t longest = 0;
  for (const Part& part : parts_) longest = std::max(longest, part.bytes);
  slices_ = std::max<size_t>(divide_up(longest, plan_->slice_bytes), 1);
  slot_bytes_ = whole_lines(std::min(longest, plan_->slice_bytes));
  ticks_ = plan_->stages.empty() ? 0 : slices_ + plan_->stages.size() - 1;
  tick_ = 0;
  tick_begun_ = false;
  links_.clear();
}

void Operation::measure_parts(const Request& request) {
  const size_t item = item_bytes(request.signature.dtype);
  const size_t bytes = request.signature.elements * item;
  if (!request.lengths.empty() && request.lengths.size() != plan_->parts) {
    throw std::invalid_argument("the lengths do not fit the plan");
  }
  const size_t share = whole_lines(divide_up(bytes, std::max(plan_->parts, 1u)));
  const bool in_blocks = traits_of(request.signature.collective).works_in_blocks();
  parts_.resize(plan_->parts);
  for (size_t i = 0; i < parts_.size(); ++i) {
    parts_[i].bytes = !request.lengths.empty() ? request.lengths[i] * item
                      : in_blocks              ? bytes
                                  : std::min(share, bytes - std::min(bytes, i * share));
  }
  const auto [input_bytes, output_bytes] = lay_out_parts();
  if ((plan_->reads_input && input_bytes != request.input.size()) ||
      (plan_->writes_output && output_bytes != request.output.size())) {
    throw std::invalid_argument("the arrays do not fit the plan");
  }
}

std::pair<size_t, size_t> Operation::lay_out_parts() {
  size_t input_bytes = 0, output_bytes = 0;
  for (uint32_t i : plan_->input)
    parts_[i].input_offset = std::exchange(input_bytes, input_bytes + parts_[i].bytes);
  for (uint32_t i : plan_->output)
    parts_[i].output_offset = std::exchange(output_bytes, output_bytes + parts_[i].bytes);
  return {input_bytes, output_bytes};
}

bool Operation::advance() {
  if (runs_proxy_) return advance_proxy();
  if (tick_ == ticks_ || invalid_) return false;
  if (by_mailbox_) return advance_by_mailbox();
  bool moved = false;
  if (!tick_begun_) {
    if (tick_ == 0 && !find_links()) return false;
    begin_tick();
    moved = true;
  }
  for (Link* link : links_) moved |= link->progress();
  // Only now, since a peer that wakes may take this thread's core.
  if (moved) std::ranges::for_each(links_, &Link::wake_peer);
  const size_t first_task = next_task_;
  for (; !invalid_ && next_task_ < tasks_.size() && ready(tasks_[next_task_]); ++next_task_) {
    run(tasks_[next_task_]);
    moved = true;
  }
  if (next_task_ > first_task) std::ranges::for_each(links_, &Link::wake_peer);
  if (next_task_ == tasks_.size() && std::ranges::none_of(payloads_, &Payload::holders)) {
    ++tick_;
    tick_begun_ = false;
    moved = true;
    if (finished()) note_next_frames();
  }
  return moved;
}

// For the next call, which may not touch a link until it runs.
void Operation::note_next_frames() {
  next_frames_.clear();
  for (const Link* link : links_) {
    if (const void* frame = link->next_frame()) next_frames_.push_back(frame);
  }
}

bool Operation::find_links() {
  links_.clear();
  // Starting after this rank spreads the first transfers over all receivers.
  const auto& peers = plan_->peers;
  const size_t start = std::ranges::upper_bound(peers, group_->rank) - peers.begin();
  for (size_t i = start; i < start + peers.size(); ++i) {
    Link* link = link_to(peers[i < peers.size() ? i : i - peers.size()]);
    if (!link) return false;
    links_.push_back(link);
  }
  scratch_ = memory->scratch.reserve(plan_->scratch_slots * slot_bytes_);
  return true;
}

bool Operation::ready(const Task& task) const {
  for (const Source& source : std::span(sources_).subspan(task.first_source, task.sources)) {
    if (source.incoming >= 0 && !incoming_[source.incoming].arrived) return false;
  }
  return std::ranges::none_of(std::span(hazards_).subspan(task.first_hazard, task.hazards),
                              [this](size_t payload) { return payloads_[payload].holders > 0; });
}

uint32_t Operation::weight_of(Chunk chunk) const {
  return chunk.buffer == Chunk::kInput ? 1 : parts_[chunk.part].weight;
}

// How many ranks have contributed to each source. The first slice finds that out for all others.
std::span<const uint32_t> Operation::weigh(const Task& task) {
  weights_.resize(plan_->operands);
  const auto weights = std::span(weights_).subspan(task.combine->first_operand, task.sources);
  if (!task.is_first_slice) return weights;
  for (size_t i = 0; i < weights.size(); ++i) {
    const Chunk* local = std::get_if<Chunk>(&task.combine->sources[i]);
    weights[i] =
        local ? weight_of(*local) : incoming_[sources_[task.first_source + i].incoming].weight;
  }
  parts_[task.combine->target->part].weight = std::reduce(weights.begin(), weights.end());
  return weights;
}

void Operation::run(const Task& task) {
  const auto sources = std::span(sources_).subspan(task.first_source, task.sources);
  if (task.bytes) {
    operands_.clear();
    for (const Source& source : sources) {
      operands_.push_back(source.incoming < 0 ? source.local : incoming_[source.incoming].data);
    }
    const auto weights = has_weights() ? weigh(task) : std::span<const uint32_t>();
    combine_operands(*task.combine, task.target, task.bytes, weights, task.non_temporal);
  }
  for (const Source& source : sources) {
    if (source.incoming < 0) continue;
    // An invalid operation waits for the notice that says why the peer gave up.
    Incoming& incoming = incoming_[source.incoming];
    invalid_ |= !incoming.link->release(incoming);
  }
}

void Operation::combine_operands(const Combine& combine, std::byte* target, size_t bytes,
                                 std::span<const uint32_t> weights, bool non_temporal) {
  const Signature& signature = call_.signature;
  const size_t elements = bytes / item_bytes(signature.dtype);
  const bool divides = signature.reduction == Reduction::kAvg && combine.final;
  if (operands_.size() == 1 && !divides) {
    if (operands_[0] == target) return;
    (non_temporal ? copy_non_temporal : copy_bytes)(target, operands_[0], bytes);
  } else if (has_weights()) {
    average(target, operands_, weights, elements, signature.dtype, divides);
  } else {
    reduce(target, operands_, elements, signature.dtype, signature.reduction,
           divides ? static_cast<uint32_t>(group_->members.size()) : 1);
  }
}

void Operation::release_cells() {
  if (!tick_begun_ || by_mailbox_) return;
  for (Incoming& incoming : incoming_) {
    if (!incoming.cell) continue;
    incoming.stashed.assign(incoming.data, incoming.data + incoming.expected.bytes);
    incoming.data = incoming.stashed.data();
    invalid_ |= !incoming.link->release(incoming);
    incoming.link->wake_peer();
  }
}

void Operation::check(bool overdue) {
  if (runs_proxy_) return check_proxy(overdue);
  auto fail = [this](Fault::Kind kind, int culprit) {
    generation().revoke({kind, culprit, generation().rank, call_});
  };
  for (int peer : plan_->peers) {
    const int rank = group_->members[peer];
    Link* link = generation().link(rank);
    if (!link && generation().absent(rank)) return fail(Fault::kLeft, rank);
    if (link && !by_mailbox_) check_unanswered_post(*link);
    if (link && waits_for_stopped_peer(*link))
      return fail(link->health.closed ? Fault::kLeft : Fault::kMovedOn, rank);
  }
  if (overdue) fail(Fault::kTimeout, straggler());
}

bool Operation::waits_for_stopped_peer(Link& link) {
  if (invalid_) return link.peer_stopped();
  if (!by_mailbox_) return link.waits_for_stopped_peer();
  // What the peer posted before its notice is visible by now.
  return link.peer_stopped() && waits_for(link) &&
         !generation().mailboxes.latest_of(link.peer_rank());
}

// Prefers a rank that has not entered the call to one that may only be waiting for that rank.
int Operation::straggler() const {
  if (call_.lane == kCollectives) {
    for (int rank : group_->members) {
      const Link* link = generation().link(rank);
      if (link && !link->health.has_entered(generation().number, call_.number)) return rank;
    }
  }
  if (runs_proxy_) return proxy_->awaited(generation());
  auto waits_too = [this](const Link* link) {
    return link && link->health.waits_in == id_of(call_);
  };
  int awaited = -1;
  for (int peer : plan_->peers) {
    const Link* link = link_to(peer);
    if (link && !waits_for(*link)) continue;
    if (!waits_too(link)) return group_->members[peer];
    if (awaited < 0) awaited = group_->members[peer];
  }
  if (call_.is_collective() && call_.lane != kCollectives) {
    for (int rank : group_->members) {
      const Link* link = generation().link(rank);
      if (link && !waits_too(link)) return rank;
    }
  }
  return awaited;
}

}  // namespace elastic
