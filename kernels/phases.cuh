// The one-shot and two-shot protocols, for ranks that can all read each other's slots.
//
// A staged call is a series of phases with a barrier between each two. A phase writes one of the
// channel's two slots, and reads what the peers wrote to their other slot in the previous phase. A
// rank that passes a barrier thus knows that nobody still reads the slot that it writes next. A
// launch runs all phases, or only one if ranks wait in the stream.
//
// A rank whose input is in symmetric memory lets its peers read it in place (zero-copy) instead of
// staging it. Each rank decides that alone, and says so in its header. If all ranks are zero-copy,
// the call is direct: it uses no slot at all.
#pragma once

#include "bulk.cuh"
#include "channel.cuh"
#include "pieces.cuh"

namespace elastic {

// Where the other ranks' pieces for this rank are in one round.
struct Round {
  const Channel& channel;
  const PeerHeaders& peer_headers;
  u32 index;
  u32 cell_packs;
  u32 cell;  // This rank's cell in the slots of the ranks that stage.

  __device__ __forceinline__ const Pack* zero_copy_piece(u64 address) const {
    return reinterpret_cast<const Pack*>(address) + piece_start(index, cell_packs);
  }

  __device__ __forceinline__ const Pack* from(u32 rank) const {
    const u64 address = peer_headers.inputs[rank];
    return address ? zero_copy_piece(address) : channel.slot_of(rank, cell);
  }
};

struct ZeroCopyRanks {
  bool all;
  // An owner may go on only once nobody reads its arrays, which takes a last barrier. If results go
  // through slots, a barrier already follows the last such read.
  bool are_awaited;
};

__device__ __forceinline__ ZeroCopyRanks find_zero_copy_ranks(const PeerHeaders& peer_headers,
                                                              u32 size, bool has_two_hops) {
  const u32 rank = threadIdx.x % kWarpThreads;
  const bool is_member = rank < size;
  const u64 input = is_member ? peer_headers.inputs[rank] : kNothingToStage;
  const bool is_all_zero_copy =
      input != 0 && (!is_member || !has_two_hops || peer_headers.outputs[rank]);
  const bool any = __any_sync(kWholeWarp, input > kNothingToStage);
  const bool all = __all_sync(kWholeWarp, is_all_zero_copy) && any;
  return {all, all || (any && !has_two_hops)};
}

// A rank's results alternate between its own cell and a spare one, so they stay valid for one
// barrier longer than staged data.
__device__ __forceinline__ u32 result_cell(u32 rank, u32 size, u32 barrier) {
  return barrier & 2 ? size : rank;
}

// Only the bulk kernels have the code that serves links alone, since a short call pays for each
// jump over code that it does not run.
//
// FirstHop reads the peers' inputs. Its seek(round, cell_packs) says where it starts, and its
// consume(round, direct, shared, mover) turns the next round's pieces into output. With two hops,
// it also writes the result to `shared`, unless the call is direct.
template <class FirstHop>
class Phases {
  using Mover = typename FirstHop::Mover;

 public:
  __device__ Phases(const GroupParams& group, const Launch& launch, const KernelCall& call,
                    const ZeroCopyBuffers& zero_copy, PeerHeaders& peer_headers, FirstHop first_hop)
      : group_(group),
        launch_(launch),
        call_(call),
        plan_(call.plan),
        zero_copy_(zero_copy),
        peer_headers_(peer_headers),
        first_hop_(first_hop),
        channel_(group, launch, info_of(call.plan), peer_headers),
        staged_(call.input, call.plan.targets, group.size),
        collected_(call.output, call.plan.sources, group.size) {}

  __device__ __forceinline__ void run() {
    const bool has_entered = channel_.enter_with_barriers([&] {
      // A bulk kernel takes the rank's own part straight from its input.
      if (Mover::kIsBulk && plan_.cell_stride && staged_.rank == group_.rank)
        staged_.exists = false;
      staged_.seek(plan_.sent, launch_.first_phase, plan_.staged.cell_packs);
      // Usually either all ranks are zero-copy, or none is.
      seek(is_zero_copy() ? plan_.direct : plan_.staged);
    });
    if (!has_entered) return;
    const bool has_succeeded = run_phases();
    mover_.finish();
    if (!has_succeeded && is_zero_copy()) channel_.invalidate_flag();
    channel_.leave();
  }

 private:
  enum Outcome { kFailed, kPaused, kAllRead };

  __device__ bool is_zero_copy() const { return zero_copy_.input[group_.rank] != 0; }

  __device__ bool has_two_hops() const { return FirstHop::kHasSecondHop && plan_.hops == 2; }

  __device__ bool stages() const { return !is_zero_copy() && plan_.targets.count != 0; }

  __device__ __forceinline__ void signal(bool has_written) {
    if (has_written) mover_.finish();
    channel_.signal(has_written);
  }

  __device__ __forceinline__ void seek(Tiling tiling) {
    first_hop_.seek(max(launch_.first_phase, 1u) - 1, tiling.cell_packs);
    if (has_two_hops()) {
      collected_.seek(plan_.received, max(launch_.first_phase, 2u) - 2, tiling.cell_packs);
    }
  }

  __device__ __forceinline__ bool run_phases() {
    if (launch_.first_phase == 0) {
      channel_.send_header(zero_copy_, plan_.staged.phases);
      stage();
      signal(stages());
      if (launch_.end_phase == 1) return true;
    }
    const bool awaits_headers = launch_.first_phase <= 1;
    // A call that takes several launches is never zero-copy.
    if (!awaits_headers && threadIdx.x < kRanksMax) peer_headers_.inputs[threadIdx.x] = 0;
    if (!(awaits_headers ? channel_.wait_for_headers() : channel_.wait())) return false;
    channel_.admit_next_kernel();
    const ZeroCopyRanks zero_copy_ranks =
        find_zero_copy_ranks(peer_headers_, group_.size, has_two_hops());
    if (rarely(is_zero_copy() && !zero_copy_ranks.all)) seek(plan_.staged);
    const Outcome outcome = zero_copy_ranks.all ? run_direct() : run_staged();
    if (outcome != kAllRead) return outcome == kPaused;
    if (zero_copy_ranks.are_awaited) channel_.signal(false);
    return channel_.confirm();
  }

  // If only pairs of ranks know the parts' lengths, all ranks run as many phases as the longest
  // part needs. Such a call is always one launch.
  __device__ u32 agreed_phases() const {
    u32 phases = plan_.staged.phases;
#pragma unroll 1
    for (u32 rank = 0; plan_.pairwise && rank < group_.size; ++rank) {
      phases = max(phases, peer_headers_.phases[rank]);
    }
    return phases;
  }

  __device__ __forceinline__ void stage() {
    if (is_zero_copy()) return;
    staged_.piece.copy_to(channel_.own_slot(staged_.rank * plan_.cell_stride), staged_.team,
                          mover_);
    staged_.piece.advance();
  }

  // Fetches the next round's result of this warp's source.
  __device__ __forceinline__ void collect(const Pack* from) {
    collected_.piece.copy_from(from, collected_.team, mover_);
    collected_.piece.advance();
  }

  __device__ Round round_of(u32 index, Tiling tiling) const {
    return {channel_, peer_headers_, index, tiling.cell_packs, group_.rank * plan_.cell_stride};
  }

  __device__ u32 results_of(u32 rank, u32 barrier) const {
    return result_cell(rank, group_.size, barrier) * plan_.cell_stride;
  }

  // Phase t stages round t, consumes round t - 1 and collects the results of round t - 2.
  __device__ __forceinline__ Outcome run_staged() {
    const u32 phases = agreed_phases();
#pragma unroll 1
    for (u32 phase = max(launch_.first_phase, 1u);; ++phase) {
      const u32 passed = channel_.barrier(), rounds = phases - plan_.hops;
      // A bulk kernel stages last. Each warp's writes then wait for its reads, which keeps both
      // directions of a link busy. Writes that come all at once starve the reads on PCIe.
      if (!Mover::kIsBulk && phase < rounds) stage();
      if (phase <= rounds) {
        Pack* const shared = channel_.own_slot(results_of(group_.rank, passed + 1));
        first_hop_.consume(round_of(phase - 1, plan_.staged), false, shared, mover_);
      }
      if (Mover::kIsBulk && phase < rounds) stage();
      // Signalling before the results are collected hides the barrier's latency. That is unsafe at
      // the end, where a peer may go on to its next call, which has other cells.
      const bool early = phase + 2 < phases;
      const bool has_written = has_two_hops() || (phase < rounds && stages());
      if (early) signal(has_written);
      if (has_two_hops() && phase >= 2) {
        const u32 source = collected_.rank;
        collect(channel_.slot(source, passed, results_of(source, passed)));
      }
      if (phase + 1 == phases) return kAllRead;
      if (!early) signal(has_written);
      if (phase + 1 == launch_.end_phase) return kPaused;
      if (!channel_.wait()) return kFailed;
    }
  }

  // Results are collected a round late: by then their barrier has passed, and they are still in L2.
  __device__ __forceinline__ Outcome run_direct() {
    const u32 rounds = plan_.direct.phases - plan_.hops;
#pragma unroll 1
    for (u32 index = 0; index <= rounds; ++index) {
      if (index < rounds)
        first_hop_.consume(round_of(index, plan_.direct), true, channel_.own_slot(), mover_);
      if (!has_two_hops()) {
        if (index + 1 >= rounds) break;
        if (!plan_.is_paced) continue;
        if (index > 0 && !channel_.wait()) return kFailed;
        channel_.signal(false);
        continue;
      }
      if (index > 0 && !channel_.wait()) return kFailed;
      if (index < rounds) signal(true);
      if (index == 0) continue;
      collect(round_of(index - 1, plan_.direct)
                  .zero_copy_piece(peer_headers_.outputs[collected_.rank]));
    }
    return kAllRead;
  }

  const GroupParams& group_;
  const Launch& launch_;
  const KernelCall& call_;
  const KernelPlan& plan_;
  const ZeroCopyBuffers& zero_copy_;
  PeerHeaders& peer_headers_;
  FirstHop first_hop_;
  Mover mover_;
  Channel channel_;
  PeerPiece staged_;
  PeerPiece collected_;
};

template <class FirstHop>
__device__ __forceinline__ void run_phases(const GroupParams& group, const Launch& launch,
                                           const KernelCall& call, const ZeroCopyBuffers& zero_copy,
                                           FirstHop first_hop) {
  prefetch(group, launch, call, zero_copy);
  run_kernel(group, launch, [&](PeerHeaders& peer_headers) {
    Phases<FirstHop>(group, launch, call, zero_copy, peer_headers, first_hop).run();
  });
}

}  // namespace elastic
