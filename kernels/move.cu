// broadcast, all_gather, all_to_all, gather and scatter, which differ only in their plans. Also the
// copies between any layout and a contiguous one.
#include "packets.cuh"
#include "ring.cuh"
#include "steps.cuh"

using namespace elastic;

namespace {

__device__ __forceinline__ void move_packets(const Group& group, const Launch& launch,
                                             const Call& call, Heard& heard, u32 position) {
  const Plan& plan = call.plan;
  run_packets(group, launch, call, heard, position, [&](const Lane& lane, u64) {
    const auto word_from = [&](u32 rank) { return Word(call.output, plan.received[rank], plan); };
    u32 wanted = 0;
#pragma unroll 1
    for (u32 k = 0; k < plan.sources.count; ++k) {
      const u32 source = rank_at(plan.sources, k, group.size);
      if (!word_from(source).is_empty()) wanted |= 1 << source;
    }
#pragma unroll 1
    for (u32 first = 0; first < group.size; first += kPacketsInFlight) {
      u64 words[kPacketsInFlight] = {};
      if (!receive(lane, group, group.rank * plan.cell_stride, first, wanted >> first, words))
        return;
#pragma unroll
      for (u32 k = 0; k < kPacketsInFlight; ++k) {
        if (wanted >> (first + k) & 1) word_from(first + k).store(words[k]);
      }
    }
  });
}

// The only hop, for Steps.
class Fetcher {
 public:
  static constexpr bool kHasSecondHop = false;

  __device__ Fetcher(const Group& group, const Call& call)
      : plan_(call.plan), share_(call.output, call.plan.sources, group.size) {}

  __device__ __forceinline__ void seek(u32 round, u32 cell_packs) {
    share_.seek(plan_.received, round, cell_packs);
  }

  __device__ __forceinline__ void take(const Round& round, bool, Pack*) {
    share_.piece.copy_from(round.from(share_.rank), share_.team);
    share_.piece.advance();
  }

 private:
  const Plan& plan_;
  Share share_;
};

}  // namespace

ELASTIC_KERNEL(elastic_comm_move_packets, const __grid_constant__ Call call) {
  launched(group, launch, [&](Heard& heard) { move_packets(group, launch, call, heard, 0); });
}

ELASTIC_KERNEL(elastic_comm_move_batch, const __grid_constant__ Batch batch) {
  launched(group, launch, [&](Heard& heard) {
    run_batch(batch,
              [&](const Call& call, u32 at) { move_packets(group, launch, call, heard, at); });
  });
}

ELASTIC_KERNEL(elastic_comm_move_steps, const __grid_constant__ Call call,
               const __grid_constant__ Loans loans) {
  run_steps(group, launch, call, loans, Fetcher(group, call));
}

// What a rank stages travels round the ring, and each rank takes its own cell out of it.
ELASTIC_KERNEL(elastic_comm_move_ring, const __grid_constant__ Call call) {
  const Plan& plan = call.plan;
  const u32 cell_packs = plan.staged.cell_packs;
  run_ring(group, launch, plan, [&](const Lane& lane, u32 round, u32 hop) {
    if (hop == 0) {
      Share share(call.input, plan.targets, group.size);
      share.seek(plan.sent, round, cell_packs);
      share.piece.copy_to(lane.own_slot(share.rank * plan.cell_stride), share.team);
      return;
    }
    const u32 source = rank_before(group, hop);
    const Pack* const arrived = lane.slot_of(rank_before(group, 1));
    if (hop < plan.hops) {
      pass_on(arrived, lane.own_slot(), (group.size - 1) * plan.cell_stride + cell_packs);
    }
    if (contains(plan.sources, source, group.size)) {
      Piece(call.output, plan.received[source], round, cell_packs)
          .copy_from(arrived + group.rank * plan.cell_stride);
    }
  });
}

// Each block copies kThreads packs.
extern "C" __global__ void __launch_bounds__(kThreads)
    elastic_comm_move_pack(const __grid_constant__ Array array, Part part, Pack* packed) {
  Piece(array, part, 0, kThreads).copy_to(packed + blockIdx.x * kThreads);
}

extern "C" __global__ void __launch_bounds__(kThreads)
    elastic_comm_move_unpack(const __grid_constant__ Array array, Part part, const Pack* packed) {
  Piece(array, part, 0, kThreads).copy_from(packed + blockIdx.x * kThreads);
}
