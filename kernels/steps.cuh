// The one-shot and two-shot protocols, for ranks that all reach each other.
//
// Staged: a call is a series of steps with a barrier between each two. A step writes one of the
// lane's two slots, and reads what the peers wrote to their other slot in the step before. Whoever
// passes a barrier thus knows that nobody still reads the slot that it writes next. A launch runs
// all the steps, or one where the stream does the waiting.
//
// A rank whose input is in symmetric memory lends it instead of staging it. Each rank decides that
// alone, and says so in its hello. If all lend, the call is direct: it uses no slot at all.
#pragma once

#include "lane.cuh"
#include "pieces.cuh"

namespace elastic {

// Where the ranks' pieces for this rank lie in one round.
struct Round {
  const Lane& lane;
  const Heard& heard;
  u32 index;
  u32 cell_packs;
  u32 cell;  // This rank's, in the slots of those that stage.

  __device__ __forceinline__ const Pack* lent(u64 address) const {
    return reinterpret_cast<const Pack*>(address) + piece_start(index, cell_packs);
  }

  __device__ __forceinline__ const Pack* from(u32 rank) const {
    const u64 address = heard.inputs[rank];
    return address ? lent(address) : lane.slot_of(rank, cell);
  }
};

struct Lenders {
  bool all;
  // An owner may go on only once nobody reads its arrays. Where results go through slots, a barrier
  // already lies behind the last such read.
  bool are_awaited;
};

__device__ __forceinline__ Lenders lenders_in(const Heard& heard, u32 size, bool has_two_hops) {
  const u32 rank = threadIdx.x % kWarpThreads;
  const bool is_member = rank < size;
  const u64 input = is_member ? heard.inputs[rank] : kNothingToStage;
  const bool lends_all = input != 0 && (!is_member || !has_two_hops || heard.outputs[rank]);
  const bool any = __any_sync(kWholeWarp, input > kNothingToStage);
  const bool all = __all_sync(kWholeWarp, lends_all) && any;
  return {all, all || (any && !has_two_hops)};
}

// A rank's results go to its own cell and to a spare one in turn, so they outlast one barrier more
// than what is staged.
__device__ __forceinline__ u32 result_cell(u32 rank, u32 size, u32 barrier) {
  return barrier & 2 ? size : rank;
}

// `Take` is the first hop. seek(round, cell_packs) says where it starts, and take(round, direct,
// shared) turns the next round's pieces into output. With two hops and unless the call is direct,
// it also writes the result to `shared`.
template <class Take>
class Steps {
 public:
  __device__ Steps(const Group& group, const Launch& launch, const Call& call, const Loans& loans,
                   Heard& heard, Take take)
      : group_(group),
        launch_(launch),
        call_(call),
        plan_(call.plan),
        loans_(loans),
        heard_(heard),
        take_(take),
        lane_(group, launch, terms_of(call.plan), heard),
        staged_(call.input, call.plan.targets, group.size),
        collected_(call.output, call.plan.sources, group.size) {}

  __device__ __forceinline__ void run() {
    const bool has_entered = lane_.enter([&] {
      staged_.seek(plan_.sent, launch_.first_step, plan_.staged.cell_packs);
      // Mostly all ranks lend, or none does.
      seek(lends() ? plan_.direct : plan_.staged);
    });
    if (!has_entered) return;
    if (!run_steps() && lends()) lane_.withdraw();
    lane_.leave();
  }

 private:
  enum Outcome { kFailed, kPaused, kAllRead };

  __device__ bool lends() const { return loans_.input[group_.rank] != 0; }

  __device__ bool has_two_hops() const { return Take::kHasSecondHop && plan_.hops == 2; }

  __device__ __forceinline__ void seek(Tiling tiling) {
    take_.seek(max(launch_.first_step, 1u) - 1, tiling.cell_packs);
    if (has_two_hops()) {
      collected_.seek(plan_.received, max(launch_.first_step, 2u) - 2, tiling.cell_packs);
    }
  }

  __device__ __forceinline__ bool run_steps() {
    if (launch_.first_step == 0) {
      lane_.say_hello(&loans_, plan_.staged.steps);
      stage();
      lane_.signal(!lends());
      if (launch_.end_step == 1) return true;
    }
    const bool meets = launch_.first_step <= 1;
    // Nobody lends to a call that takes several launches.
    if (!meets && threadIdx.x < kRanksMax) heard_.inputs[threadIdx.x] = 0;
    if (!(meets ? lane_.meet(kDigestAndLoans) : lane_.wait())) return false;
    lane_.admit_next_kernel();
    const Lenders lenders = lenders_in(heard_, group_.size, has_two_hops());
    if (rarely(lends() && !lenders.all)) seek(plan_.staged);
    const Outcome outcome = lenders.all ? run_direct() : run_staged();
    if (outcome != kAllRead) return outcome == kPaused;
    if (lenders.are_awaited) lane_.signal(false);
    return lane_.confirm();
  }

  // Parts that only pairs know take as many steps as the longest. Such a call is one launch.
  __device__ u32 agreed_steps() const {
    u32 steps = plan_.staged.steps;
#pragma unroll 1
    for (u32 rank = 0; plan_.pairwise && rank < group_.size; ++rank) {
      steps = max(steps, heard_.steps[rank]);
    }
    return steps;
  }

  __device__ __forceinline__ void stage() {
    if (lends()) return;
    staged_.piece.copy_to(lane_.own_slot(staged_.rank * plan_.cell_stride), staged_.team);
    staged_.piece.advance();
  }

  // Fetches the next round's result of this warp's source.
  __device__ __forceinline__ void collect(const Pack* from) {
    collected_.piece.copy_from(from, collected_.team);
    collected_.piece.advance();
  }

  __device__ Round round_of(u32 index, Tiling tiling) const {
    return {lane_, heard_, index, tiling.cell_packs, group_.rank * plan_.cell_stride};
  }

  __device__ u32 results_of(u32 rank, u32 barrier) const {
    return result_cell(rank, group_.size, barrier) * plan_.cell_stride;
  }

  // Step t stages round t, takes round t - 1 and collects the results of round t - 2.
  __device__ __forceinline__ Outcome run_staged() {
    const u32 steps = agreed_steps();
#pragma unroll 1
    for (u32 step = max(launch_.first_step, 1u);; ++step) {
      const u32 passed = lane_.barrier(), rounds = steps - plan_.hops;
      if (step < rounds) stage();
      if (step <= rounds) {
        Pack* const shared = lane_.own_slot(results_of(group_.rank, passed + 1));
        take_.take(round_of(step - 1, plan_.staged), false, shared);
      }
      // Signalling before the results are collected hides the barrier. Not so at the end, where a
      // peer may go on to its next call, which has other cells.
      const bool early = step + 2 < steps;
      if (early) lane_.signal(true);
      if (has_two_hops() && step >= 2) {
        const u32 source = collected_.rank;
        collect(lane_.slot(group_.scratches[source], passed, results_of(source, passed)));
      }
      if (step + 1 == steps) return kAllRead;
      if (!early) lane_.signal(true);
      if (step + 1 == launch_.end_step) return kPaused;
      if (!lane_.wait()) return kFailed;
    }
  }

  // Results are collected a round late: by then their barrier has passed, and they are still in L2.
  __device__ __forceinline__ Outcome run_direct() {
    const u32 rounds = plan_.direct.steps - plan_.hops;
#pragma unroll 1
    for (u32 index = 0; index <= rounds; ++index) {
      if (index < rounds) take_.take(round_of(index, plan_.direct), true, lane_.own_slot());
      if (!has_two_hops()) {
        if (index + 1 >= rounds) break;
        if (!plan_.is_paced) continue;
        if (index > 0 && !lane_.wait()) return kFailed;
        lane_.signal(false);
        continue;
      }
      if (index > 0 && !lane_.wait()) return kFailed;
      if (index < rounds) lane_.signal(true);
      if (index == 0) continue;
      collect(round_of(index - 1, plan_.direct).lent(heard_.outputs[collected_.rank]));
    }
    return kAllRead;
  }

  const Group& group_;
  const Launch& launch_;
  const Call& call_;
  const Plan& plan_;
  const Loans& loans_;
  Heard& heard_;
  Take take_;
  Lane lane_;
  Share staged_;
  Share collected_;
};

template <class Take>
__device__ __forceinline__ void run_steps(const Group& group, const Launch& launch,
                                          const Call& call, const Loans& loans, Take take) {
  prefetch(group, launch, call, loans);
  launched(group, launch,
           [&](Heard& heard) { Steps<Take>(group, launch, call, loans, heard, take).run(); });
}

}  // namespace elastic
