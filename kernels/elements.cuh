// Element types and reductions, with the same results as engine/reduce/reduce.h.
//
// A format turns a stored `Item` into the `Value` that accumulates, and back.
#pragma once

#include "memory.cuh"

namespace elastic {

// Arithmetic on fp32 is spelled in PTX because CuPy always compiles with -ftz=true, which would
// flush subnormal numbers to zero.
#define ELASTIC_EXACT_OPERATION(name, instruction, symbol)             \
  __device__ __forceinline__ float name(float a, float b) {            \
    asm(instruction ".rn.f32 %0, %1, %2;" : "=f"(a) : "f"(a), "f"(b)); \
    return a;                                                          \
  }                                                                    \
  __device__ __forceinline__ double name(double a, double b) { return a symbol b; }
ELASTIC_EXACT_OPERATION(exact_sum, "add", +)
ELASTIC_EXACT_OPERATION(exact_product, "mul", *)
ELASTIC_EXACT_OPERATION(exact_quotient, "div", /)
#undef ELASTIC_EXACT_OPERATION

// `Wide` has T's sign and at least 32 bits.
template <class T, class Wide>
struct Integer {
  using Item = T;
  using Value = Wide;
  static constexpr bool kIsScaled = false;
  static __device__ Value widen(Item item) { return item; }
  static __device__ Item narrow(Value value) { return static_cast<Item>(value); }
  static __device__ Value sum(Value a, Value b) { return Value(u64(a) + u64(b)); }
  static __device__ Value product(Value a, Value b) { return Value(u64(a) * u64(b)); }
  static __device__ Value least(Value a, Value b) { return a < b ? a : b; }
  static __device__ Value greatest(Value a, Value b) { return a < b ? b : a; }

  // The sum wraps first, and the quotient is rounded down.
  static __device__ Value divide(Value value, u32 divisor) {
    const Value dividend = narrow(value);
    const Value quotient = dividend / Value(divisor);
    return quotient - (quotient * Value(divisor) > dividend);
  }
};

// Any byte but 0 is true, as in NumPy.
struct Bool : Integer<u8, u32> {
  static __device__ Value widen(Item item) { return item != 0; }
  static __device__ Value sum(Value a, Value b) { return a | b; }
};

// `Bits` is the signed integer of T's size.
template <class T, class Bits, Bits kNan>
struct Float {
  using Item = T;
  using Value = T;
  static constexpr bool kIsScaled = false;
  static constexpr Bits kMagnitude = Bits(~u64{0} >> (65 - 8 * sizeof(T)));

  static __device__ Value widen(Item item) { return item; }
  static __device__ Item narrow(Value value) { return is_nan(value) ? bit_cast<T>(kNan) : value; }
  static __device__ Value sum(Value a, Value b) { return exact_sum(a, b); }
  static __device__ Value product(Value a, Value b) { return exact_product(a, b); }
  static __device__ Value divide(Value a, u32 divisor) { return exact_quotient(a, T(divisor)); }
  static __device__ Value least(Value a, Value b) { return pick(a, b, order(a) < order(b)); }
  static __device__ Value greatest(Value a, Value b) { return pick(a, b, order(a) > order(b)); }

  static __device__ bool is_nan(T value) { return value != value; }

  // Sorts like the numbers, with -0 below +0.
  static __device__ Bits order(T value) {
    const auto bits = bit_cast<Bits>(value);
    return bits < 0 ? bits ^ kMagnitude : bits;
  }

  static __device__ T pick(T a, T b, bool first) {
    return is_nan(a) || (first && !is_nan(b)) ? a : b;
  }
};

using Float32 = Float<float, int, 0x7fc00000>;
using Float64 = Float<double, i64, 0x7ff8000000000000>;

// Drops the lowest bits, rounding to the nearest and ties to even.
template <u32 kDropped>
__device__ __forceinline__ u32 round_off(u32 bits) {
  return (bits + ((1u << (kDropped - 1)) - 1) + (bits >> kDropped & 1)) >> kDropped;
}

struct Bfloat16 : Float32 {
  using Item = u16;
  static __device__ Value widen(Item item) { return bit_cast<float>(u32{item} << 16); }
  static __device__ Item narrow(Value value) {
    return is_nan(value) ? 0x7fc0 : round_off<16>(bit_cast<u32>(value));
  }
};

// For averages, since a sum of bf16 could overflow even fp32. Scaling loses nothing: fp32 has 16
// more bits below the lowest of a bf16. The division undoes it, and so must not be skipped.
struct ScaledBfloat16 : Bfloat16 {
  static constexpr bool kIsScaled = true;
  static constexpr float kScale = 0x1p-16f;
  static __device__ Value widen(Item item) { return exact_product(Bfloat16::widen(item), kScale); }
  static __device__ Value divide(Value a, u32 divisor) {
    return exact_quotient(a, divisor * kScale);
  }
};

struct Float16 : Float32 {
  using Item = u16;
  static __device__ Value widen(Item item) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(item));
    return value;
  }
  static __device__ Item narrow(Value value) {
    Item item;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(item) : "f"(value));
    return is_nan(value) ? 0x7e00 : item;
  }
};

// The hardware's conversion saturates, so it is not used. Here an overflow gives infinity, or NaN
// in a format that has no infinity.
template <u32 kMantissaBits, u32 kOverflow, u32 kNan>
struct Float8 : Float32 {
  using Item = u8;
  static constexpr u32 kBias = (1 << (6 - kMantissaBits)) - 1;

  // Read as an fp16, the aligned bits differ from their value by a power of two. That holds for
  // subnormals too.
  static __device__ Value widen(Item item) {
    const u32 code = item & 0x7f;
    if (kOverflow == kNan && code == kNan) return bit_cast<float>(0x7fc00000);
    const u16 half = (item & 0x80) << 8 | code << (10 - kMantissaBits);
    return Float16::widen(half) * (1 << (15 - kBias));
  }

  static __device__ Item narrow(Value value) {
    constexpr u32 kRebias = (127 - kBias) << 23;
    constexpr float kSubnormalsPerUnit = 1 << (kBias - 1 + kMantissaBits);
    const u32 bits = bit_cast<u32>(value) & kMagnitude;
    const u32 code = bits < kRebias + (1 << 23)
                         ? __float2uint_rn(bit_cast<float>(bits) * kSubnormalsPerUnit)
                         : min(round_off<23 - kMantissaBits>(bits - kRebias), kOverflow);
    return is_nan(value) || code == kNan ? kNan : code | (bit_cast<u32>(value) >> 31 << 7);
  }
};

using Float8E4M3 = Float8<3, 0x7f, 0x7f>;
using Float8E5M2 = Float8<2, 0x7c, 0x7e>;
using Int8 = Integer<signed char, int>;
using Uint8 = Integer<u8, u32>;
using Int16 = Integer<short, int>;
using Uint16 = Integer<u16, u32>;
using Int32 = Integer<int, int>;
using Uint32 = Integer<u32, u32>;
using Int64 = Integer<i64, i64>;
using Uint64 = Integer<u64, u64>;

// An average is a sum with a divisor.
enum Reduction { kSum, kProd, kMin, kMax };

// Reduces packs or words element by element, and rounds once at the end.
template <class Format, Reduction kReduction, class Unit = Pack>
class Accumulator {
  using Item = typename Format::Item;
  using Value = typename Format::Value;
  static constexpr u32 kItems = sizeof(Unit) / sizeof(Item);
  struct Items {
    Item at[kItems];
  };
  static constexpr u32 kPacks = (kItems * sizeof(Value) + kPackBytes - 1) / kPackBytes;
  struct Packs {
    Pack at[kPacks];
  };

 public:
  __device__ __forceinline__ void accumulate(Unit unit, bool is_first) {
    const auto items = bit_cast<Items>(unit);
#pragma unroll
    for (u32 i = 0; i < kItems; ++i) {
      const Value value = Format::widen(items.at[i]);
      values_[i] = is_first ? value : combine(values_[i], value);
    }
  }

  // Writes the unrounded values for another rank, as packs that are `stride` apart.
  __device__ __forceinline__ void suspend(Pack* to, u32 stride) const {
    const auto packs = bit_cast<Packs>(*this);
#pragma unroll
    for (u32 i = 0; i < kPacks; ++i) to[i * stride] = packs.at[i];
  }

  __device__ __forceinline__ void resume(const Pack* from, u32 stride) {
    Packs packs;
#pragma unroll
    for (u32 i = 0; i < kPacks; ++i) packs.at[i] = load_relaxed(from + i * stride);
    *this = bit_cast<Accumulator>(packs);
  }

  static __device__ __forceinline__ bool must_divide(u32 divisor) {
    return Format::kIsScaled || rarely(divisor != 1);
  }

  __device__ __forceinline__ void divide(u32 divisor) {
    if constexpr (kReduction == kSum) {
#pragma unroll
      for (u32 i = 0; i < kItems; ++i) values_[i] = Format::divide(values_[i], divisor);
    }
  }

  __device__ __forceinline__ Unit finish(u32 divisor) {
    if (must_divide(divisor)) divide(divisor);
    return rounded();
  }

  __device__ __forceinline__ Unit rounded() const {
    Items items;
#pragma unroll
    for (u32 i = 0; i < kItems; ++i) items.at[i] = Format::narrow(values_[i]);
    return bit_cast<Unit>(items);
  }

 private:
  static __device__ __forceinline__ Value combine(Value a, Value b) {
    return kReduction == kSum    ? Format::sum(a, b)
           : kReduction == kProd ? Format::product(a, b)
           : kReduction == kMin  ? Format::least(a, b)
                                 : Format::greatest(a, b);
  }

  Value values_[kItems];
};

}  // namespace elastic
