// The kernels for all_reduce, reduce and reduce_scatter.
//
// A rank reduces its own part, in rank order, from the others' slots or zero-copy buffers. With LL
// and one-shot, every rank's part of an all_reduce is the whole array. With two-shot, each rank has
// a share of it, and the others collect its result. In a two-shot reduce only the root collects,
// and it has no share.
#include "dense.cuh"
#include "one_round.cuh"
#include "ring.cuh"
#include "sums.cuh"

namespace elastic {

template <class Format, Reduction kReduction, class MoverType = ByLoads>
class Reducer {
  using Sum = Accumulator<Format, kReduction>;

 public:
  using Mover = MoverType;
  static constexpr bool kHasSecondHop = true;

  __device__ Reducer(const GroupParams& group, const KernelCall& call)
      : group_(group), call_(call), plan_(call.plan), own_(call.input), result_(call.output) {}

  __device__ __forceinline__ void ll(const Launch& launch, PeerHeaders& peer_headers, u32 position,
                                     bool is_alone) const {
    run_ll(group_, launch, call_, peer_headers, position, [&](const Channel& channel, u64 own) {
      const Word result(call_.output, plan_.received[group_.rank], plan_);
      const u32 wanted = result.is_empty() ? 0 : group_.peers & ~(1 << group_.rank);
      Accumulator<Format, kReduction, u64> sum = {};
#pragma unroll 1
      for (u32 first = 0; first < group_.size; first += kLinesInFlight) {
        u64 words[kLinesInFlight] = {};
        if (!receive(channel, group_, shares_lines(group_, plan_), first, wanted >> first, words))
          return;
#pragma unroll
        for (u32 k = 0; k < kLinesInFlight; ++k) {
          const u32 rank = first + k;
          if (rank < group_.size) sum.accumulate(rank == group_.rank ? own : words[k], rank == 0);
        }
      }
      if (is_alone) channel.admit_next_kernel();
      result.store(sum.finish(plan_.divisor));
    });
  }

  // These two methods make it the FirstHop of Phases.
  __device__ __forceinline__ void seek(u32 round, u32 cell_packs) {
    own_.seek(plan_.sent[group_.rank], round, cell_packs);
    result_.seek(plan_.received[group_.rank], round, cell_packs);
  }

  __device__ __forceinline__ void consume(const Round& round, bool direct, Pack* shared,
                                          Mover& mover) {
    const bool shares = !direct && plan_.hops == 2;
    // Off the root of a two-shot reduce, a share has no output.
    const bool keeps = !(Mover::kIsBulk && shares && result_.packs() == 0);
    const u32 packs = keeps ? result_.packs() : own_.packs();
    const u32 dense = min(own_.dense_packs(), keeps ? result_.dense_packs() : packs);
    const Summands all{sources_of(group_, round, own_.start_address()), group_.size,
                       static_cast<int>(dense), plan_.divisor};
    Pack *const to = result_.start_address(), *const also = in_register(shared);
    reduce_by<Format, kReduction>(mover, all, direct, [&](int index, Pack pack) {
      if (shares) InSlot::store(also + index, pack);
      if (direct && plan_.hops == 2) {
        InSlot::store(to + index, pack);  // The peers are about to read it.
      } else if (keeps) {
        InArray::store(to + index, pack);
      }
    });
    if (rarely(dense < packs)) {
#pragma unroll 1
      for (u32 index = dense + threadIdx.x; index < packs; index += kThreads) {
        const Pack pack = reduce_slowly(own_.load(index), round, index);
        if (shares) shared[index] = pack;
        if (keeps) result_.store(index, pack);
      }
    }
    own_.advance();
    result_.advance();
  }

  // Each block's sum starts at the rank after its owner and goes round the ring in the wide type.
  // If the plan has more hops than that takes, the results go round too.
  __device__ __forceinline__ void ring(const Launch& launch) const {
    const u32 size = group_.size, cell_packs = plan_.staged.cell_packs;
    run_ring(group_, launch, plan_, [&](const Channel& channel, u32 round, u32 hop) {
      const u32 owner = rank_before(group_, hop + 1);
      const Pack* const arrived = channel.slot_of(rank_before(group_, 1));
      const Piece own(call_.input, plan_.sent[owner], round, cell_packs);
      const Piece result(call_.output, plan_.received[owner], round, cell_packs);
      if (hop >= size) {
        if (hop < plan_.hops) pass_on(arrived, channel.own_slot(), own.packs());
        result.copy_from(arrived);
        return;
      }
#pragma unroll 1
      for (u32 index = threadIdx.x; index < own.packs(); index += kThreads) {
        Sum sum = {};
        if (hop > 0) sum.resume(arrived + index, cell_packs);
        sum.accumulate(own.load(index), hop == 0);
        if (hop + 1 < size) {
          sum.suspend(channel.own_slot() + index, cell_packs);
        } else {
          const Pack pack = channel.own_slot()[index] = sum.finish(plan_.divisor);
          if (index < result.packs()) result.store(index, pack);
        }
      }
    });
  }

 private:
  __device__ __forceinline__ Pack reduce_slowly(Pack own, const Round& round, u32 index) const {
    Sum sum = {};
#pragma unroll 1
    for (u32 rank = 0; rank < group_.size; ++rank) {
      sum.accumulate(rank == group_.rank ? own : load_relaxed(round.from(rank) + index), rank == 0);
    }
    return sum.finish(plan_.divisor);
  }

  const GroupParams& group_;
  const KernelCall& call_;
  const KernelPlan& plan_;
  Piece own_;
  Piece result_;
};

template <class Format, Reduction kReduction>
__device__ __forceinline__ void reduce_dense(const GroupParams& group, const Launch& launch,
                                             const DenseCall& call) {
  run_dense(group, launch, call, [&](u32 index, const u64(&words)[kLinesInFlight]) {
    Accumulator<Format, kReduction, u64> sum = {};
#pragma unroll
    for (u32 rank = 0; rank < kLinesInFlight; ++rank) {
      if (rank < group.size) sum.accumulate(words[rank], rank == 0);
    }
    if (call.sources) call.output[index] = sum.finish(call.divisor);
  });
}

}  // namespace elastic

using namespace elastic;

#define ELASTIC_REDUCE_DENSE(name, Format, kReduction)                   \
  ELASTIC_KERNEL(name##_dense, const __grid_constant__ DenseCall call) { \
    reduce_dense<Format, kReduction>(group, launch, call);               \
  }

#define ELASTIC_REDUCE(name, Format, kReduction)                                                  \
  ELASTIC_KERNEL(name##_ll, const __grid_constant__ KernelCall call) {                            \
    prefetch<4>(group, launch, call);                                                             \
    run_kernel(group, launch, [&](PeerHeaders& peer_headers) {                                    \
      Reducer<Format, kReduction>(group, call).ll(launch, peer_headers, 0, true);                 \
    });                                                                                           \
  }                                                                                               \
  ELASTIC_REDUCE_DENSE(name, Format, kReduction)                                                  \
  ELASTIC_KERNEL(name##_batch, const __grid_constant__ Batch batch) {                             \
    run_kernel(group, launch, [&](PeerHeaders& peer_headers) {                                    \
      run_batch(batch, [&](const KernelCall& call, u32 position) {                                \
        Reducer<Format, kReduction>(group, call).ll(launch, peer_headers, position, false);       \
      });                                                                                         \
    });                                                                                           \
  }                                                                                               \
  ELASTIC_KERNEL(name##_phases, const __grid_constant__ KernelCall call,                          \
                 const __grid_constant__ ZeroCopyBuffers zero_copy) {                             \
    run_phases(group, launch, call, zero_copy, Reducer<Format, kReduction>(group, call));         \
  }                                                                                               \
  ELASTIC_KERNEL(name##_bulk, const __grid_constant__ KernelCall call,                            \
                 const __grid_constant__ ZeroCopyBuffers zero_copy) {                             \
    run_phases(group, launch, call, zero_copy, Reducer<Format, kReduction, InBulk>(group, call)); \
  }                                                                                               \
  ELASTIC_KERNEL(name##_round, const __grid_constant__ RoundCall call,                            \
                 const __grid_constant__ ZeroCopyBuffers zero_copy) {                             \
    prefetch(group, launch, call, zero_copy);                                                     \
    run_kernel(group, launch, [&](PeerHeaders& peer_headers) {                                    \
      OneRound<Format, kReduction>(group, launch, call, zero_copy, peer_headers).run();           \
    });                                                                                           \
  }                                                                                               \
  ELASTIC_KERNEL(name##_ring, const __grid_constant__ KernelCall call) {                          \
    Reducer<Format, kReduction>(group, call).ring(launch);                                        \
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
ELASTIC_REDUCE_DENSE(elastic_comm_sum_ScaledBfloat16, ScaledBfloat16, kSum)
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
