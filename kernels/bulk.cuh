// The mover of the bulk kernels, which serve large calls over links. It copies by TMA. Each warp
// has a buffer in shared memory, which holds three times as much as its registers can. That keeps a
// link full from few multiprocessors.
#pragma once

#include "pieces.cuh"

namespace elastic {

#ifdef ELASTIC_HAS_TMA

// Gives each warp of a team an equal range of the packs, and calls batch(start, packs) for each
// `packs_max` of its own.
template <class Batch>
__device__ __forceinline__ void for_each_batch(Team team, u32 packs, u32 packs_max, Batch batch) {
  const u32 range = (packs + team.stride() - 1) / team.stride() * kWarpThreads;
  const u32 end = min((team.warp + 1) * range, packs);
#pragma unroll 1
  for (u32 start = team.warp * range; start < end; start += packs_max) {
    batch(start, min(end - start, packs_max));
  }
}

// Whole warps call its methods, and the first thread of each starts the copies.
class InBulk {
 public:
  static constexpr bool kIsBulk = true;

  __device__ InBulk() {
    if (is_first()) bulk_prepare(arrivals());
    __syncwarp();
  }

  template <class Source, class Target>
  __device__ __forceinline__ void copy(Team team, const Pack* from, Pack* to, u32 packs) {
    for_each_batch(team, packs, kBulkPacks, [&](u32 start, u32 count) {
      const Pack* const loaded = load_rows(&from, 1, start, count, Source::kIsStreaming);
      if (is_first()) bulk_store(to + start, loaded, count, Target::kIsStreaming);
    });
  }

  // Returns a row of `packs` from each source. They are valid until the warp's next call.
  __device__ __forceinline__ const Pack* load_rows(const Pack* const* sources, u32 rows, u32 start,
                                                   u32 packs, bool is_streaming) {
    extern __shared__ __align__(128) Pack buffers[];
    Pack* const buffer = buffers + threadIdx.x / kWarpThreads * kBulkPacks;
    __syncwarp();
    if (is_first()) {
      bulk_await_buffers();
      // The loads must come after the acquire of the peers' flags.
      fence_bulk();
      bulk_expect(arrivals(), rows * packs);
#pragma unroll 1
      for (u32 row = 0; row < rows; ++row) {
        bulk_load(buffer + row * packs, sources[row] + start, packs, arrivals(), is_streaming);
      }
    }
    // This waits for memory alone, as a load does, and so needs no deadline.
    while (!bulk_has_arrived(arrivals(), batches_)) {
    }
    ++batches_;
    return buffer;
  }

  __device__ __forceinline__ void finish() {
    if (!is_first()) return;
    bulk_await_stores();
    fence_bulk();
  }

 private:
  static __device__ bool is_first() { return threadIdx.x % kWarpThreads == 0; }

  static __device__ u64* arrivals() {
    __shared__ u64 by_warp[kWarps];
    return by_warp + threadIdx.x / kWarpThreads;
  }

  u32 batches_ = 0;
};

#else
struct InBulk : ByLoads {
  static constexpr bool kIsBulk = true;
};
#endif

}  // namespace elastic
