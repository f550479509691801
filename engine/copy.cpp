#include "copy.h"

#include <cstdint>
#include <cstring>

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace elastic {
namespace {

#ifdef __x86_64__
constexpr size_t kLineBytes = 64;
constexpr size_t kOwnLoopBytesMin = 2048;

template <bool kStreaming>
__attribute__((target("avx2"))) void copy_lines(std::byte* target, const std::byte* source,
                                                size_t bytes) {
  size_t done = -reinterpret_cast<uintptr_t>(target) % kLineBytes;
  std::memcpy(target, source, done);
  for (; done + kLineBytes <= bytes; done += kLineBytes) {
    const auto* from = reinterpret_cast<const __m256i_u*>(source + done);
    auto* to = reinterpret_cast<__m256i*>(target + done);
    const __m256i low = _mm256_loadu_si256(from), high = _mm256_loadu_si256(from + 1);
    if constexpr (kStreaming) {
      _mm256_stream_si256(to, low);
      _mm256_stream_si256(to + 1, high);
    } else {
      _mm256_store_si256(to, low);
      _mm256_store_si256(to + 1, high);
    }
  }
  std::memcpy(target + done, source + done, bytes - done);
  // Streaming stores are not ordered before later ones, such as the one that ends the operation.
  if constexpr (kStreaming) _mm_sfence();
}
#endif

template <bool kStreaming>
void copy(std::byte* target, const std::byte* source, size_t bytes) {
#ifdef __x86_64__
  if (bytes >= kOwnLoopBytesMin && __builtin_cpu_supports("avx2")) {
    return copy_lines<kStreaming>(target, source, bytes);
  }
#endif
  std::memcpy(target, source, bytes);
}

}  // namespace

void copy_bytes(std::byte* target, const std::byte* source, size_t bytes) {
  copy<false>(target, source, bytes);
}

void stream_bytes(std::byte* target, const std::byte* source, size_t bytes) {
  copy<true>(target, source, bytes);
}

}  // namespace elastic
