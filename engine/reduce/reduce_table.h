// What reduce() needs from the file of each instruction set.
#pragma once

// reduce/reduce_kernels.h can include no standard header itself, so what it needs is here.
#include <type_traits>

#include "reduce/reduce.h"

namespace elastic::simd {

struct Operands {
  std::byte* target;
  const std::byte* const* sources;
  size_t source_count;
  size_t elements;
  uint32_t divisor;
  // For average(): each source is multiplied by its factor, and the sum divided by `denominator`.
  const float* factors = nullptr;
  float denominator = 1;
  // Partial averages that were rounded up may add up to a little more than the type holds.
  bool clamps = false;
};

// Reduces as many whole vectors as fit from element `first` on. Returns the first element left.
using Kernel = size_t (*)(const Operands& operands, size_t first);

struct KernelTable {
  size_t vector_bytes;
  Kernel kernels[15][5];  // By DType and Reduction. Only narrow floats have one for kAvg.
};

extern const KernelTable kScalar;
extern const KernelTable kBaseline;
#ifdef __x86_64__
extern const KernelTable kAvx2;
extern const KernelTable kAvx512;
#endif

}  // namespace elastic::simd
