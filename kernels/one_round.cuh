// A specialized kernel for an all_reduce of aligned, whole packs that takes a single round. In
// phases.cuh, much of such a call's time would go to handling layouts and rounds. This kernel
// writes and expects the same headers, cells and barriers, since a peer may be running that one.
#pragma once

#include "sums.cuh"

namespace elastic {

template <class Format, Reduction kReduction>
class OneRound {
 public:
  __device__ OneRound(const GroupParams& group, const Launch& launch, const RoundCall& call,
                      const ZeroCopyBuffers& zero_copy, PeerHeaders& peer_headers)
      : group_(group),
        call_(call),
        zero_copy_(zero_copy),
        peer_headers_(peer_headers),
        channel_(group, launch, CallInfo{call.digest, false, true}, peer_headers),
        peer_(has_two_hops() ? Ranks{group.rank + 1, group.size - 1} : Ranks{group.rank, 1},
              group.size) {}

  __device__ __forceinline__ void run() {
    if (!channel_.enter_with_barriers([] {})) return;
    if (!run_phases() && is_zero_copy()) channel_.invalidate_flag();
    channel_.leave();
  }

 private:
  __device__ bool has_two_hops() const { return call_.share_packs != 0; }

  __device__ bool is_zero_copy() const { return zero_copy_.input[group_.rank] != 0; }

  __device__ u32 cell_stride() const { return has_two_hops() ? call_.cell_packs : 0; }

  // Where this channel's piece of a rank's part starts.
  __device__ u32 start_of(u32 rank) const {
    return rank * call_.share_packs + blockIdx.x * call_.cell_packs;
  }

  __device__ u32 packs_of(u32 rank) const {
    const u32 end = has_two_hops() ? min((rank + 1) * call_.share_packs, call_.packs) : call_.packs;
    return min(end - min(start_of(rank), end), call_.cell_packs);
  }

  // The arrays are small enough to stay in L2 for the next kernel, so no access is streaming.
  __device__ __forceinline__ void copy_with_team(const Pack* from, Pack* to) const {
    copy<InSlot, InSlot>(peer_.team, from, to, peer_.exists ? packs_of(peer_.rank) : 0);
  }

  __device__ __forceinline__ bool run_phases() {
    channel_.send_header(zero_copy_, has_two_hops() ? 3 : 2);
    if (!is_zero_copy()) {
      copy_with_team(call_.input + start_of(peer_.rank),
                     channel_.own_slot(peer_.rank * cell_stride()));
    }
    channel_.signal(!is_zero_copy());
    if (!channel_.wait_for_headers()) return false;
    channel_.admit_next_kernel();
    const ZeroCopyRanks zero_copy_ranks =
        find_zero_copy_ranks(peer_headers_, group_.size, has_two_hops());
    const Round round{channel_, peer_headers_, 0, call_.cell_packs, group_.rank * cell_stride()};
    reduce(round, has_two_hops() && !zero_copy_ranks.all);
    if (has_two_hops()) {
      channel_.signal(true);
      const u32 source = peer_.rank;
      const u32 cell = result_cell(source, group_.size, channel_.barrier()) * call_.cell_packs;
      const Pack* const from =
          in_register(zero_copy_ranks.all ? round.zero_copy_piece(peer_headers_.outputs[source])
                                          : channel_.slot_of(source, cell));
      if (!channel_.wait()) return false;
      copy_with_team(from, call_.output + start_of(source));
    }
    if (zero_copy_ranks.are_awaited) channel_.signal(false);
    return channel_.confirm();
  }

  __device__ __forceinline__ void reduce(const Round& round, bool shares) const {
    const u32 rank = group_.rank, start = start_of(rank);
    const u32 cell = result_cell(rank, group_.size, channel_.barrier() + 1) * call_.cell_packs;
    Pack *const to = in_register(call_.output + start), *const shared =
                                                            in_register(channel_.own_slot(cell));
    const Summands all{sources_of(group_, round, call_.input + start), group_.size,
                       static_cast<int>(packs_of(rank)), call_.divisor};
    reduce_packs<Format, kReduction, kRoundRanksMax>(
        all, [](const Pack* from) { return InSlot::load(from); },
        [&](int index, Pack pack) {
          if (shares) shared[index] = pack;
          to[index] = pack;
        });
  }

  const GroupParams& group_;
  const RoundCall& call_;
  const ZeroCopyBuffers& zero_copy_;
  const PeerHeaders& peer_headers_;
  Channel channel_;
  const PeerTeam peer_;
};

}  // namespace elastic
