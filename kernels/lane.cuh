// The protocol that every collective follows.
//
// Block b of each rank forms lane b, which never depends on another lane. A call is a series of
// steps with a barrier of the lane between each two. A step writes one of the lane's two slots in
// its own window, and reads what the peers wrote to their other slot in the step before. Whoever
// passes a barrier thus knows that nobody still reads the slot that it writes next.
//
// A launch runs any range of the steps: all of them, or one where the stream does the waiting.
#pragma once

#include "abi.cuh"

namespace elastic {

constexpr u32 kWarpThreads = 32;
constexpr u32 kWholeWarp = ~0u;
// About 100 us. Looking at the host's memory more often would crowd PCIe.
constexpr u32 kPollsBetweenChecks = 128;

class Lane {
 public:
  __device__ Lane(const Group& group, const Launch& launch, const Plan& plan)
      : group_(group), launch_(launch), plan_(plan), control_(group.windows[group.rank]->control) {}

  template <class Step>
  __device__ __forceinline__ void run(Step step) {
    bool alive = enter();
    for (u32 index = launch_.first_step; alive && index < launch_.end_step; ++index) {
      if (index == 0) {
        publish_header();
      } else if (!wait() || (index == 1 && !headers_agree())) {
        break;
      }
      step(index);
      if (index + 1 < plan_.steps) {
        signal();
      } else {
        confirm();
      }
    }
    leave();
  }

  __device__ Pack* own_slot() const {
    return group_.windows[group_.rank]->slots[blockIdx.x][(barrier_ + 1) % 2];
  }

  __device__ const Pack* slot_of(u32 rank) const {
    return group_.windows[rank]->slots[blockIdx.x][barrier_ % 2];
  }

 private:
  // Each check has a warp of its own, so that their latencies overlap.
  __device__ bool enter() {
    const u64 flag = load_relaxed(&control_.flags[blockIdx.x].value);
    barrier_ = static_cast<u32>(flag);
    bool alive = true;
    if (threadIdx.x == 0) {
      alive = flag >> 32 == group_.epochs[group_.rank] || fail(kStaleGraph);
    } else if (threadIdx.x == kWarpThreads) {
      alive = !load_relaxed(&control_.failed);
    } else if (threadIdx.x == 2 * kWarpThreads) {
      // The host orders its own launches, but it cannot see on which stream a graph is replayed.
      const u64 running = atomicCAS(&control_.running, 0, launch_.serial);
      alive = running == 0 || running == launch_.serial || fail(kOverlap);
    } else if (threadIdx.x == 3 * kWarpThreads && blockIdx.x == 0) {
      // Every call needs lane 0, so if that stays silent the call fails on all ranks.
      alive = !load_relaxed(&group_.status->revoked) || fail(kRevoked);
    }
    return __syncthreads_and(alive);
  }

  __device__ void signal() {
    ++barrier_;
    __syncthreads();
    if (threadIdx.x == 0) {
      // Release: the block's writes to its slot, and its reads of the peers', come before this.
      store_release(&control_.flags[blockIdx.x].value,
                    u64{group_.epochs[group_.rank]} << 32 | barrier_);
    }
  }

  // The only wait. It ends when the host revokes, another lane fails or the deadline passes.
  __device__ bool wait() const { return __syncthreads_and(threadIdx.x >= kWarpThreads || poll()); }

  // Thread r of the first warp watches rank r.
  __device__ bool poll() const {
    const u32 peer = threadIdx.x;
    bool missing = peer < group_.size && peer != group_.rank;
    i64 start = 0;
    for (u64 polls = 1;; ++polls) {
      missing = missing && !has_arrived(peer);
      const u32 all_missing = __ballot_sync(kWholeWarp, missing);
      if (all_missing == 0) return true;
      if (polls % kPollsBetweenChecks != 0) continue;
      if (polls == kPollsBetweenChecks) start = nanoseconds();
      const bool give_up = peer == 0 && !may_wait_for(__ffs(all_missing) - 1, start);
      if (__any_sync(kWholeWarp, give_up)) return false;
    }
  }

  // Acquire: pairs with the release in signal().
  __device__ u64 flag_of(u32 peer) const {
    return load_acquire(&group_.windows[peer]->control.flags[blockIdx.x].value);
  }

  __device__ bool has_arrived(u32 peer) const {
    const u64 flag = flag_of(peer);
    return flag >> 32 == group_.epochs[peer] && static_cast<int>(u32(flag) - barrier_) >= 0;
  }

  __device__ bool may_wait_for(u32 peer, i64 start) const {
    if (load_relaxed(&control_.failed)) return false;
    if (load_relaxed(&group_.status->revoked)) return fail(kRevoked);
    // This host may be frozen, and its kernel should not then take a shared GPU from the others.
    if (flag_of(peer) >> 32 != group_.epochs[peer]) return fail(kRevoked);
    store_relaxed(&group_.status->awaited_rank, peer);
    store_relaxed(&group_.status->awaited_call, launch_.serial);
    return nanoseconds() - start < launch_.timeout_nanoseconds || fail(kTimeout, peer);
  }

  // A peer that gave up on this rank uses its slots for a later generation, but it changes its
  // epoch first. So what was read is good if every peer is still in this epoch afterwards.
  __device__ bool confirm() const {
    __syncthreads();
    // The block's reads of the peers' slots come before the second look at their flags.
    if (threadIdx.x < kWarpThreads) fence_system();
    return wait();
  }

  __device__ Header header_for(u32 barrier) const {
    Header header = plan_.header;
    header.call_number = launch_.call_number;
    header.barrier = barrier;
    return header;
  }

  __device__ void publish_header() const {
    if (blockIdx.x == 0 && threadIdx.x == 0) {
      control_.headers[(barrier_ + 1) % 2] = header_for(barrier_ + 1);
    }
  }

  // Other lanes may meanwhile pair up different calls. They stay within their own arrays, and the
  // call fails all the same.
  __device__ bool headers_agree() const {
    if (blockIdx.x != 0) return true;
    const u32 peer = threadIdx.x;
    const bool differs = peer < group_.size && !header_matches(peer);
    if (!__syncthreads_or(differs)) return true;
    if (confirm() && differs) fail(kMismatch, peer);
    return false;
  }

  __device__ bool header_matches(u32 peer) const {
    struct Packs {
      Pack low, high;
    };
    const auto ours = bit_cast<Packs>(header_for(barrier_));
    const auto* theirs =
        reinterpret_cast<const Pack*>(&group_.windows[peer]->control.headers[barrier_ % 2]);
    const Pack low = load_relaxed(theirs), high = load_relaxed(theirs + 1);
    return low.x == ours.low.x && low.y == ours.low.y && high.x == ours.high.x &&
           high.y == ours.high.y;
  }

  // Always false, to end a condition with.
  __device__ bool fail(Fault fault, u32 rank = 0) const {
    if (atomicExch(&control_.failed, 1) == 0) {
      store_relaxed(&group_.status->fault_call_number, launch_.call_number);
      store_relaxed(&group_.status->fault_rank, rank);
      // Release: the host reads the details once it sees the fault.
      store_release(&group_.status->fault, fault);
    }
    return false;
  }

  // The last block to get here speaks for the launch.
  __device__ void leave() const {
    __syncthreads();
    if (threadIdx.x != 0) return;
    if (gridDim.x > 1) {
      // The fences hand each block's output and failure on to the last one.
      fence_device();
      u32* const blocks_done = &control_.blocks_done[launch_.ticket == 0];
      if (atomicInc(blocks_done, gridDim.x - 1) != gridDim.x - 1) return;
      fence_device();
    }
    if (launch_.end_step == plan_.steps) atomicCAS(&control_.running, launch_.serial, 0);
    if (launch_.ticket != 0) tell_hosts();
  }

  __device__ void tell_hosts() const {
    Status& status = *group_.status;
    if (load_relaxed(&control_.failed)) {
      if (!load_relaxed(&status.first_failed)) store_relaxed(&status.first_failed, launch_.ticket);
    } else if (launch_.gate_bits != 0) {
      // No fence: a gate only saves a kernel from starting early, and that kernel checks the flags.
#pragma unroll 1
      for (u32 rank = 0; rank < group_.size; ++rank) {
        store_relaxed(&group_.gates[rank][group_.rank].opened, static_cast<u8>(launch_.gate_bits));
      }
    }
    // Release: whoever sees the ticket may use the output, or look up the failure.
    store_release(&status.finished, launch_.ticket);
  }

  const Group& group_;
  const Launch& launch_;
  const Plan& plan_;
  Control& control_;
  u32 barrier_ = 0;  // The last that this lane has reached. It lives in the flag, so graphs replay.
};

}  // namespace elastic
