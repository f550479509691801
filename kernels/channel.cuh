// How ranks synchronize. Every protocol is built on this.
//
// Block b of each rank forms channel b, which never depends on another channel. A channel starts
// each call by sending a header, and ends it only once it has received every peer's. So a rank is
// at most one call ahead of its peers, and two alternating buffers are enough for headers and LL
// lines. Within a call, signal() and wait() make a barrier.
//
// Headers, LL lines and flags are written to the peer's inbox and polled there, so each takes one
// one-way trip, and a rank that waits puts no load on its links.
#pragma once

#include "faults.cuh"

namespace elastic {

constexpr u32 kNobody = ~0u;

// The contents of the peers' headers. It is kept in shared memory.
struct PeerHeaders {
  u64 inputs[kRanksMax];
  u64 outputs[kRanksMax];
  u32 phases[kRanksMax];
  u32 awaited;
};

// What a channel needs to know about a call.
struct CallInfo {
  u64 digest;
  bool is_long = false;
  bool has_fields = false;            // Whether its headers have more than the digest.
  const KernelPlan* pairs = nullptr;  // Set if only sender and receiver know a part's length.
};

__device__ __forceinline__ CallInfo info_of(const KernelPlan& plan) {
  return {plan.digest, plan.is_long != 0, true, plan.pairwise ? &plan : nullptr};
}

// A tag never repeats in an inbox, so LL lines need no clearing.
__device__ __forceinline__ u64 tag_for(u32 epoch, u64 calls) { return u64{epoch} << 44 | calls; }

__device__ __forceinline__ u64 tag_in(Pack line) { return line.y ^ line.x; }

class Channel {
 public:
  // `position` is the call's index in its batch.
  __device__ Channel(const GroupParams& group, const Launch& launch, CallInfo info,
                     PeerHeaders& peer_headers, u32 position = 0)
      : group_(group),
        launch_(launch),
        info_(info),
        peer_headers_(peer_headers),
        position_(position),
        polls_peer_(threadIdx.x < kRanksMax && group.peers >> threadIdx.x & 1),
        carries_field_(info.has_fields && field_rank() < kRanksMax &&
                       group.peers >> field_rank() & 1),
        peer_(polls_peer_      ? threadIdx.x
              : carries_field_ ? field_rank()
                               : group.rank) {}

  // Returns whether the channel may take part. Until then it has written nothing that a peer reads.
  // `meanwhile` is work that needs no memory, so it runs while the channel's state is being loaded.
  template <class Meanwhile>
  __device__ __forceinline__ bool enter(Meanwhile meanwhile) {
    // All accesses come before the first use of any, so that they share one round trip.
    u64 running = 0;
    u32 failed = 0;
    if (threadIdx.x == 0) {
      running = atomicCAS(&state().running, 0, launch_.serial);
      failed = load_relaxed(&rank_state().failed);
    }
    const Pack flag_and_calls = load_whole(&state());
    inbox_ = in_register(group_.inboxes[peer_]);
    outbox_ = in_register(group_.outboxes[peer_]);
    peer_epoch_ = group_.epochs[peer_];
    expected_ = in_register(digest_with(info_.pairs ? info_.pairs->received[peer_].bytes : 0));
    meanwhile();
    barrier_ = static_cast<u32>(flag_and_calls.x);
    calls_ = flag_and_calls.y + (launch_.first_phase == 0);
    const bool is_stale = flag_and_calls.x >> 32 != group_.epoch;
    // The host orders its own launches, but it cannot see on which stream a graph is replayed.
    const bool overlaps = running != 0 && running != launch_.serial;
    // Reading host memory takes as long as a short call, so a short call checks for a revocation
    // only once it has to wait.
    const bool asks = info_.is_long && blockIdx.x == 0;
    bool alive = !failed;
    if (rarely(failed)) halt_after(failed, *group_.status);
    if (rarely(is_stale || overlaps || asks) && threadIdx.x == 0 && alive) {
      const Fault fault = is_stale       ? kStaleGraph
                          : overlaps     ? kOverlap
                          : is_revoked() ? kRevoked
                                         : kNone;
      alive = fault == kNone || fail(fault);
    }
    return __syncthreads_and(alive);
  }

  // As enter(), for a call that signals. Each rank's flag is written by one of the last threads,
  // and this rank keeps its own in its state.
  template <class Meanwhile>
  __device__ __forceinline__ bool enter_with_barriers(Meanwhile meanwhile) {
    return enter([&] {
      const u32 rank = blockDim.x - 1 - threadIdx.x;
      signals_ = rank < kRanksMax && group_.peers >> rank & 1;
      u64* const theirs = &group_.outboxes[signals_ ? rank : 0]->progress[blockIdx.x].flag;
      flag_to_write_ = in_register(rank == group_.rank ? &state().flag : theirs);
      meanwhile();
    });
  }

  // No fence is needed: a header announces only what earlier kernels wrote, and their end released
  // that.
  __device__ void send_header() const {
    if (!polls_peer_) return;
    send(outbox_->headers[buffer(calls_)].digest, digest_for_peer());
    if (peer_ == group_.rank) state().calls = calls_;
  }

  // For a call that has fields.
  __device__ void send_header(const ZeroCopyBuffers& zero_copy, u32 phases) const {
    if (threadIdx.x == 0) state().calls = calls_;
    if (!carries_field_) return;
    const u64 word = field() == 0   ? digest_for_peer()
                     : field() == 1 ? zero_copy.input[peer_]
                     : field() == 2 ? zero_copy.output[peer_]
                                    : phases;
    send((&outbox_->headers[buffer(calls_)].digest)[field()], word);
  }

  // For wait_for(): thread r polls rank r, and the remaining threads poll their own rank.
  __device__ const CallHeader& header() const { return inbox_->headers[buffer(calls_)]; }

  // Takes the digest of header(). A rank that made a different call stays missing.
  __device__ __forceinline__ u32 missing_header(Pack digest) const {
    const bool has_come = tag_in(digest) == tag_of(peer_epoch_), agrees = digest.x == expected_;
    if (rarely(has_come && !agrees) && (polls_peer_ || carries_field_)) fail(kMismatch, peer_);
    return has_come && agrees ? kNobody : peer_;
  }

  __device__ u32 missing_flag() const {
    if (!polls_peer_) return kNobody;
    // Acquire: pairs with the release in signal().
    const u64 flag = load_acquire(&inbox_->progress[blockIdx.x].flag);
    const bool arrived = flag >> 32 == peer_epoch_ && static_cast<int>(u32(flag) - barrier_) >= 0;
    return arrived || peer_ == group_.rank ? kNobody : peer_;
  }

  // The only wait loop. It polls until no thread of the block misses a rank, and gives up when the
  // host revokes, a channel fails or the deadline passes.
  template <class Missing>
  __device__ __forceinline__ bool wait_for(Missing missing) const {
    i64 start = 0;
#pragma unroll 1
    for (u32 polls = 1;; ++polls) {
      const u32 rank = missing();
      if (!__syncthreads_or(rank != kNobody)) return true;
      if (!rarely(polls % kPollsBetweenChecks == 0)) continue;
      if (start == 0) start = nanoseconds();
      if (rank != kNobody) atomicExch(&peer_headers_.awaited, rank);
      __syncthreads();
      if (__syncthreads_or(threadIdx.x == 0 && !may_wait_for(peer_headers_.awaited, start)))
        return false;
    }
  }

  __device__ __forceinline__ bool wait() const {
    return wait_for([&] { return missing_flag(); });
  }

  // Waits for the peers' headers and for the first barrier together.
  __device__ __forceinline__ bool wait_for_headers() const {
    return wait_for([&] {
      if (!info_.has_fields) {
        return polls_peer_ ? min(missing_header(load_whole(&header().digest)), missing_flag())
                           : kNobody;
      }
      if (!carries_field_) return missing_flag();
      const Pack line = load_whole(&header().digest + field());
      if (field() == 0) return missing_header(line);
      if (field() == 1) peer_headers_.inputs[peer_] = line.x;
      if (field() == 2) peer_headers_.outputs[peer_] = line.x;
      if (field() == 3) peer_headers_.phases[peer_] = static_cast<u32>(line.x);
      return tag_in(line) == tag_of(peer_epoch_) ? kNobody : peer_;
    });
  }

  // Call this only if the call has a launch to itself, and only after all headers have arrived. Any
  // earlier, the next kernel might fill a GPU on which a kernel that this one waits for has yet to
  // start. A long call skips it, since the next kernel would keep multiprocessors from other
  // streams just to save a microsecond.
  __device__ void admit_next_kernel() const {
    if (!info_.is_long) launch_dependents();
  }

  // The last warp signals, since it has the least other work while its fence drains.
  __device__ void signal(bool has_written) {
    ++barrier_;
    __syncthreads();
    if (!signals_) return;
    if (has_written) {
      // Release: with the barrier above, it covers all the block's writes for the peers.
      store_release(flag_to_write_, flag());
    } else {
      // Reads need no fence: each value has been stored somewhere, so it has already arrived.
      store_relaxed(flag_to_write_, flag());
    }
  }

  // A peer that gave up on this rank changes its flag in the inbox before it reuses its slots or
  // its arrays. So the data that was read is valid if the flags still hold afterwards.
  __device__ __forceinline__ bool confirm() const {
    __syncthreads();
    // The block's reads must come before the second check of the flags.
    if (threadIdx.x < kRanksMax) fence_acquire();
    return wait();
  }

  __device__ void invalidate_flag() const {
    if (signals_) {
      store_relaxed(flag_to_write_, kInvalidated | flag());
      // Pairs with the fence in confirm(). Later work in the stream may overwrite the arrays.
      fence_system();
    }
  }

  // Call it after a wait, so that all the block's reads have arrived.
  __device__ void leave() const {
    if (launch_.end_phase != kAllPhases) return;
    if (threadIdx.x == 0) store_relaxed(&state().running, u64{0});
    if (polls_peer_) store_relaxed(&outbox_->progress[blockIdx.x].ended, tag_of(group_.epoch));
  }

  __device__ u32 barrier() const { return barrier_; }

  __device__ Pack* slot(u32 rank, u32 barrier, u32 cell = 0) const {
    return group_.stagings[rank]->slots + (buffer(barrier) * kSlotPacks + cell);
  }

  // The slot that this channel writes until its next signal.
  __device__ Pack* own_slot(u32 cell = 0) const { return slot(group_.rank, barrier_ + 1, cell); }

  // The slot that a peer wrote before the last barrier.
  __device__ const Pack* slot_of(u32 rank, u32 cell = 0) const {
    return slot(rank, barrier_, cell);
  }

  // The index of this thread's LL line in any inbox.
  __device__ u32 line_index() const { return buffer(calls_) * kThreads + threadIdx.x; }

  __device__ void send(LLLine& line, u64 word) const {
    store_whole(&line, Pack{word, tag_of(group_.epoch) ^ word});
  }

  __device__ u64 tag_of(u32 epoch) const { return tag_for(epoch, calls_); }

 private:
  __device__ RankState& rank_state() const { return group_.own->rank_state; }

  __device__ ChannelState& state() const { return rank_state().channels[blockIdx.x]; }

  // Each channel alternates between two buffers.
  static __device__ u32 buffer(u32 count) { return 2 * blockIdx.x + count % 2; }

  // From the second warp on, neighbouring threads carry the fields of one header. So these travel
  // as one access, where several to the same cache line would cross PCIe one after the other.
  static constexpr u32 kFields = sizeof(CallHeader) / sizeof(LLLine);
  static __device__ u32 field_rank() { return (threadIdx.x - 32) / kFields; }
  static __device__ u32 field() { return threadIdx.x % kFields; }

  __device__ u64 digest_for_peer() const {
    return digest_with(info_.pairs ? info_.pairs->sent[peer_].bytes : 0);
  }

  __device__ u64 flag() const { return u64{group_.epoch} << 32 | barrier_; }

  __device__ u64 call_number() const { return launch_.call_number + position_; }

  __device__ u64 digest_with(u64 bytes) const {
    constexpr u64 kOdd = 0x9e3779b97f4a7c15;
    return (info_.digest + call_number()) * kOdd + bytes;
  }

  __device__ bool is_revoked() const { return load_relaxed(&group_.status->revoked); }

  __device__ bool may_wait_for(u32 peer, i64 start) const {
    if (const u32 failed = load_relaxed(&rank_state().failed)) {
      halt_after(failed, *group_.status);
      return false;
    }
    store_relaxed(&group_.status->awaited_rank, peer);
    store_relaxed(&group_.status->awaited_call, launch_.serial + position_);
    // This rank's host may be frozen. Its kernel should then stop once the peer has moved on,
    // rather than take time on a shared GPU from the others.
    const u32 first_epoch = load_relaxed(&group_.inboxes[peer]->progress[blockIdx.x].first_epoch);
    const bool is_over = is_revoked() || first_epoch > group_.epochs[peer];
    const bool is_late = nanoseconds() - start >= launch_.timeout_nanoseconds;
    return !(is_over || is_late) || fail(is_over ? kRevoked : kTimeout, peer);
  }

  __device__ bool fail(Fault fault, u32 rank = 0) const {
    return report(rank_state(), *group_.status, fault, call_number(), rank);
  }

  const GroupParams& group_;
  const Launch& launch_;
  const CallInfo info_;
  PeerHeaders& peer_headers_;
  const u32 position_;
  const bool polls_peer_;
  const bool carries_field_;
  const u32 peer_;  // The rank that this thread polls.
  const Inbox* inbox_ = nullptr;
  Inbox* outbox_ = nullptr;
  bool signals_ = false;
  u64* flag_to_write_ = nullptr;
  u32 peer_epoch_ = 0;
  u64 expected_ = 0;  // The digest that this peer's header must have.
  u32 barrier_ = 0;   // The last barrier that this channel has reached.
  u64 calls_ = 0;
};

__device__ __forceinline__ void report_completion(const GroupParams& group, const Launch& launch) {
  const RankState& rank_state = group.own->rank_state;
  Status& status = *group.status;
  const i64 started = load_relaxed(&rank_state.started);
  if (load_relaxed(&rank_state.failed)) {
    if (!load_relaxed(&status.first_failed)) store_relaxed(&status.first_failed, launch.ticket);
  } else if (launch.semaphore_bits != 0) {
    // No fence is needed: a semaphore only keeps a kernel from starting early, and that kernel
    // checks the flags.
#pragma unroll 1
    for (u32 rank = 0; rank < group.size; ++rank) {
      store_relaxed(&group.semaphores[rank][group.rank].posted, launch.semaphore_bits);
    }
  }
  store_relaxed(&status.durations[launch.ticket % kDurationsKept], nanoseconds() - started);
  // Release: whoever sees the ticket may use the output, or look up the failure.
  store_release(&status.finished, launch.ticket);
}

// Runs a kernel's body, and tells the host when it has ended. The host does not track the launches
// of a graph.
template <class Body>
__device__ __forceinline__ void run_kernel(const GroupParams& group, const Launch& launch,
                                           Body body) {
  __shared__ PeerHeaders peer_headers;
  await_earlier_kernels();
  if (launch.ticket != 0 && launch.first_phase == 0 && blockIdx.x == 0 && threadIdx.x == 0) {
    group.own->rank_state.started = nanoseconds();
  }
  body(peer_headers);
  if (launch.ticket == 0) return;
  __syncthreads();
  if (threadIdx.x != 0) return;
  if (gridDim.x > 1) {
    // The fences make each block's output and failure visible to the last block.
    fence_device();
    if (atomicInc(&group.own->rank_state.blocks_done, gridDim.x - 1) != gridDim.x - 1) return;
    fence_device();
  }
  report_completion(group, launch);
}

}  // namespace elastic

#define ELASTIC_KERNEL(name, ...)                                    \
  extern "C" __global__ void __launch_bounds__(elastic::kThreads, 1) \
      name(const __grid_constant__ elastic::GroupParams group,       \
           const __grid_constant__ elastic::Launch launch, __VA_ARGS__)
