// The protocol for GPUs that reach only their neighbours. Slots and barriers are as in steps.cuh,
// but a lane reads the previous rank's slot alone, and a round takes `plan.hops` + 1 steps.
#pragma once

#include "lane.cuh"
#include "pieces.cuh"

namespace elastic {

__device__ __forceinline__ u32 rank_before(const Group& group, u32 distance) {
  return group.before[distance % group.size];
}

// Calls hop(lane, round, index) for each step of the launch.
template <class Hop>
__device__ __forceinline__ void run_ring(const Group& group, const Launch& launch, const Plan& plan,
                                         Hop hop) {
  launched(group, launch, [&](Heard& heard) {
    Lane lane(group, launch, Terms{plan.digest, plan.is_long != 0}, heard);
    if (!lane.enter()) return;
    if (launch.first_step == 0) lane.say_hello();
    const u32 end = min(launch.end_step, plan.staged.steps);
#pragma unroll 1
    for (u32 step = launch.first_step; step < end; ++step) {
      if (step == 1 ? !lane.meet(kDigest) : step > 1 && !lane.wait()) break;
      hop(lane, step / (plan.hops + 1), step % (plan.hops + 1));
      // At each hop, since the next rank cannot ask where the data came from.
      if (!lane.confirm()) break;
      if (step + 1 < plan.staged.steps) lane.signal(true);
    }
    lane.leave();
  });
}

__device__ __forceinline__ void pass_on(const Pack* from, Pack* to, u32 packs) {
  copy<InSlot, InSlot>({}, from, to, packs);
}

}  // namespace elastic
