#include "reduce/checksum.h"

#include <cstring>

namespace elastic {
namespace {

constexpr uint64_t kIndexFactor = 0x9e3779b97f4a7c15, kMixFactor = 0xd6e8feb86659fd93;

// One to one, so a change to a single word always changes the sum.
uint64_t mix(uint64_t x) {
  x = (x ^ x >> 32) * kMixFactor;
  return x ^ x >> 29;
}

}  // namespace

uint64_t checksum(const std::byte* data, size_t bytes, uint64_t first_index) {
  uint64_t sum = 0, key = first_index * kIndexFactor;
  const std::byte* const end = data + bytes / 8 * 8;
  for (; data != end; data += 8, key += kIndexFactor) {
    uint64_t word;
    std::memcpy(&word, data, 8);
    sum += mix(word + key);
  }
  if (bytes % 8) {
    uint64_t word = 0;
    std::memcpy(&word, data, bytes % 8);
    sum += mix(word + key);
  }
  return sum;
}

}  // namespace elastic
