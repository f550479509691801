// A leaner kernel of the LL protocol, for equal parts of aligned, whole words. It sends and expects
// the same lines as the general one, which a peer may be running.
#pragma once

#include "ll.cuh"

namespace elastic {

// Calls consume(index, words) with this thread's word of each source, and of this rank.
template <class Consume>
__device__ __forceinline__ void run_dense(const GroupParams& group, const Launch& launch,
                                          const DenseCall& call, Consume consume) {
  prefetch<2>(group, launch, call);
  run_kernel(group, launch, [&](PeerHeaders& peer_headers) {
    Channel channel(group, launch, CallInfo{call.digest}, peer_headers);
    const u32 index = blockIdx.x * blockDim.x + threadIdx.x;
    const bool exists = index < call.words, is_shared = group.shares_lines && !call.input_stride;
    const u32 targets = exists ? call.targets : 0;
    // These are loaded first, so that they arrive while the channel enters the call.
    const u64 own = exists && call.input ? call.input[group.rank * call.input_stride + index] : 0;
    u64 words[kLinesInFlight] = {};
    if (call.input_stride) {
#pragma unroll
      for (u32 rank = 0; rank < kLinesInFlight; ++rank) {
        if (targets >> rank & 1) words[rank] = call.input[rank * call.input_stride + index];
      }
    }
    if (!channel.enter([] {})) return;
    const u32 line = channel.line_index();
    if (is_shared) {
      if (targets) channel.send(group.stagings[group.rank]->shared.lines[line], own);
    } else {
#pragma unroll
      for (u32 rank = 0; rank < kLinesInFlight; ++rank) {
        const u64 word = call.input_stride ? words[rank] : own;
        if (targets >> rank & 1) channel.send(group.outboxes[rank]->lines[line], word);
      }
    }
    channel.send_header();
    const u32 others = exists ? call.sources & ~(1 << group.rank) : 0;
    const bool has_all = receive(channel, group, is_shared, 0, others, words);
    channel.admit_next_kernel();
    if (has_all && exists) {
#pragma unroll
      for (u32 rank = 0; rank < kLinesInFlight; ++rank) {
        if (rank == group.rank) words[rank] = own;
      }
      consume(index, words);
    }
    channel.leave();
  });
}

}  // namespace elastic
