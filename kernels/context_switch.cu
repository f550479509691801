// Switches a rank's scratch from one of its groups to another.
//
// All groups of a rank share one scratch. Each group has its own epoch, so its peers never mistake
// another group's data for theirs, and simply wait until this rank switches back.
#include "channel.cuh"

using namespace elastic;

namespace {

// The context slots in which two groups keep their channels' flags and call counts while they are
// inactive.
struct ContextSwitch {
  Pack* outgoing;
  const Pack* incoming;
  u64 first_flag;  // For a group that has never had the scratch.
  // Null unless the outgoing group is the whole group. A graph may be older than that group's
  // set-up, so its peers are looked up here. They are needed only once it has made a call.
  const GroupParams* whole_group;
};

// Returns a peer that may still read what this channel wrote in its last call. That peer can end no
// later call with this rank meanwhile, so its tag stays in the inbox.
__device__ __forceinline__ u32 reader_of(const GroupParams& group, u32 channel, u64 calls) {
  u32 reader = kNobody;
#pragma unroll 8
  for (u32 peer = 0; peer < kRanksMax; ++peer) {
    if (peer == group.rank || !(group.peers >> peer & 1)) continue;
    const u64 ended = load_relaxed(&group.inboxes[peer]->progress[channel].ended);
    if (ended != tag_for(group.epochs[peer], calls)) reader = peer;
  }
  return reader;
}

// No fence is needed: a peer's reads have arrived before it marks its call as ended, and only a
// later kernel overwrites the data.
__device__ __forceinline__ void switch_context(const GroupParams& group, const Launch& launch,
                                               const ContextSwitch& slots,
                                               PeerHeaders& peer_headers) {
  const u32 channel = threadIdx.x;
  RankState& rank_state = group.own->rank_state;
  ChannelState& state = rank_state.channels[channel];
  const Pack outgoing = load_whole(&state), incoming = slots.incoming[channel];
  const Pack saved = slots.outgoing[channel];
  bool alive = !load_relaxed(&rank_state.failed);
  if (alive && (outgoing.x >> 32 != group.epoch || load_relaxed(&state.running) != 0)) {
    const Fault fault =
        load_relaxed(&rank_state.first_epoch) > group.epoch ? kStaleGraph : kOverlap;
    alive = report(rank_state, *group.status, fault, launch.call_number, 0);
  }
  if (!__syncthreads_and(alive)) return;
  // Calls from before the group's last switch have been waited for.
  const bool has_called = outgoing.y != (saved.x >> 32 == group.epoch ? saved.y : 0);
  const bool was_used = __syncthreads_or(has_called);
  const GroupParams& known = slots.whole_group && was_used ? *slots.whole_group : group;
  const auto reader = [&] { return has_called ? reader_of(known, channel, outgoing.y) : kNobody; };
  if (!Channel(known, launch, CallInfo{}, peer_headers).wait_for(reader)) return;
  slots.outgoing[channel] = outgoing;
  const bool returns = incoming.x >> 32 == slots.first_flag >> 32;
  store_whole(&state, returns ? incoming : Pack{slots.first_flag, 0});
}

}  // namespace

// Runs as one block, with a thread for each channel. `group` is the outgoing group.
ELASTIC_KERNEL(elastic_comm_context_switch, const __grid_constant__ ContextSwitch slots) {
  run_kernel(group, launch, [&](PeerHeaders& peer_headers) {
    switch_context(group, launch, slots, peer_headers);
  });
}
