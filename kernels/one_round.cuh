// An all_reduce of aligned, whole packs that takes a single round. Much of such a call's time would
// go to what steps.cuh does for layouts and rounds. This writes and expects the same hellos, cells
// and barriers, since a peer may be running that.
#pragma once

#include "sums.cuh"

namespace elastic {

template <class Format, Reduction kReduction>
class OneRound {
 public:
  __device__ OneRound(const Group& group, const Launch& launch, const RoundCall& call,
                      const Loans& loans, Heard& heard)
      : group_(group),
        call_(call),
        loans_(loans),
        heard_(heard),
        lane_(group, launch, Terms{call.digest}, heard),
        crew_(has_two_hops() ? Ranks{group.rank + 1, group.size - 1} : Ranks{group.rank, 1},
              group.size) {}

  __device__ __forceinline__ void run() {
    if (!lane_.enter()) return;
    if (!run_steps() && lends()) lane_.withdraw();
    lane_.leave();
  }

 private:
  __device__ bool has_two_hops() const { return call_.share_packs != 0; }

  __device__ bool lends() const { return loans_.input[group_.rank] != 0; }

  __device__ u32 cell_stride() const { return has_two_hops() ? call_.cell_packs : 0; }

  // Of this lane's piece of a rank's part.
  __device__ u32 start_of(u32 rank) const {
    return rank * call_.share_packs + blockIdx.x * call_.cell_packs;
  }

  __device__ u32 packs_of(u32 rank) const {
    const u32 end = has_two_hops() ? min((rank + 1) * call_.share_packs, call_.packs) : call_.packs;
    return min(end - min(start_of(rank), end), call_.cell_packs);
  }

  // The arrays are small enough to stay in L2 for the next kernel, so no access is streaming.
  __device__ __forceinline__ void copy_with_crew(const Pack* from, Pack* to) const {
    copy<InSlot, InSlot>(crew_.team, from, to, crew_.exists ? packs_of(crew_.rank) : 0);
  }

  __device__ __forceinline__ bool run_steps() {
    lane_.say_hello(&loans_, has_two_hops() ? 3 : 2);
    if (!lends()) {
      copy_with_crew(call_.input + start_of(crew_.rank),
                     lane_.own_slot(crew_.rank * cell_stride()));
    }
    lane_.signal(!lends());
    if (!lane_.meet(kDigestAndLoans)) return false;
    lane_.admit_next_kernel();
    const Lenders lenders = lenders_in(heard_, group_.size, has_two_hops());
    const Round round{lane_, heard_, 0, call_.cell_packs, group_.rank * cell_stride()};
    reduce(round, has_two_hops() && !lenders.all);
    if (has_two_hops()) {
      lane_.signal(true);
      const u32 source = crew_.rank;
      const u32 cell = result_cell(source, group_.size, lane_.barrier()) * call_.cell_packs;
      const Pack* const from =
          kept(lenders.all ? round.lent(heard_.outputs[source]) : lane_.slot_of(source, cell));
      if (!lane_.wait()) return false;
      copy_with_crew(from, call_.output + start_of(source));
    }
    if (lenders.are_awaited) lane_.signal(false);
    return lane_.confirm();
  }

  __device__ __forceinline__ void reduce(const Round& round, bool shares) const {
    const u32 rank = group_.rank, start = start_of(rank);
    const u32 cell = result_cell(rank, group_.size, lane_.barrier() + 1) * call_.cell_packs;
    Pack *const to = kept(call_.output + start), *const shared = kept(lane_.own_slot(cell));
    const Summands all{sources_of(group_, round, call_.input + start), group_.size,
                       static_cast<int>(packs_of(rank)), call_.divisor};
    reduce_packs<Format, kReduction, kRoundRanksMax>(
        all, [](const Pack* from) { return InSlot::load(from); },
        [&](int index, Pack pack) {
          if (shares) shared[index] = pack;
          to[index] = pack;
        });
  }

  const Group& group_;
  const RoundCall& call_;
  const Loans& loans_;
  const Heard& heard_;
  Lane lane_;
  const Crew crew_;
};

}  // namespace elastic
