// all_reduce, reduce and reduce_scatter.
//
// A rank reduces its own part, in rank order, from what the others staged one step earlier.
//   One-shot: every rank's part is the whole array.
//   Two-shot: each has a share of it, and passes its result on in its own cell. A step then stages
//   round t, reduces round t - 1 and collects round t - 2, so a round costs one barrier.
#include "elements.cuh"
#include "pieces.cuh"

namespace elastic {

template <class Format, Reduction kReduction>
__device__ __forceinline__ Pack reduce_pack(const Lane& lane, const Group& group, Pack own,
                                            u32 index_in_slot, u32 divisor) {
  constexpr u32 kInFlight = 4;
  Accumulator<Format, kReduction> accumulator;
#pragma unroll 1
  for (u32 first = 0; first < group.size; first += kInFlight) {
    Pack held[kInFlight];
#pragma unroll
    for (u32 k = 0; k < kInFlight; ++k) {
      const u32 rank = first + k;
      if (rank < group.size && rank != group.rank) {
        held[k] = load_relaxed(lane.slot_of(rank) + index_in_slot);
      }
    }
#pragma unroll
    for (u32 k = 0; k < kInFlight; ++k) {
      const u32 rank = first + k;
      if (rank >= group.size) break;
      const Pack pack = rank == group.rank ? own : held[k];
      if (k == 0 && first == 0) {
        accumulator.start(pack);
      } else {
        accumulator.add(pack);
      }
    }
  }
  return accumulator.finish(divisor);
}

template <class Format, Reduction kReduction>
__device__ __forceinline__ void reduce_round(const Lane& lane, const Group& group, const Plan& plan,
                                             const Array& input, const Array& output, u32 round) {
  const Piece own(input, plan.sent[group.rank], round, plan.cell_packs);
  const Piece result(output, plan.received[group.rank], round, plan.cell_packs);
  const u32 cell = group.rank * plan.cell_stride;
#pragma unroll 1
  for (u32 index = threadIdx.x; index < result.packs(); index += kThreads) {
    const Pack pack =
        reduce_pack<Format, kReduction>(lane, group, own.load(index), cell + index, plan.divisor);
    if (plan.sources.count != 0) lane.own_slot()[cell + index] = pack;
    result.store(index, pack);
  }
}

template <class Format, Reduction kReduction>
__device__ __forceinline__ void reduce(const Group& group, const Launch& launch, const Plan& plan,
                                       const Array& input, const Array& output) {
  Lane lane(group, launch, plan);
  lane.run([&](u32 step) {
    if (step + 1 < plan.steps) stage(lane, group, plan, input, step);
    if (step >= 1) reduce_round<Format, kReduction>(lane, group, plan, input, output, step - 1);
    if (step >= 2) collect(lane, group, plan, output, step - 2, [](u32 source) { return source; });
  });
}

}  // namespace elastic

#define ELASTIC_REDUCE(name, Format, kReduction)                                               \
  extern "C" ELASTIC_COLLECTIVE(name) {                                                        \
    elastic::reduce<elastic::Format, elastic::kReduction>(group, launch, plan, input, output); \
  }

// At run time the host asks for one variant. On its own, this file compiles them all.
#ifdef ELASTIC_VARIANT
ELASTIC_VARIANT
#else
#define ELASTIC_REDUCTIONS(Format)                          \
  ELASTIC_REDUCE(elastic_comm_sum_##Format, Format, kSum)   \
  ELASTIC_REDUCE(elastic_comm_prod_##Format, Format, kProd) \
  ELASTIC_REDUCE(elastic_comm_min_##Format, Format, kMin)   \
  ELASTIC_REDUCE(elastic_comm_max_##Format, Format, kMax)
ELASTIC_REDUCTIONS(Bool)
ELASTIC_REDUCTIONS(Int8)
ELASTIC_REDUCTIONS(Uint8)
ELASTIC_REDUCTIONS(Int16)
ELASTIC_REDUCTIONS(Uint16)
ELASTIC_REDUCTIONS(Int32)
ELASTIC_REDUCTIONS(Uint32)
ELASTIC_REDUCTIONS(Int64)
ELASTIC_REDUCTIONS(Uint64)
ELASTIC_REDUCTIONS(Float16)
ELASTIC_REDUCTIONS(Bfloat16)
ELASTIC_REDUCTIONS(Float32)
ELASTIC_REDUCTIONS(Float64)
ELASTIC_REDUCTIONS(Float8E4M3)
ELASTIC_REDUCTIONS(Float8E5M2)
#endif
