// Moves pieces of the caller's arrays, of any layout and alignment, into and out of slots.
#pragma once

#include "abi.cuh"

namespace elastic {

constexpr u32 kWarpThreads = 32;
[[maybe_unused]] constexpr u32 kWholeWarp = ~0u;
// Loads in flight for each thread. A multiprocessor needs about 64 KiB in flight to keep up with
// its memory.
constexpr u32 kInFlight = 8;

constexpr u32 kWarps = kThreads / kWarpThreads;

// Warps that share one copy.
struct Team {
  u32 warp = threadIdx.x / kWarpThreads;
  u32 warps = kWarps;

  // This thread's first pack, if it takes `count` at a time. Its packs are a warp's width apart, so
  // that one address serves them all.
  __device__ u32 first(u32 count = 1) const {
    return warp * count * kWarpThreads + threadIdx.x % kWarpThreads;
  }

  __device__ u32 stride(u32 count = 1) const { return warps * count * kWarpThreads; }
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

// The slow path, for a pack that is short, unaligned or non-contiguous.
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

// Arrays are touched once, so their accesses are marked as streaming, which leaves L2 to the slots.
struct InArray {
  static constexpr bool kIsStreaming = true;
  static __device__ Pack load(const Pack* from) { return __ldcs(from); }
  static __device__ void store(Pack* to, Pack pack) { __stcs(to, pack); }
};

// Accesses to the data that one rank writes for the others.
struct InSlot {
  static constexpr bool kIsStreaming = false;
  static __device__ Pack load(const Pack* from) { return load_relaxed(from); }
  static __device__ void store(Pack* to, Pack pack) { *to = pack; }
};

// Several loads are in flight before the first is needed.
template <class Source, class Target>
__device__ __forceinline__ void copy(Team team, const Pack* from, Pack* to, u32 packs) {
  const u32 first = team.first(kInFlight), stride = team.stride(kInFlight);
  from = in_register(from + first), to = in_register(to + first);
#pragma unroll 1
  for (int left = packs - first; left > 0; left -= stride, from += stride, to += stride) {
    Pack held[kInFlight] = {};
#pragma unroll
    for (int k = 0; k < kInFlight; ++k) {
      if (k * int{kWarpThreads} < left) held[k] = Source::load(from + k * kWarpThreads);
    }
#pragma unroll
    for (int k = 0; k < kInFlight; ++k) {
      if (k * int{kWarpThreads} < left) Target::store(to + k * kWarpThreads, held[k]);
    }
  }
}

// A mover copies whole, aligned packs. This one holds them in registers, and bulk.cuh has another.
struct ByLoads {
  static constexpr bool kIsBulk = false;

  template <class Source, class Target>
  __device__ __forceinline__ void copy(Team team, const Pack* from, Pack* to, u32 packs) {
    elastic::copy<Source, Target>(team, from, to, packs);
  }

  // Makes this thread's copies count as its own writes, for a later release.
  __device__ void finish() {}
};

// How many packs of a part come before this block's piece of a round.
__device__ __forceinline__ u64 piece_start(u32 round, u32 cell_packs) {
  return u64{round * gridDim.x + blockIdx.x} * cell_packs;
}

// What this block handles of a part in one round. It is empty once the part is used up.
class Piece {
 public:
  __device__ explicit Piece(const Array& array) : array_(array) {}

  __device__ Piece(const Array& array, Part part, u32 round, u32 cell_packs) : array_(array) {
    seek(part, round, cell_packs);
  }

  __device__ __forceinline__ void seek(Part part, u32 round, u32 cell_packs) {
    const u64 start = piece_start(round, cell_packs) * kPackBytes;
    address_ = in_register(reinterpret_cast<u64>(array_.base) + part.offset + start);
    left_ = part.bytes - start;
    cell_bytes_ = cell_packs * kPackBytes;
    is_dense_ = array_.axes == 0 && address_ % kPackBytes == 0;
    measure();
  }

  // Moves on to the next round.
  __device__ __forceinline__ void advance() {
    const u32 stride = gridDim.x * cell_bytes_;
    address_ += stride, left_ -= stride;
    measure();
  }

  __device__ u32 packs() const { return (bytes_ + kPackBytes - 1) / kPackBytes; }

  // How many leading packs take one 16-byte access each.
  __device__ u32 dense_packs() const { return is_dense_ ? bytes_ / kPackBytes : 0; }

  __device__ Pack* start_address() const { return in_register(reinterpret_cast<Pack*>(address_)); }

  __device__ Pack load(u32 index) const {
    return index < dense_packs() ? __ldcs(start_address() + index) : load_slowly(index);
  }

  __device__ void store(u32 index, Pack pack) const {
    if (index < dense_packs()) {
      __stcs(start_address() + index, pack);
    } else {
      store_slowly(index, pack);
    }
  }

  template <class Mover = ByLoads>
  __device__ __forceinline__ void copy_to(Pack* cell, Team team = {}, Mover&& mover = {}) const {
    mover.template copy<InArray, InSlot>(team, start_address(), cell, dense_packs());
    if (!rarely(dense_packs() < packs())) return;
#pragma unroll 1
    for (u32 index = dense_packs() + team.first(); index < packs(); index += team.stride()) {
      cell[index] = load_slowly(index);
    }
  }

  template <class Mover = ByLoads>
  __device__ __forceinline__ void copy_from(const Pack* cell, Team team = {},
                                            Mover&& mover = {}) const {
    mover.template copy<InSlot, InArray>(team, cell, start_address(), dense_packs());
    if (!rarely(dense_packs() < packs())) return;
#pragma unroll 1
    for (u32 index = dense_packs() + team.first(); index < packs(); index += team.stride()) {
      store_slowly(index, load_relaxed(cell + index));
    }
  }

  // The two pieces are equally long.
  template <class Mover>
  __device__ __forceinline__ void copy_from(const Piece& other, Team team, Mover& mover) const {
    const u32 dense = min(dense_packs(), other.dense_packs());
    mover.template copy<InArray, InArray>(team, other.start_address(), start_address(), dense);
#pragma unroll 1
    for (u32 index = dense + team.first(); index < packs(); index += team.stride()) {
      store(index, other.load(index));
    }
  }

 private:
  __device__ void measure() {
    bytes_ = in_register(static_cast<u32>(min(max(left_, i64{0}), i64{cell_bytes_})));
  }

  __device__ u64 offset_of(u32 index) const {
    return address_ - reinterpret_cast<u64>(array_.base) + index * kPackBytes;
  }

  __device__ u32 bytes_of(u32 index) const { return min(bytes_ - index * kPackBytes, kPackBytes); }

  __device__ Pack load_slowly(u32 index) const {
    return load_items(array_, offset_of(index), bytes_of(index));
  }

  __device__ void store_slowly(u32 index, Pack pack) const {
    store_items(array_, offset_of(index), bytes_of(index), pack);
  }

  const Array& array_;
  u64 address_ = 0;  // As if the array were contiguous.
  i64 left_ = 0;     // Bytes from there to the part's end.
  u32 cell_bytes_ = 0;
  u32 bytes_ = 0;
  bool is_dense_ = false;
};

__device__ __forceinline__ u32 rank_at(Ranks ranks, u32 index, u32 group_size) {
  const u32 rank = ranks.first + index;
  return rank < group_size ? rank : rank - group_size;
}

__device__ __forceinline__ bool contains(Ranks ranks, u32 rank, u32 group_size) {
  return rank + (rank < ranks.first ? group_size : 0) - ranks.first < ranks.count;
}

// Says for which of several ranks a warp copies. Each rank has a team, so that all links are busy
// at once. The number of teams is rounded up to a power of two, which saves a division.
struct PeerTeam {
  __device__ PeerTeam(Ranks ranks, u32 group_size) {
    const u32 shift = 32 - __clz(max(ranks.count, 1u) - 1), warp = threadIdx.x / kWarpThreads;
    const u32 index = warp & ((1 << shift) - 1);
    exists = index < ranks.count;
    rank = exists ? rank_at(ranks, index, group_size) : 0;
    team = {warp >> shift, kWarps >> shift};
  }

  bool exists;
  u32 rank;
  Team team;
};

// A PeerTeam together with its rank's piece.
struct PeerPiece : PeerTeam {
  __device__ PeerPiece(const Array& array, Ranks ranks, u32 group_size)
      : PeerTeam(ranks, group_size), piece(array) {}

  __device__ __forceinline__ void seek(const Part* parts, u32 round, u32 cell_packs) {
    piece.seek(exists ? parts[rank] : Part{}, round, cell_packs);
  }

  Piece piece;
};

// The first read of each cache line of parameters goes to memory. Here each warp reads kLines of
// them, so that these reads overlap each other and the end of the previous kernel.
template <u32 kLines = 1, class... Parameters>
__device__ __forceinline__ void prefetch(const Parameters&... parameters) {
  constexpr u32 kLineWords = 16;
  __shared__ u32 sink[kWarps];
  const u32 warp = threadIdx.x / kWarpThreads;
  const auto words_of = [&](const void* parameter, u32 bytes) {
    u32 any = 0;
#pragma unroll
    for (u32 k = 0; k < kLines; ++k) {
      const u32 word = min((warp * kLines + k) * kLineWords, bytes / 4 - 1);
      if (k * kLineWords < bytes / 4) any |= static_cast<const u32*>(parameter)[word];
    }
    return any;
  };
  const u32 any = (words_of(&parameters, sizeof parameters) | ...);
  if (threadIdx.x % kWarpThreads == 0) store_relaxed(&sink[warp], any);
}

}  // namespace elastic
