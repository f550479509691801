// Copies of slices. libc's memcpy uses `rep movsb` at these sizes, which on AMD's Zen 3 and 4 runs
// ten times slower for some pairs of addresses, such as those of a NumPy array and a page.
#pragma once

#include <cstddef>

namespace elastic {

void copy_bytes(std::byte* target, const std::byte* source, size_t bytes);

// Writes past the cache, which saves reading `target` first. For results too large to stay there.
void stream_bytes(std::byte* target, const std::byte* source, size_t bytes);

}  // namespace elastic
