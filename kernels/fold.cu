// Reduces rows that lie in this GPU's memory, for what NCCL can move but not compute.

#include "elements.cuh"

using namespace elastic;

// As in elastic_comm/nccl/recipes.py. The target may be the first row.
struct Fold {
  u64 source, target, elements, rows, dtype, reduction, divisor;
};

template <class Format>
__device__ void fold_as(const Fold& fold) {
  const auto* const source = reinterpret_cast<const typename Format::Item*>(fold.source);
  auto* const target = reinterpret_cast<typename Format::Item*>(fold.target);
  const u64 threads = u64{gridDim.x} * blockDim.x;
  for (u64 i = u64{blockIdx.x} * blockDim.x + threadIdx.x; i < fold.elements; i += threads) {
    auto total = Format::widen(source[i]);
    for (u64 row = 1; row < fold.rows; ++row) {
      const auto value = Format::widen(source[row * fold.elements + i]);
      total = fold.reduction == kSum    ? Format::sum(total, value)
              : fold.reduction == kProd ? Format::product(total, value)
              : fold.reduction == kMin  ? Format::least(total, value)
                                        : Format::greatest(total, value);
    }
    target[i] = Format::narrow(fold.divisor == 1 ? total : Format::divide(total, fold.divisor));
  }
}

template <class... Formats>
__device__ void fold_as_one_of(const Fold& fold) {
  u64 code = 0;
  ((fold.dtype == code++ ? fold_as<Formats>(fold) : void()), ...);
}

// The formats are in the order of TYPE_NAMES in elastic_comm/calls.py.
extern "C" __global__ void elastic_comm_fold_rows(Fold fold) {
  fold_as_one_of<Bool, Int8, Uint8, Int16, Uint16, Int32, Uint32, Int64, Uint64, Float16, Bfloat16,
                 Float32, Float64, Float8E4M3, Float8E5M2>(fold);
}
