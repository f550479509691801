// Finds an array's largest magnitude, in the same pass that multiplies it by a factor.

#include "elements.cuh"

using namespace elastic;

namespace {

// As in elastic_comm/cuda/device/peak.py.
struct PeakCall {
  void* array;
  u64 length;
  double factor;  // With 1, nothing is written.
  u64* peak;      // The bits of a double.
};

// In flight for each thread. One alone does not keep up with the memory.
constexpr u32 kLoads = 4;

// The bits of magnitudes sort as they do, with NaN above infinity.
__device__ u32 magnitude(float value) { return bit_cast<u32>(value) & (~0u >> 1); }
__device__ u64 magnitude(double value) { return bit_cast<u64>(value) & (~u64{0} >> 1); }

template <class Format>
__device__ void find_peak(const PeakCall& call) {
  using Item = typename Format::Item;
  using Value = typename Format::Value;
  constexpr u32 kItems = kPackBytes / sizeof(Item);
  struct alignas(kPackBytes) Items {
    Item at[kItems];
  };
  const bool scales = call.factor != 1;
  const Value factor = call.factor;
  auto most = magnitude(Value{0});
  const auto visit = [&](Item& item) {
    if (scales) item = Format::narrow(Format::product(Format::widen(item), factor));
    most = max(most, magnitude(Format::widen(item)));
  };

  const u64 first = u64{blockIdx.x} * blockDim.x + threadIdx.x, all = u64{gridDim.x} * blockDim.x;
  const u64 packs = reinterpret_cast<u64>(call.array) % kPackBytes ? 0 : call.length / kItems;
  Items* const array = static_cast<Items*>(call.array);
  for (u64 start = first; start < packs; start += kLoads * all) {
    Items held[kLoads] = {};
#pragma unroll
    for (u32 k = 0; k < kLoads; ++k) {
      if (start + k * all < packs) held[k] = array[start + k * all];
    }
#pragma unroll
    for (u32 k = 0; k < kLoads; ++k) {
      if (start + k * all >= packs) break;
#pragma unroll
      for (Item& item : held[k].at) visit(item);
      if (scales) array[start + k * all] = held[k];
    }
  }
  // The tail, or all of an array that is not aligned.
  for (u64 i = packs * kItems + first; i < call.length; i += all) {
    visit(static_cast<Item*>(call.array)[i]);
  }

  for (int distance = 16; distance; distance /= 2) {
    most = max(most, __shfl_down_sync(~0u, most, distance));
  }
  // Few warps have a new peak, so most are spared the atomic.
  const u64 found = magnitude(static_cast<double>(bit_cast<Value>(most)));
  if (threadIdx.x % 32 == 0 && found > *call.peak) atomicMax(call.peak, found);
}

}  // namespace

// Each raises `peak`, and takes blocks of whole warps.
#define ELASTIC_PEAK(name, Format)                                           \
  extern "C" __global__ void elastic_comm_peak_##name(const PeakCall call) { \
    find_peak<Format>(call);                                                 \
  }
ELASTIC_PEAK(float16, Float16)
ELASTIC_PEAK(bfloat16, Bfloat16)
ELASTIC_PEAK(float32, Float32)
ELASTIC_PEAK(float64, Float64)
