// The reduction kernels, written once on the compiler's vector types.
//
// The file of each instruction set includes this after it has switched the compiler's target. So
// everything here has internal linkage, and no standard header may be included: the linker could
// otherwise pick an AVX copy of a shared inline function for a CPU that cannot run it.
#pragma once

#include "reduce/reduce_table.h"

#define ELASTIC_INLINE [[gnu::always_inline]] inline

namespace elastic::simd {
namespace {

template <class T, size_t kWidth>
struct VectorOf {
  typedef T Type __attribute__((vector_size(sizeof(T) * kWidth)));
};
template <class T, size_t kWidth>
using Vector = typename VectorOf<T, kWidth>::Type;

template <class V>
ELASTIC_INLINE V load_unaligned(const std::byte* from) {
  V value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

template <class V>
ELASTIC_INLINE void store_unaligned(std::byte* to, V value) {
  __builtin_memcpy(to, &value, sizeof value);
}

// An instruction set says how wide its vectors are, and moves 8- and 16-bit items into and out of
// 32-bit elements. This one leaves the latter to the compiler. kBytes = 0 means a single element.
template <size_t kVectorBytes>
struct Portable {
  static constexpr size_t kBytes = kVectorBytes;
  static constexpr bool kConvertsHalves = false;
  static constexpr size_t kWordWidth = kBytes ? kBytes / 4 : 1;
  using Words = Vector<int32_t, kWordWidth>;

  template <class Item>
  ELASTIC_INLINE static Words load_items(const std::byte* from) {
    return __builtin_convertvector(load_unaligned<Vector<Item, kWordWidth>>(from), Words);
  }
  template <class Item>
  ELASTIC_INLINE static void store_items(std::byte* to, Words words) {
    store_unaligned(to, __builtin_convertvector(words, Vector<Item, kWordWidth>));
  }
};

// An element type's format loads items into the elements of an accumulator (`Value`), combines and
// divides accumulators, and stores them as items again.

template <class Isa, class T>
struct Integer {
  static constexpr size_t kItemBytes = sizeof(T);
  static constexpr size_t kWidth = Isa::kBytes ? Isa::kBytes / sizeof(T) : 1;
  using Value = Vector<T, kWidth>;
  using Wrapping = Vector<std::make_unsigned_t<T>, kWidth>;

  ELASTIC_INLINE static Value load(const std::byte* from) { return load_unaligned<Value>(from); }
  ELASTIC_INLINE static void store(std::byte* to, Value value) { store_unaligned(to, value); }

  template <Reduction kReduction>
  ELASTIC_INLINE static Value combine(Value a, Value b) {
    if constexpr (kReduction == Reduction::kSum) return Value(Wrapping(a) + Wrapping(b));
    if constexpr (kReduction == Reduction::kProd) return Value(Wrapping(a) * Wrapping(b));
    if constexpr (kReduction == Reduction::kMin) return a < b ? a : b;
    if constexpr (kReduction == Reduction::kMax) return a > b ? a : b;
  }

  // Not inlined: no instruction set divides vectors of integers, so this is long.
  [[gnu::noinline]] static Value divide(Value value, uint32_t divisor) {
    using Wide = std::conditional_t<std::is_signed_v<T>, int64_t, uint64_t>;
    for (size_t i = 0; i < kWidth; ++i) {
      const Wide dividend = value[i];
      Wide quotient = dividend / Wide{divisor};
      if constexpr (std::is_signed_v<T>) quotient -= dividend % Wide{divisor} < 0;
      value[i] = static_cast<T>(quotient);
    }
    return value;
  }
};

// Any byte but 0 is true, as in NumPy.
template <class Isa>
struct Boolean : Integer<Isa, uint8_t> {
  using Value = typename Integer<Isa, uint8_t>::Value;

  ELASTIC_INLINE static void store(std::byte* to, Value value) {
    store_unaligned(to, Value(value != 0) & 1);
  }

  template <Reduction kReduction>
  ELASTIC_INLINE static Value combine(Value a, Value b) {
    if constexpr (kReduction == Reduction::kSum || kReduction == Reduction::kMax) return a | b;
    return a < b ? a : b;
  }

  ELASTIC_INLINE static Value divide(Value value, uint32_t) { return value; }
};

template <class Isa, class T>
struct Float {
  static constexpr size_t kItemBytes = sizeof(T);
  static constexpr size_t kWidth = Isa::kBytes ? Isa::kBytes / sizeof(T) : 1;
  using Value = Vector<T, kWidth>;
  using Bits = Vector<std::conditional_t<sizeof(T) == 4, int32_t, int64_t>, kWidth>;

  // Which NaN an operation yields depends on the CPU, and on how the compiler orders operands.
  ELASTIC_INLINE static Value with_one_nan(Value value) {
    return value == value ? value : T{__builtin_nanf("")} - Value{};
  }

  ELASTIC_INLINE static Value load(const std::byte* from) { return load_unaligned<Value>(from); }
  ELASTIC_INLINE static void store(std::byte* to, Value value) {
    store_unaligned(to, with_one_nan(value));
  }

  // The two selections differ only for zeros of both signs and for NaNs. Their union is then -0 or
  // a NaN.
  ELASTIC_INLINE static Value minimum(Value a, Value b) {
    return Value(Bits(a < b ? a : b) | Bits(b < a ? b : a));
  }

  template <Reduction kReduction>
  ELASTIC_INLINE static Value combine(Value a, Value b) {
    if constexpr (kReduction == Reduction::kSum) return a + b;
    if constexpr (kReduction == Reduction::kProd) return a * b;
    if constexpr (kReduction == Reduction::kMin) return minimum(a, b);
    if constexpr (kReduction == Reduction::kMax) return -minimum(-a, -b);
  }

  ELASTIC_INLINE static Value divide(Value value, uint32_t divisor) {
    return value / static_cast<T>(divisor);
  }

  // Leaves infinities and NaNs as they are.
  ELASTIC_INLINE static Value clamp(Value value, T limit) {
    const Bits sign = Bits(value) & Bits(-Value{});
    const Value magnitude = Value(Bits(value) ^ sign);
    const Bits is_beyond = (magnitude > limit) & (magnitude < T{__builtin_inff()});
    return is_beyond ? Value(Bits(limit - Value{}) | sign) : value;
  }
};

constexpr int kFloatMantissaBits = 23;
constexpr int kFloatBias = 127;
constexpr int32_t kFloatInfinity = 0x7f800000;
constexpr int32_t kFloatMagnitude = 0x7fffffff;

// The upper half of an fp32.
template <class Isa>
struct Bfloat16 : Float<Isa, float> {
  static constexpr size_t kItemBytes = 2;
  using Base = Float<Isa, float>;
  using Value = typename Base::Value;
  using Unsigned = Vector<uint32_t, Base::kWidth>;
  static constexpr float kLargest = 0x1.fep127f;

  ELASTIC_INLINE static Value load(const std::byte* from) {
    return Value(Unsigned(Isa::template load_items<uint16_t>(from)) << 16);
  }
  ELASTIC_INLINE static void store(std::byte* to, Value value) {
    const auto bits = Unsigned(Base::with_one_nan(value));
    const Unsigned nearest_even = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    Isa::template store_items<uint16_t>(to, typename Base::Bits(nearest_even));
  }
};

// A float with fewer exponent bits than fp32. Without infinities only the last code is a NaN, and
// an overflow gives that.
template <class Isa, class Item, int kMantissaBits, bool kHasInfinity>
struct Minifloat : Float<Isa, float> {
  static constexpr size_t kItemBytes = sizeof(Item);
  using Base = Float<Isa, float>;
  using Value = typename Base::Value;
  using Bits = typename Base::Bits;

  static constexpr int kSignBit = 8 * sizeof(Item) - 1;
  static constexpr int kBias = (1 << (kSignBit - kMantissaBits - 1)) - 1;
  static constexpr int kShift = kFloatMantissaBits - kMantissaBits;
  static constexpr int32_t kRebias = (kFloatBias - kBias) << kFloatMantissaBits;
  static constexpr int32_t kMagnitude = (1 << kSignBit) - 1;
  static constexpr int32_t kLowestNormal = 1 << kMantissaBits;
  static constexpr int32_t kOverflow = kHasInfinity ? kMagnitude & -kLowestNormal : kMagnitude;
  static constexpr int32_t kNan = kOverflow | kLowestNormal / 2;
  // The fp32 whose last place is worth this format's lowest subnormal. Adding it rounds to a
  // multiple of that, and leaves the subnormal's code in the low bits.
  static constexpr int32_t kSubnormalAnchor = kRebias + ((kShift + 1) << kFloatMantissaBits);
  static constexpr float kLargest =
      __builtin_bit_cast(float, ((kOverflow - 1) << kShift) + kRebias);

  ELASTIC_INLINE static Value load(const std::byte* from) {
    const Bits item = Isa::template load_items<Item>(from);
    const Bits code = item & kMagnitude;
    const Value subnormal = Value(code + kSubnormalAnchor) - Value(Bits{} + kSubnormalAnchor);
    Bits bits = code < kLowestNormal ? Bits(subnormal) : (code << kShift) + kRebias;
    bits = code >= kOverflow ? code << kShift | kFloatInfinity : bits;
    return Value(bits | (item ^ code) << (31 - kSignBit));
  }

  ELASTIC_INLINE static void store(std::byte* to, Value value) {
    const Bits bits = Bits(value) & kFloatMagnitude;
    const Bits subnormal = Bits(Value(bits) + Value(Bits{} + kSubnormalAnchor)) - kSubnormalAnchor;
    const Bits normal =
        (bits - kRebias + ((1 << (kShift - 1)) - 1) + (bits >> kShift & 1)) >> kShift;
    Bits code = bits < (kLowestNormal << kShift) + kRebias ? subnormal : normal;
    code = code < kOverflow ? code : Bits{} + kOverflow;
    const Bits item = code | (Bits(value) >> 31 & 1 << kSignBit);
    const Bits is_nan = kHasInfinity ? bits > kFloatInfinity : code == kOverflow;
    Isa::template store_items<Item>(to, is_nan ? Bits{} + kNan : item);
  }
};

template <class Isa>
struct HardwareHalf : Float<Isa, float> {
  static constexpr size_t kItemBytes = 2;
  using Base = Float<Isa, float>;
  using Value = typename Base::Value;
  static constexpr float kLargest = 65504;

  ELASTIC_INLINE static Value load(const std::byte* from) { return Isa::load_halves(from); }
  ELASTIC_INLINE static void store(std::byte* to, Value value) {
    Isa::store_halves(to, Base::with_one_nan(value));
  }
};

// Reduces blocks of kVectors vectors, whose accumulators stay in registers. A block is read from
// all sources before it is written, so the target may be one of them.
template <class Format, Reduction kReduction, size_t kVectors>
ELASTIC_INLINE size_t reduce_blocks(const Operands operands, size_t first) {
  constexpr size_t kBlock = kVectors * Format::kWidth;
  constexpr size_t kStride = Format::kWidth * Format::kItemBytes;
  constexpr bool kAverages = kReduction == Reduction::kAvg;
  constexpr Reduction kOperation = kAverages ? Reduction::kSum : kReduction;
  const std::byte* const leftmost = operands.sources[0];
  for (; first + kBlock <= operands.elements; first += kBlock) {
    const size_t offset = first * Format::kItemBytes;
    typename Format::Value values[kVectors];
#pragma GCC unroll 4
    for (size_t v = 0; v < kVectors; ++v) {
      values[v] = Format::load(leftmost + offset + v * kStride);
      if constexpr (kAverages) values[v] *= operands.factors[0];
    }
    for (size_t source = 1; source < operands.source_count; ++source) {
      const std::byte* const from = operands.sources[source] + offset;
#pragma GCC unroll 4
      for (size_t v = 0; v < kVectors; ++v) {
        auto value = Format::load(from + v * kStride);
        if constexpr (kAverages) value *= operands.factors[source];
        values[v] = Format::template combine<kOperation>(values[v], value);
      }
    }
    if constexpr (kAverages) {
      const float limit = Format::kLargest * operands.denominator;
#pragma GCC unroll 4
      for (size_t v = 0; v < kVectors; ++v) {
        if (operands.clamps) values[v] = Format::clamp(values[v], limit);
        values[v] /= operands.denominator;
      }
    } else if (operands.divisor != 1) {
#pragma GCC unroll 4
      for (size_t v = 0; v < kVectors; ++v) values[v] = Format::divide(values[v], operands.divisor);
    }
#pragma GCC unroll 4
    for (size_t v = 0; v < kVectors; ++v) {
      Format::store(operands.target + offset + v * kStride, values[v]);
    }
  }
  return first;
}

template <class Format, Reduction kReduction>
size_t kernel(const Operands& operands, size_t first) {
  if constexpr (Format::kWidth > 1) first = reduce_blocks<Format, kReduction, 4>(operands, first);
  return reduce_blocks<Format, kReduction, 1>(operands, first);
}

template <class Format>
constexpr Kernel averaging_kernel() {
  if constexpr (requires { Format::kLargest; }) return kernel<Format, Reduction::kAvg>;
  return nullptr;
}

template <class... Formats>
constexpr KernelTable table_of(size_t vector_bytes) {
  using enum Reduction;
  return {vector_bytes,
          {{kernel<Formats, kSum>, kernel<Formats, kProd>, kernel<Formats, kMin>,
            kernel<Formats, kMax>, averaging_kernel<Formats>()}...}};
}

template <class Isa>
constexpr KernelTable make_table() {
  using Float16 = std::conditional_t<Isa::kConvertsHalves, HardwareHalf<Isa>,
                                     Minifloat<Isa, uint16_t, 10, true>>;
  return table_of<Boolean<Isa>, Integer<Isa, int8_t>, Integer<Isa, uint8_t>, Integer<Isa, int16_t>,
                  Integer<Isa, uint16_t>, Integer<Isa, int32_t>, Integer<Isa, uint32_t>,
                  Integer<Isa, int64_t>, Integer<Isa, uint64_t>, Float16, Bfloat16<Isa>,
                  Float<Isa, float>, Float<Isa, double>, Minifloat<Isa, uint8_t, 3, false>,
                  Minifloat<Isa, uint8_t, 2, true>>(Isa::kBytes);
}

}  // namespace
}  // namespace elastic::simd
