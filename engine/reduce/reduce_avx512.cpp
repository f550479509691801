// The kernels for CPUs with AVX-512.
#ifdef __x86_64__

#include <immintrin.h>

#include "reduce/reduce_table.h"

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx512f,avx512bw,avx512dq,avx512vl"))), \
                             apply_to = function)
#else
#pragma GCC target("avx512f,avx512bw,avx512dq,avx512vl")
#endif

#include "reduce/reduce_kernels.h"

namespace elastic::simd {
namespace {

// The masked intrinsics compile to the same instructions as the plain ones, for which GCC 12 warns
// of an uninitialised variable in its own header.
struct Avx512 {
  static constexpr size_t kBytes = 64;
  static constexpr bool kConvertsHalves = true;
  static constexpr __mmask16 kAll = 0xffff;
  using Words = Vector<int32_t, 16>;

  template <class Item>
  ELASTIC_INLINE static Words load_items(const std::byte* from) {
    if constexpr (sizeof(Item) == 1) {
      return Words(
          _mm512_maskz_cvtepu8_epi32(kAll, __m128i(load_unaligned<Vector<Item, 16>>(from))));
    } else {
      return Words(
          _mm512_maskz_cvtepu16_epi32(kAll, __m256i(load_unaligned<Vector<Item, 16>>(from))));
    }
  }
  template <class Item>
  ELASTIC_INLINE static void store_items(std::byte* to, Words words) {
    if constexpr (sizeof(Item) == 1) {
      store_unaligned(to, _mm512_maskz_cvtepi32_epi8(kAll, __m512i(words)));
    } else {
      store_unaligned(to, _mm512_maskz_cvtepi32_epi16(kAll, __m512i(words)));
    }
  }

  ELASTIC_INLINE static __m512 load_halves(const std::byte* from) {
    return _mm512_maskz_cvtph_ps(kAll, __m256i(load_unaligned<Vector<uint16_t, 16>>(from)));
  }
  ELASTIC_INLINE static void store_halves(std::byte* to, __m512 value) {
    store_unaligned(to, _mm512_maskz_cvtps_ph(kAll, value, _MM_FROUND_TO_NEAREST_INT));
  }
};

}  // namespace

constinit const KernelTable kAvx512 = make_table<Avx512>();

}  // namespace elastic::simd

#ifdef __clang__
#pragma clang attribute pop
#endif

#endif  // __x86_64__
