// The protocol for GPUs that reach only their neighbours. Slots and barriers are as in phases.cuh,
// but a channel reads only the previous rank's slot, and a round takes `plan.hops` + 1 phases.
#pragma once

#include "channel.cuh"
#include "pieces.cuh"

namespace elastic {

__device__ __forceinline__ u32 rank_before(const GroupParams& group, u32 distance) {
  return group.before[distance % group.size];
}

// Calls hop(channel, round, index) for each phase of the launch.
template <class Hop>
__device__ __forceinline__ void run_ring(const GroupParams& group, const Launch& launch,
                                         const KernelPlan& plan, Hop hop) {
  run_kernel(group, launch, [&](PeerHeaders& peer_headers) {
    Channel channel(group, launch, CallInfo{plan.digest, plan.is_long != 0}, peer_headers);
    if (!channel.enter_with_barriers([] {})) return;
    if (launch.first_phase == 0) channel.send_header();
    const u32 end = min(launch.end_phase, plan.staged.phases);
#pragma unroll 1
    for (u32 phase = launch.first_phase; phase < end; ++phase) {
      if (phase == 1 ? !channel.wait_for_headers() : phase > 1 && !channel.wait()) break;
      hop(channel, phase / (plan.hops + 1), phase % (plan.hops + 1));
      // Each hop is confirmed, since the next rank cannot check where the data came from. The first
      // phase reads nothing, and has no flags yet.
      if (phase > 0 && !channel.confirm()) break;
      if (phase + 1 < plan.staged.phases) channel.signal(true);
    }
    channel.leave();
  });
}

__device__ __forceinline__ void pass_on(const Pack* from, Pack* to, u32 packs) {
  copy<InSlot, InSlot>({}, from, to, packs);
}

}  // namespace elastic
