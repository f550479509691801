// Reduces the ranks' pieces pack by pack, in rank order.
#pragma once

#include "elements.cuh"
#include "phases.cuh"

namespace elastic {

// Returns where each rank's piece is. Each warp computes that once, with a thread for each rank.
__device__ __forceinline__ const Pack* const* sources_of(const GroupParams& group,
                                                         const Round& round, const Pack* own) {
  __shared__ alignas(16) const Pack* sources[kWarps][kRanksMax];
  const u32 warp = threadIdx.x / kWarpThreads, rank = threadIdx.x % kWarpThreads;
  __syncwarp();
  if (rank < group.size) sources[warp][rank] = rank == group.rank ? own : round.from(rank);
  __syncwarp();
  return sources[warp];
}

struct Summands {
  const Pack* const* sources;
  u32 ranks;
  int packs;
  u32 divisor;
};

// A thread has kPacks of each of kRanks ranks in flight, in a group of at most kSizeMax.
template <class Sum, u32 kRanks, u32 kPacks, u32 kSizeMax, class Load, class Store>
__device__ __forceinline__ void reduce_in_tiles(Summands all, Load load, Store store) {
  constexpr int kApart = kThreads;
#pragma unroll 1
  for (int start = threadIdx.x; start < all.packs; start += kPacks * kApart) {
    const int left = all.packs - start;
    Sum sums[kPacks] = {};
    u32 first = 0;
#pragma unroll 1
    do {
      Pack held[kRanks][kPacks] = {};
#pragma unroll
      for (u32 k = 0; k < kRanks; ++k) {
        const Pack* const from = in_register(all.sources[first + k] + start);
#pragma unroll
        for (int p = 0; p < kPacks; ++p) {
          const bool exists = (k == 0 || first + k < all.ranks) && (p == 0 || p * kApart < left);
          if (exists) held[k][p] = load(from + p * kApart);
        }
      }
#pragma unroll
      for (u32 k = 0; k < kRanks; ++k) {
        if (k > 0 && first + k >= all.ranks) break;
#pragma unroll
        for (u32 p = 0; p < kPacks; ++p) sums[p].accumulate(held[k][p], k == 0 && first == 0);
      }
      first += kRanks;
    } while (kSizeMax > kRanks && first < all.ranks);
    if (Sum::must_divide(all.divisor)) {
#pragma unroll
      for (u32 p = 0; p < kPacks; ++p) sums[p].divide(all.divisor);
    }
#pragma unroll
    for (int p = 0; p < kPacks; ++p) {
      if (p > 0 && p * kApart >= left) break;
      store(start + p * kApart, sums[p].rounded());
    }
  }
}

// Calls store(index, pack) with each result.
template <class Format, Reduction kReduction, u32 kSizeMax, class Load, class Store>
__device__ __forceinline__ void reduce_packs(Summands all, Load load, Store store) {
  using Sum = Accumulator<Format, kReduction>;
  if constexpr (sizeof(typename Format::Item) == 1) {
    // The sums of one-byte types fill the registers, and each copy of their code takes seconds to
    // compile.
    reduce_in_tiles<Sum, 4, 1, kSizeMax>(all, load, store);
  } else if (all.ranks <= 2) {
    reduce_in_tiles<Sum, 2, kInFlight / 2, 2>(all, load, store);
  } else if (all.ranks <= 4) {
    reduce_in_tiles<Sum, 4, kInFlight / 4, 4>(all, load, store);
  } else if (kSizeMax <= kInFlight || all.ranks <= kInFlight) {
    reduce_in_tiles<Sum, kInFlight, 1, kInFlight>(all, load, store);
  } else {
    reduce_in_tiles<Sum, kInFlight, 1, kSizeMax>(all, load, store);
  }
}

// As above, by a mover. Zero-copy inputs are `streaming`: they are read once, and should not push
// results out of L2.
template <class Format, Reduction kReduction, class Store>
__device__ __forceinline__ void reduce_by(ByLoads&, Summands all, bool streaming, Store store) {
  const auto load = [&](const Pack* from) {
    return streaming ? InArray::load(from) : InSlot::load(from);
  };
  reduce_packs<Format, kReduction, kRanksMax>(all, load, store);
}

#ifdef ELASTIC_HAS_TMA
template <class Format, Reduction kReduction, class Store>
__device__ __forceinline__ void reduce_by(InBulk& mover, Summands all, bool streaming,
                                          Store store) {
  const u32 row_packs = kBulkPacks / kWarpThreads / all.ranks * kWarpThreads;
  for_each_batch(Team{}, all.packs, row_packs, [&](u32 start, u32 packs) {
    const Pack* const rows = mover.load_rows(all.sources, all.ranks, start, packs, streaming);
#pragma unroll 1
    for (u32 index = threadIdx.x % kWarpThreads; index < packs; index += kWarpThreads) {
      Accumulator<Format, kReduction> sum = {};
      sum.accumulate(rows[index], true);
#pragma unroll 2
      for (u32 rank = 1; rank < all.ranks; ++rank)
        sum.accumulate(rows[rank * packs + index], false);
      store(start + index, sum.finish(all.divisor));
    }
  });
}
#endif

}  // namespace elastic
