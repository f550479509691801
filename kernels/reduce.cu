// all_reduce, reduce and reduce_scatter.
//
// A rank reduces its own part, in rank order, from what the others staged or lent.
//   Packets and one-shot: every rank's part of an all_reduce is the whole array.
//   Two-shot: each has a share of it, and the others collect its result.
#include "elements.cuh"
#include "packets.cuh"
#include "ring.cuh"
#include "steps.cuh"

namespace elastic {

template <class Format, Reduction kReduction>
class Reducer {
  using Sum = Accumulator<Format, kReduction>;

 public:
  __device__ Reducer(const Group& group, const Call& call)
      : group_(group), call_(call), plan_(call.plan) {}

  __device__ __forceinline__ void packets(const Launch& launch, Heard& heard, u32 position) const {
    run_packets(group_, launch, call_, heard, position, [&](const Lane& lane, u64 own) {
      const Word result(call_.output, plan_.received[group_.rank], plan_);
      const u32 wanted = result.is_empty() ? 0 : group_.peers & ~(1 << group_.rank);
      Accumulator<Format, kReduction, u64> sum = {};
#pragma unroll 1
      for (u32 first = 0; first < group_.size; first += kPacketsInFlight) {
        u64 words[kPacketsInFlight] = {};
        if (!receive(lane, group_, group_.rank * plan_.cell_stride, first, wanted >> first, words))
          return;
#pragma unroll
        for (u32 k = 0; k < kPacketsInFlight; ++k) {
          const u32 rank = first + k;
          if (rank < group_.size) sum.take(rank == group_.rank ? own : words[k], rank == 0);
        }
      }
      result.store(sum.finish(plan_.divisor));
    });
  }

  __device__ __forceinline__ void steps(const Launch& launch, const Loans& loans) const {
    run_steps(group_, launch, call_, loans, [&](const Round& round, bool direct, Pack* shared) {
      const Piece own = round.of(call_.input, plan_.sent[group_.rank]);
      const Piece result = round.of(call_.output, plan_.received[group_.rank]);
      const u32 dense = min(own.dense_packs(), result.dense_packs());
      const auto store = [&, to = result.start_address()](u32 index, Pack pack) {
        if (shared) shared[index] = pack;
        if (direct && plan_.hops == 2) {
          to[index] = pack;  // The peers are about to read it.
        } else {
          __stcs(to + index, pack);
        }
      };
      // What was lent is read once, and should not push results out of L2.
      const auto load = [&](const Pack* from) {
        return direct ? __ldcs(from) : load_relaxed(from);
      };
      if constexpr (sizeof(typename Format::Item) == 1) {
        // Their sums fill the registers, and each copy of their code takes seconds to compile.
        reduce_many<4, 1>(own.start_address(), round, dense, load, store);
      } else if (group_.size == 2) {
        reduce_pair(own.start_address(), round.from(1 - group_.rank), dense, load, store);
      } else if (group_.size <= 4) {
        reduce_many<4>(own.start_address(), round, dense, load, store);
      } else {
        reduce_many<8>(own.start_address(), round, dense, load, store);
      }
#pragma unroll 1
      for (u32 index = dense + threadIdx.x; index < result.packs(); index += kThreads) {
        const Pack pack = reduce_slowly(own.load(index), round, index);
        if (shared) shared[index] = pack;
        result.store(index, pack);
      }
    });
  }

  // Each block's sum starts at the rank after its owner and goes round, in the wide type. With
  // more hops than that takes, the results go round too.
  __device__ __forceinline__ void ring(const Launch& launch) const {
    const u32 size = group_.size, cell_packs = plan_.staged.cell_packs;
    run_ring(group_, launch, plan_, [&](const Lane& lane, u32 round, u32 hop) {
      const u32 owner = rank_before(group_, hop + 1);
      const Pack* const arrived = lane.slot_of(rank_before(group_, 1));
      const Piece own(call_.input, plan_.sent[owner], round, cell_packs);
      const Piece result(call_.output, plan_.received[owner], round, cell_packs);
      if (hop >= size) {
        if (hop < plan_.hops) pass_on(arrived, lane.own_slot(), own.packs());
        result.copy_from(arrived, {threadIdx.x, kThreads});
        return;
      }
#pragma unroll 1
      for (u32 index = threadIdx.x; index < own.packs(); index += kThreads) {
        Sum sum = {};
        if (hop > 0) sum.resume(arrived + index, cell_packs);
        sum.take(own.load(index), hop == 0);
        if (hop + 1 < size) {
          sum.suspend(lane.own_slot() + index, cell_packs);
        } else {
          const Pack pack = lane.own_slot()[index] = sum.finish(plan_.divisor);
          if (index < result.packs()) result.store(index, pack);
        }
      }
    });
  }

 private:
  // Two ranks give the same bits in either order.
  template <class Load, class Store>
  __device__ __forceinline__ void reduce_pair(const Pack* own, const Pack* other, u32 packs,
                                              Load load, Store store) const {
    constexpr u32 kPairsInFlight = kInFlight / 2;
#pragma unroll 1
    for (u32 first = threadIdx.x; first < packs; first += kPairsInFlight * kThreads) {
      Pack ours[kPairsInFlight] = {}, theirs[kPairsInFlight] = {};
#pragma unroll
      for (u32 k = 0; k < kPairsInFlight; ++k) {
        const u32 index = first + k * kThreads;
        if (index < packs) ours[k] = __ldcs(own + index), theirs[k] = load(other + index);
      }
#pragma unroll
      for (u32 k = 0; k < kPairsInFlight; ++k) {
        if (first + k * kThreads >= packs) break;
        Sum sum = {};
        sum.take(ours[k], true);
        sum.take(theirs[k], false);
        store(first + k * kThreads, sum.finish(plan_.divisor));
      }
    }
  }

  template <u32 kRanks, u32 kPacks = kInFlight / kRanks, class Load, class Store>
  __device__ __forceinline__ void reduce_many(const Pack* own, const Round& round, u32 packs,
                                              Load load, Store store) const {
#pragma unroll 1
    for (u32 start = threadIdx.x; start < packs; start += kPacks * kThreads) {
      Sum sums[kPacks] = {};
#pragma unroll 1
      for (u32 first = 0; first < group_.size; first += kRanks) {
        Pack held[kRanks][kPacks];
#pragma unroll
        for (u32 k = 0; k < kRanks; ++k) {
          const u32 rank = first + k;
          const Pack* const from = (rank == group_.rank ? own : round.from(rank)) + start;
#pragma unroll
          for (u32 p = 0; p < kPacks; ++p) {
            const bool exists = rank < group_.size && start + p * kThreads < packs;
            held[k][p] = exists ? load(from + p * kThreads) : Pack{};
          }
        }
#pragma unroll
        for (u32 k = 0; k < kRanks; ++k) {
          if (first + k >= group_.size) break;
#pragma unroll
          for (u32 p = 0; p < kPacks; ++p) sums[p].take(held[k][p], k == 0 && first == 0);
        }
      }
#pragma unroll
      for (u32 p = 0; p < kPacks; ++p) {
        const u32 index = start + p * kThreads;
        if (index < packs) store(index, sums[p].finish(plan_.divisor));
      }
    }
  }

  __device__ __forceinline__ Pack reduce_slowly(Pack own, const Round& round, u32 index) const {
    Sum sum = {};
#pragma unroll 1
    for (u32 rank = 0; rank < group_.size; ++rank) {
      sum.take(rank == group_.rank ? own : load_relaxed(round.from(rank) + index), rank == 0);
    }
    return sum.finish(plan_.divisor);
  }

  const Group& group_;
  const Call& call_;
  const Plan& plan_;
};

// Sends and expects the same packets as Reducer::packets, which a peer may be running.
template <class Format, Reduction kReduction>
__device__ __forceinline__ void reduce_dense(const Group& group, const Launch& launch,
                                             const DenseCall& call) {
  launched(group, launch, [&](Heard& heard) {
    Lane lane(group, launch, Terms{call.digest}, heard);
    const u32 index = blockIdx.x * blockDim.x + threadIdx.x;
    const bool exists = index < call.words;
    const u64 own = exists ? call.input[index] : 0;
    if (!lane.enter()) return;
    if (exists) lane.send(lane.packets(group.own)[threadIdx.x], own);
    lane.say_hello();
    u64 words[kPacketsInFlight] = {};
    if (receive(lane, group, 0, 0, exists ? group.peers & ~(1 << group.rank) : 0, words) &&
        exists) {
      Accumulator<Format, kReduction, u64> sum = {};
#pragma unroll
      for (u32 rank = 0; rank < kPacketsInFlight; ++rank) {
        if (rank < group.size) sum.take(rank == group.rank ? own : words[rank], rank == 0);
      }
      call.output[index] = sum.finish(call.divisor);
    }
    lane.leave();
  });
}

}  // namespace elastic

using namespace elastic;

#define ELASTIC_REDUCE_DENSE(name, Format, kReduction)                   \
  ELASTIC_KERNEL(name##_dense, const __grid_constant__ DenseCall call) { \
    reduce_dense<Format, kReduction>(group, launch, call);               \
  }

#define ELASTIC_REDUCE(name, Format, kReduction)                                   \
  ELASTIC_KERNEL(name##_packets, const __grid_constant__ Call call) {              \
    launched(group, launch, [&](Heard& heard) {                                    \
      Reducer<Format, kReduction>(group, call).packets(launch, heard, 0);          \
    });                                                                            \
  }                                                                                \
  ELASTIC_REDUCE_DENSE(name, Format, kReduction)                                   \
  ELASTIC_KERNEL(name##_batch, const __grid_constant__ Batch batch) {              \
    launched(group, launch, [&](Heard& heard) {                                    \
      run_batch(batch, [&](const Call& call, u32 position) {                       \
        Reducer<Format, kReduction>(group, call).packets(launch, heard, position); \
      });                                                                          \
    });                                                                            \
  }                                                                                \
  ELASTIC_KERNEL(name##_steps, const __grid_constant__ Call call,                  \
                 const __grid_constant__ Loans loans) {                            \
    Reducer<Format, kReduction>(group, call).steps(launch, loans);                 \
  }                                                                                \
  ELASTIC_KERNEL(name##_ring, const __grid_constant__ Call call) {                 \
    Reducer<Format, kReduction>(group, call).ring(launch);                         \
  }

// At run time the host asks for one variant. On its own, this file compiles every type and
// reduction in the smallest kernel, and all kernels for two of them.
#ifdef ELASTIC_VARIANT
ELASTIC_VARIANT
#else
#define ELASTIC_REDUCTIONS(Format)                                \
  ELASTIC_REDUCE_DENSE(elastic_comm_sum_##Format, Format, kSum)   \
  ELASTIC_REDUCE_DENSE(elastic_comm_prod_##Format, Format, kProd) \
  ELASTIC_REDUCE_DENSE(elastic_comm_min_##Format, Format, kMin)   \
  ELASTIC_REDUCE_DENSE(elastic_comm_max_##Format, Format, kMax)
ELASTIC_REDUCE(elastic_comm_wide, Float32, kSum)
ELASTIC_REDUCE(elastic_comm_narrow, Uint8, kMax)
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
