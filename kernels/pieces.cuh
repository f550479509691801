// Moves pieces of the caller's arrays, of any layout and alignment, into and out of slots.
#pragma once

#include "abi.cuh"

namespace elastic {

constexpr u32 kWarpThreads = 32;
// Loads of a thread. A multiprocessor needs about 64 KiB under way to keep up with its memory.
constexpr u32 kInFlight = 8;

// Threads that share one copy.
struct Team {
  u32 member;
  u32 size;
};

__device__ __forceinline__ u8* address_of(const Array& array, u64 offset) {
  if (array.axes == 0) return array.base + offset;
  u8* address = array.base;
#pragma unroll 1
  for (u32 axis = 0; axis < array.axes; ++axis) {
    address += static_cast<i64>(offset % array.shape[axis]) * array.strides[axis];
    offset /= array.shape[axis];
  }
  return address;
}

// The slow way, for a pack that is short, unaligned or scattered.
__device__ __forceinline__ Pack load_items(const Array& array, u64 offset, u32 bytes) {
  Pack pack = {};
#pragma unroll 1
  for (u32 at = 0; at < bytes; at += array.item_bytes) {
    const u8* const from = address_of(array, offset + at);
    const u64 item = array.item_bytes == 8   ? *reinterpret_cast<const u64*>(from)
                     : array.item_bytes == 4 ? *reinterpret_cast<const u32*>(from)
                     : array.item_bytes == 2 ? *reinterpret_cast<const u16*>(from)
                                             : *from;
    if (at < 8) {
      pack.x |= item << 8 * at;
    } else {
      pack.y |= item << 8 * (at - 8);
    }
  }
  return pack;
}

__device__ __forceinline__ void store_items(const Array& array, u64 offset, u32 bytes, Pack pack) {
#pragma unroll 1
  for (u32 at = 0; at < bytes; at += array.item_bytes) {
    u8* const to = address_of(array, offset + at);
    const u64 item = (at < 8 ? pack.x : pack.y) >> 8 * (at % 8);
    if (array.item_bytes == 8) {
      *reinterpret_cast<u64*>(to) = item;
    } else if (array.item_bytes == 4) {
      *reinterpret_cast<u32*>(to) = static_cast<u32>(item);
    } else if (array.item_bytes == 2) {
      *reinterpret_cast<u16*>(to) = static_cast<u16>(item);
    } else {
      *to = static_cast<u8>(item);
    }
  }
}

// Several loads are in flight before the first is needed.
template <class Load, class Store>
__device__ __forceinline__ void copy(Team team, u32 packs, Load load, Store store) {
#pragma unroll 1
  for (u32 first = team.member; first < packs; first += kInFlight * team.size) {
    Pack held[kInFlight] = {};
#pragma unroll
    for (u32 k = 0; k < kInFlight; ++k) {
      if (first + k * team.size < packs) held[k] = load(first + k * team.size);
    }
#pragma unroll
    for (u32 k = 0; k < kInFlight; ++k) {
      if (first + k * team.size < packs) store(first + k * team.size, held[k]);
    }
  }
}

// How many packs of a part come before this block's piece of a round.
__device__ __forceinline__ u64 piece_start(u32 round, u32 cell_packs) {
  return (u64{round} * gridDim.x + blockIdx.x) * cell_packs;
}

// What this block handles of a part in one round. It is empty once the part is used up.
//
// Arrays are touched once, so their accesses are marked as streaming, which leaves L2 to the slots.
class Piece {
 public:
  __device__ Piece(const Array& array, Part part, u32 round, u32 cell_packs) : array_(array) {
    const u64 cell_bytes = cell_packs * kPackBytes;
    const u64 start = min(piece_start(round, cell_packs) * kPackBytes, part.bytes);
    offset_ = part.offset + start;
    bytes_ = static_cast<u32>(min(part.bytes - start, cell_bytes));
    const bool dense = array.axes == 0 && reinterpret_cast<u64>(start_address()) % kPackBytes == 0;
    dense_packs_ = dense ? bytes_ / kPackBytes : 0;
  }

  __device__ u32 packs() const { return (bytes_ + kPackBytes - 1) / kPackBytes; }

  __device__ u32 dense_packs() const { return dense_packs_; }

  __device__ Pack* start_address() const { return reinterpret_cast<Pack*>(array_.base + offset_); }

  __device__ Pack load(u32 index) const {
    return index < dense_packs_ ? __ldcs(start_address() + index) : load_slowly(index);
  }

  __device__ void store(u32 index, Pack pack) const {
    if (index < dense_packs_) {
      __stcs(start_address() + index, pack);
    } else {
      store_slowly(index, pack);
    }
  }

  __device__ __forceinline__ void copy_to(Pack* cell, Team team) const {
    copy(
        team, dense_packs_, [&](u32 index) { return __ldcs(start_address() + index); },
        [&](u32 index, Pack pack) { cell[index] = pack; });
#pragma unroll 1
    for (u32 index = dense_packs_ + team.member; index < packs(); index += team.size) {
      cell[index] = load_slowly(index);
    }
  }

  __device__ __forceinline__ void copy_from(const Pack* cell, Team team) const {
    copy(
        team, dense_packs_, [&](u32 index) { return load_relaxed(cell + index); },
        [&](u32 index, Pack pack) { __stcs(start_address() + index, pack); });
#pragma unroll 1
    for (u32 index = dense_packs_ + team.member; index < packs(); index += team.size) {
      store_slowly(index, load_relaxed(cell + index));
    }
  }

 private:
  __device__ u32 bytes_of(u32 index) const { return min(bytes_ - index * kPackBytes, kPackBytes); }

  __device__ Pack load_slowly(u32 index) const {
    return load_items(array_, offset_ + index * kPackBytes, bytes_of(index));
  }

  __device__ void store_slowly(u32 index, Pack pack) const {
    store_items(array_, offset_ + index * kPackBytes, bytes_of(index), pack);
  }

  const Array& array_;
  u64 offset_;
  u32 bytes_;
  u32 dense_packs_;  // How many leading packs take one 16-byte access each.
};

__device__ __forceinline__ u32 rank_at(Ranks ranks, u32 index, u32 group_size) {
  const u32 rank = ranks.first + index;
  return rank < group_size ? rank : rank - group_size;
}

__device__ __forceinline__ bool contains(Ranks ranks, u32 rank, u32 group_size) {
  return rank + (rank < ranks.first ? group_size : 0) - ranks.first < ranks.count;
}

// Gives each of the ranks a team of whole warps, so that all links are busy at once.
template <class Body>
__device__ __forceinline__ void for_each_rank(Ranks ranks, u32 group_size, Body body) {
  if (ranks.count == 0) return;
  const u32 team_size = kThreads / kWarpThreads / ranks.count * kWarpThreads;
  const u32 team = threadIdx.x / team_size;
  if (team >= ranks.count) return;
  body(rank_at(ranks, team, group_size), Team{threadIdx.x % team_size, team_size});
}

}  // namespace elastic
