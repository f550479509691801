// The kernels for CPUs with AVX2 and F16C.
#ifdef __x86_64__

#include <immintrin.h>

#include "reduce/reduce_table.h"

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,f16c"))), apply_to = function)
#else
#pragma GCC target("avx2,f16c")
#endif

#include "reduce/reduce_kernels.h"

namespace elastic::simd {
namespace {

struct Avx2 {
  static constexpr size_t kBytes = 32;
  static constexpr bool kConvertsHalves = true;
  using Words = Vector<int32_t, 8>;

  template <class Item>
  ELASTIC_INLINE static Words load_items(const std::byte* from) {
    const auto* items = reinterpret_cast<const __m128i_u*>(from);
    if constexpr (sizeof(Item) == 1) return Words(_mm256_cvtepu8_epi32(_mm_loadl_epi64(items)));
    return Words(_mm256_cvtepu16_epi32(_mm_loadu_si128(items)));
  }
  template <class Item>
  ELASTIC_INLINE static void store_items(std::byte* to, Words words) {
    const __m128i shorts = _mm_packus_epi32(_mm256_castsi256_si128(__m256i(words)),
                                            _mm256_extracti128_si256(__m256i(words), 1));
    if constexpr (sizeof(Item) == 1) {
      store_unaligned(to, _mm_cvtsi128_si64(_mm_packus_epi16(shorts, shorts)));
    } else {
      store_unaligned(to, shorts);
    }
  }

  ELASTIC_INLINE static __m256 load_halves(const std::byte* from) {
    return _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i_u*>(from)));
  }
  ELASTIC_INLINE static void store_halves(std::byte* to, __m256 value) {
    _mm_storeu_si128(reinterpret_cast<__m128i_u*>(to),
                     _mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
  }
};

}  // namespace

constinit const KernelTable kAvx2 = make_table<Avx2>();

}  // namespace elastic::simd

#ifdef __clang__
#pragma clang attribute pop
#endif

#endif  // __x86_64__
