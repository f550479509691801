// Hands a rank's scratch from one of its groups to another.
//
// All groups of a rank take turns in the one scratch. Each has an epoch of its own, so its peers
// take nothing for theirs that another group wrote, and simply wait until this rank is back.
#include "lane.cuh"

using namespace elastic;

namespace {

// Where two groups keep their lanes' flags and counts of calls while they are away.
struct Seats {
  Pack* left;
  const Pack* taken;
  u64 first_flag;  // For a group that has never had the scratch.
  // Null unless the whole group leaves. A graph may be older than that group's set-up, so its peers
  // are looked up here. They are needed only once it has made a call.
  const Group* home;
};

// A peer that may still read what this lane wrote in its last call. That peer has begun the call,
// or this rank could not have ended it.
__device__ __forceinline__ u32 reader_of(const Group& group, u32 lane, u64 calls) {
  u32 reader = kNobody;
#pragma unroll 8
  for (u32 peer = 0; peer < kRanksMax; ++peer) {
    if (peer == group.rank || !(group.peers >> peer & 1)) continue;
    const LaneState& state = group.scratches[peer]->control.lanes[lane];
    const Pack flag_and_calls = load_whole(&state);
    const u64 running = load_relaxed(&state.running);
    const bool has_ended = flag_and_calls.y > calls || (flag_and_calls.y == calls && running == 0);
    if (epoch_in(flag_and_calls.x) == group.epochs[peer] && !has_ended) reader = peer;
  }
  return reader;
}

// No fence: a peer's reads have arrived before it says so, and only a later kernel overwrites.
__device__ __forceinline__ void change_seats(const Group& group, const Launch& launch,
                                             const Seats& seats, Heard& heard) {
  const u32 lane = threadIdx.x;
  Control& control = group.own->control;
  LaneState& state = control.lanes[lane];
  const Pack left = load_whole(&state), taken = seats.taken[lane];
  bool alive = !load_relaxed(&control.failed);
  if (alive && (left.x >> 32 != group.epoch || load_relaxed(&state.running) != 0)) {
    const Fault fault = load_relaxed(&control.first_epoch) > group.epoch ? kStaleGraph : kOverlap;
    alive = report(control, *group.status, fault, launch.call_number, 0);
  }
  if (!__syncthreads_and(alive)) return;
  const bool was_used = __syncthreads_or(left.y != 0);
  const Group& known = seats.home && was_used ? *seats.home : group;
  const auto reader = [&] { return left.y == 0 ? kNobody : reader_of(known, lane, left.y); };
  if (!Lane(known, launch, Terms{}, heard).wait_for(reader)) return;
  seats.left[lane] = left;
  const bool returns = taken.x >> 32 == seats.first_flag >> 32;
  store_whole(&state, returns ? taken : Pack{seats.first_flag, 0});
}

}  // namespace

// One block, with a thread for each lane. `group` is the one that leaves.
ELASTIC_KERNEL(elastic_comm_switch_seat, const __grid_constant__ Seats seats) {
  launched(group, launch, [&](Heard& heard) { change_seats(group, launch, seats, heard); });
}
