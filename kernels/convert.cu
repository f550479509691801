// Converts arrays in this GPU's memory, so that NCCL can do any reduction in one call on a type
// that it has.

#include "elements.cuh"

using namespace elastic;

// Mirrored in elastic_comm/cuda/nccl/plans.py. An average is a sum with a divisor above 1.
struct Conversion {
  u64 source, target, elements, dtype, reduction, divisor;
};

// A codec turns an `Item` into the `Wire` element that NCCL reduces, and back. This one lets NCCL
// reduce what our own kernels would accumulate.
template <class Format, class Accumulated = typename Format::Value>
struct Widened {
  using Item = typename Format::Item;
  using Wire = Accumulated;
  static __device__ Wire encode(Item item, const Conversion&) { return Format::widen(item); }
  static __device__ Item decode(Wire wire, const Conversion& all) {
    return Format::narrow(all.divisor == 1 ? wire : Format::divide(wire, all.divisor));
  }
};

// For a minimum or maximum: integers that sort like the floats, with -0 below +0. Any NaN becomes
// the integer that wins, which read as a float is a NaN again. `Bits` is the signed integer of an
// item's size.
template <class Format, class Bits, class Sorted = Bits>
struct Ordered {
  using Item = typename Format::Item;
  using Wire = Sorted;
  static constexpr Bits kMagnitude = Bits(~u64{0} >> (65 - 8 * sizeof(Bits)));

  static __device__ Bits mirror(Bits bits) { return bits < 0 ? bits ^ kMagnitude : bits; }
  static __device__ Wire encode(Item item, const Conversion& all) {
    if (!Format::is_nan(Format::widen(item))) return mirror(bit_cast<Bits>(item));
    return all.reduction == kMax ? kMagnitude : ~kMagnitude;
  }
  static __device__ Item decode(Wire wire, const Conversion&) {
    const Item item = bit_cast<Item>(mirror(Bits(wire)));
    return Format::is_nan(Format::widen(item)) ? Format::narrow(Format::widen(item)) : item;
  }
};

template <class From, class To, class Convert>
__device__ void convert_each(const Conversion& all, Convert convert) {
  const u64 threads = u64{gridDim.x} * blockDim.x;
  for (u64 i = u64{blockIdx.x} * blockDim.x + threadIdx.x; i < all.elements; i += threads) {
    reinterpret_cast<To*>(all.target)[i] = convert(reinterpret_cast<const From*>(all.source)[i]);
  }
}

// Numbered as TYPE_NAMES in elastic_comm/core/calls.py.
enum Type { kBool, kInt16 = 3, kUint16, kFloat16 = 9, kBfloat16, kFloat32, kFloat64, kE4M3, kE5M2 };

// Mirrors `wire_type` in elastic_comm/cuda/nccl/plans.py.
template <class Use>
__device__ void with_codec(const Conversion& all, Use use) {
  const bool picks = all.reduction == kMin || all.reduction == kMax;
  switch (all.dtype) {
    case kBool:
      return use(Widened<Bool, u8>{});
    case kInt16:
      return use(Widened<Int16>{});
    case kUint16:
      return use(Widened<Uint16>{});
    case kFloat16:
      return picks ? use(Ordered<Float16, short, int>{}) : use(Widened<Float16>{});
    case kBfloat16:
      if (picks) return use(Ordered<Bfloat16, short, int>{});
      return all.divisor == 1 ? use(Widened<Bfloat16>{}) : use(Widened<ScaledBfloat16>{});
    case kFloat32:
      return use(Ordered<Float32, int>{});
    case kFloat64:
      return use(Ordered<Float64, i64>{});
    case kE4M3:
      return picks ? use(Ordered<Float8E4M3, signed char>{}) : use(Widened<Float8E4M3>{});
    case kE5M2:
      return picks ? use(Ordered<Float8E5M2, signed char>{}) : use(Widened<Float8E5M2>{});
  }
}

extern "C" __global__ void elastic_comm_convert_encode(Conversion all) {
  with_codec(all, [&](auto codec) {
    using Codec = decltype(codec);
    convert_each<typename Codec::Item, typename Codec::Wire>(
        all, [&](auto item) { return Codec::encode(item, all); });
  });
}

extern "C" __global__ void elastic_comm_convert_decode(Conversion all) {
  with_codec(all, [&](auto codec) {
    using Codec = decltype(codec);
    convert_each<typename Codec::Wire, typename Codec::Item>(
        all, [&](auto wire) { return Codec::decode(wire, all); });
  });
}

template <class Format>
__device__ void divide_as(const Conversion& all) {
  using Item = typename Format::Item;
  convert_each<Item, Item>(
      all, [&](Item sum) { return Widened<Format>::decode(Format::widen(sum), all); });
}

template <class... Formats>
__device__ void divide_as_one_of(const Conversion& all) {
  u64 code = 0;
  ((all.dtype == code++ ? divide_as<Formats>(all) : void()), ...);
}

// For sums in a type that NCCL has. The formats are in the order of TYPE_NAMES.
extern "C" __global__ void elastic_comm_convert_divide(Conversion all) {
  divide_as_one_of<Bool, Int8, Uint8, Int16, Uint16, Int32, Uint32, Int64, Uint64, Float16,
                   Bfloat16, Float32, Float64>(all);
}
