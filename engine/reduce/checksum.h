// Tells whether two copies of some bytes differ. kernels/checksum.cu computes the same on a GPU.
#pragma once

#include <cstddef>
#include <cstdint>

namespace elastic {

// The sum of a hash of each 8-byte word and its index, which counts from `first_index`. So the
// checksums of an array's parts add up to that of the whole. A short last word is padded with
// zeros.
uint64_t checksum(const std::byte* data, size_t bytes, uint64_t first_index);

}  // namespace elastic
