// Computes the checksum of engine/reduce/checksum.h over memory of this GPU.

#include "memory.cuh"

using namespace elastic;

namespace {

constexpr u64 kIndexFactor = 0x9e3779b97f4a7c15, kMixFactor = 0xd6e8feb86659fd93;

__device__ u64 hash(u64 word, u64 index) {
  u64 x = word + index * kIndexFactor;
  x = (x ^ x >> 32) * kMixFactor;
  return x ^ x >> 29;
}

}  // namespace

// Adds the checksum of `data` to `total`. Blocks must be whole warps.
extern "C" __global__ void elastic_comm_checksum_add(const unsigned char* __restrict__ data,
                                                     u64 bytes, u64 first_index, u64* total) {
  const u64 threads = u64{gridDim.x} * blockDim.x;
  const u64 thread = u64{blockIdx.x} * blockDim.x + threadIdx.x;
  const u64 pairs = reinterpret_cast<u64>(data) % 16 ? 0 : bytes / 16;
  u64 sum = 0;
#pragma unroll 4
  for (u64 i = thread; i < pairs; i += threads) {
    const ulonglong2 pair = reinterpret_cast<const ulonglong2*>(data)[i];
    sum += hash(pair.x, first_index + 2 * i) + hash(pair.y, first_index + 2 * i + 1);
  }
  // The tail, or all of an array that is not aligned.
  for (u64 i = 2 * pairs + thread; 8 * i < bytes; i += threads) {
    u64 word = 0;
    for (u64 k = 0; k < 8 && 8 * i + k < bytes; ++k) word |= u64{data[8 * i + k]} << 8 * k;
    sum += hash(word, first_index + i);
  }
  for (int distance = 16; distance; distance /= 2) sum += __shfl_down_sync(~0u, sum, distance);
  if (threadIdx.x % 32 == 0 && sum) atomicAdd(total, sum);
}
