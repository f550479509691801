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
    return address ? lent(address) : lane.slot_of(rank) + cell;
  }

  __device__ Piece of(const Array& array, Part part) const {
    return Piece(array, part, index, cell_packs);
  }
};

// Fetches a round's pieces from the sources.
template <class From>
__device__ __forceinline__ void collect(const Group& group, const Call& call, const Round& round,
                                        From from) {
  for_each_rank(call.plan.sources, group.size, [&](u32 source, Team team) {
    round.of(call.output, call.plan.received[source]).copy_from(from(source), team);
  });
}

// `Take` is the first hop: take(round, direct, shared) turns a round's pieces into output, and with
// two hops also writes the result to `shared`, unless that is null.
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
        lane_(group, launch, terms_of(call.plan), heard) {}

  __device__ __forceinline__ void run() {
    if (!lane_.enter()) return;
    if (!run_steps() && lends()) lane_.withdraw();
    lane_.leave();
  }

 private:
  enum Outcome { kFailed, kPaused, kAllRead };

  __device__ bool lends() const { return loans_.input[group_.rank] != 0; }

  __device__ __forceinline__ bool run_steps() {
    if (launch_.first_step == 0) {
      lane_.say_hello(&loans_, plan_.staged.steps);
      stage(0);
      lane_.signal(!lends());
      if (launch_.end_step == 1) return true;
    }
    const bool meets = launch_.first_step <= 1;
    if (!(meets ? lane_.meet(kDigestAndLoans) : lane_.wait())) return false;
    const u32 rank = threadIdx.x;
    const u64 input = rank < group_.size ? heard_.inputs[rank] : kNothingToStage;
    const bool any_lent = __syncthreads_or(input > kNothingToStage);
    const bool all_lent =
        any_lent && __syncthreads_and(rank >= group_.size ||
                                      (input != 0 && (plan_.hops == 1 || heard_.outputs[rank])));
    const Outcome outcome = all_lent ? run_direct() : run_staged();
    if (outcome != kAllRead) return outcome == kPaused;
    // An owner may go on only once nobody reads its arrays. Where results went through slots, a
    // barrier already lies behind the last such read.
    if (all_lent || (any_lent && plan_.hops == 1)) lane_.signal(false);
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

  __device__ __forceinline__ void stage(u32 round) const {
    if (lends()) return;
    for_each_rank(plan_.targets, group_.size, [&](u32 target, Team team) {
      Piece(call_.input, plan_.sent[target], round, plan_.staged.cell_packs)
          .copy_to(lane_.own_slot() + target * plan_.cell_stride, team);
    });
  }

  __device__ Round round_of(u32 index, Tiling tiling) const {
    return {lane_, heard_, index, tiling.cell_packs, group_.rank * plan_.cell_stride};
  }

  // A rank's results go to its own cell and to a spare one in turn, so they outlast one barrier
  // more than what is staged.
  __device__ u32 result_cell(u32 rank, u32 barrier) const {
    return (barrier & 2 ? group_.size : rank) * plan_.cell_stride;
  }

  // Step t stages round t, takes round t - 1 and collects the results of round t - 2.
  __device__ __forceinline__ Outcome run_staged() {
    const u32 steps = agreed_steps();
#pragma unroll 1
    for (u32 step = max(launch_.first_step, 1u);; ++step) {
      const u32 passed = lane_.barrier(), rounds = steps - plan_.hops;
      if (step < rounds) stage(step);
      if (step <= rounds) {
        Pack* const shared = lane_.own_slot() + result_cell(group_.rank, passed + 1);
        take_(round_of(step - 1, plan_.staged), false, plan_.hops == 2 ? shared : nullptr);
      }
      // Signalling before the results are collected hides the barrier. Not so at the end, where a
      // peer may go on to its next call, which has other cells.
      const bool early = step + 2 < steps;
      if (early) lane_.signal(true);
      if (plan_.hops == 2 && step >= 2) {
        collect(group_, call_, round_of(step - 2, plan_.staged), [&](u32 source) {
          return lane_.slot(group_.scratches[source], passed) + result_cell(source, passed);
        });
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
      if (index < rounds) take_(round_of(index, plan_.direct), true, nullptr);
      if (plan_.hops == 1) continue;
      if (index > 0 && !lane_.wait()) return kFailed;
      if (index < rounds) lane_.signal(true);
      if (index == 0) continue;
      const Round round = round_of(index - 1, plan_.direct);
      collect(group_, call_, round, [&](u32 source) { return round.lent(heard_.outputs[source]); });
    }
    return kAllRead;
  }

  const Group& group_;
  const Launch& launch_;
  const Call& call_;
  const Plan& plan_;
  const Loans& loans_;
  const Heard& heard_;
  const Take take_;
  Lane lane_;
};

template <class Take>
__device__ __forceinline__ void run_steps(const Group& group, const Launch& launch,
                                          const Call& call, const Loans& loans, Take take) {
  launched(group, launch,
           [&](Heard& heard) { Steps<Take>(group, launch, call, loans, heard, take).run(); });
}

}  // namespace elastic
