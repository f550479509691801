// The arithmetic that NCCL lacks, on arrays in this GPU's memory.

#include "elements.cuh"

using namespace elastic;

// Mirrored in elastic_comm/cuda/nccl/plans.py. The target may be the first row.
struct LocalReduce {
  u64 source, target, elements, rows, dtype, reduction, divisor;
};

template <class Format>
__device__ void reduce_as(const LocalReduce& call) {
  const auto* const source = reinterpret_cast<const typename Format::Item*>(call.source);
  auto* const target = reinterpret_cast<typename Format::Item*>(call.target);
  const u64 threads = u64{gridDim.x} * blockDim.x;
  for (u64 i = u64{blockIdx.x} * blockDim.x + threadIdx.x; i < call.elements; i += threads) {
    auto total = Format::widen(source[i]);
    for (u64 row = 1; row < call.rows; ++row) {
      const auto value = Format::widen(source[row * call.elements + i]);
      total = call.reduction == kSum    ? Format::sum(total, value)
              : call.reduction == kProd ? Format::product(total, value)
              : call.reduction == kMin  ? Format::least(total, value)
                                        : Format::greatest(total, value);
    }
    target[i] = Format::narrow(call.divisor == 1 ? total : Format::divide(total, call.divisor));
  }
}

template <class... Formats>
__device__ void reduce_as_one_of(const LocalReduce& call) {
  u64 code = 0;
  ((call.dtype == code++ ? reduce_as<Formats>(call) : void()), ...);
}

// Mirrored in elastic_comm/cuda/nccl/plans.py. NCCL sums an average of fp16 or bf16 in fp32, and
// the two kernels below convert before and after that.
struct Conversion {
  u64 source, target, elements, is_bfloat16, divisor;
};

template <class From, class To, class Convert>
__device__ void convert_each(const Conversion& all, Convert convert) {
  const u64 threads = u64{gridDim.x} * blockDim.x;
  for (u64 i = u64{blockIdx.x} * blockDim.x + threadIdx.x; i < all.elements; i += threads) {
    reinterpret_cast<To*>(all.target)[i] = convert(reinterpret_cast<const From*>(all.source)[i]);
  }
}

extern "C" __global__ void elastic_comm_local_widen(Conversion all) {
  convert_each<u16, float>(all, [&](u16 item) {
    return all.is_bfloat16 ? ScaledBfloat16::widen(item) : Float16::widen(item);
  });
}

extern "C" __global__ void elastic_comm_local_average(Conversion all) {
  convert_each<float, u16>(all, [&](float sum) {
    return all.is_bfloat16 ? ScaledBfloat16::narrow(ScaledBfloat16::divide(sum, all.divisor))
                           : Float16::narrow(Float16::divide(sum, all.divisor));
  });
}

// The formats are in the order of TYPE_NAMES in elastic_comm/core/calls.py.
extern "C" __global__ void elastic_comm_local_reduce(LocalReduce call) {
  reduce_as_one_of<Bool, Int8, Uint8, Int16, Uint16, Int32, Uint32, Int64, Uint64, Float16,
                   Bfloat16, Float32, Float64, Float8E4M3, Float8E5M2>(call);
}
