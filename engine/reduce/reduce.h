// Element-wise reductions, vectorised for the CPU that is found at run time.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

namespace elastic {

// Numbered as in elastic_comm/core/calls.py.
enum class DType : uint8_t {
  kBool,
  kInt8,
  kUint8,
  kInt16,
  kUint16,
  kInt32,
  kUint32,
  kInt64,
  kUint64,
  kFloat16,
  kBfloat16,
  kFloat32,
  kFloat64,
  kFloat8E4M3,
  kFloat8E5M2,
};
enum class Reduction : uint8_t { kSum, kProd, kMin, kMax, kAvg };

constexpr size_t item_bytes(DType dtype) {
  constexpr size_t kBytes[] = {1, 1, 1, 2, 2, 4, 4, 8, 8, 2, 2, 4, 8, 1, 1};
  return kBytes[static_cast<size_t>(dtype)];
}

constexpr bool is_narrow_float(DType dtype) {
  return dtype >= DType::kFloat16 && item_bytes(dtype) < 4;
}

// target[i] = sources[0][i] op sources[1][i] op ..., from left to right, and then divided by
// `divisor` unless that is 1. kAvg adds. Narrow floats accumulate in fp32 and round once; integers
// wrap and divide towards minus infinity; min and max pass a NaN on. No pointer need be aligned,
// and `target` may be equal to any source, but must not otherwise overlap one.
//
// The bits of the result do not depend on the CPU or on the thread's floating-point mode: every NaN
// becomes the positive quiet one, and -0 is below +0. A single source with divisor 1 is copied.
void reduce(std::byte* target, std::span<const std::byte* const> sources, size_t elements,
            DType dtype, Reduction reduction, uint32_t divisor);

// One step of an average of narrow floats, under the same rules.
//
// A sum of several ranks may not fit the type. So it is kept as a partial average: the sum divided
// by its weight, the number of those ranks, rounded up to a power of two. That cannot overflow, and
// above the subnormal numbers it rounds exactly as the sum would. A rank's input has weight 1.
//
// This adds partial averages with the given weights, and stores the partial average of them all,
// or with `is_final` the average itself. Finite sources give a finite result.
void average(std::byte* target, std::span<const std::byte* const> sources,
             std::span<const uint32_t> weights, size_t elements, DType dtype, bool is_final);

// The instruction set that reduce() uses: "avx512", "avx2" or "baseline".
const char* instruction_set();

// Makes reduce() use the named instruction set from now on. False if this CPU lacks it.
bool use_instruction_set(std::string_view name);

}  // namespace elastic
