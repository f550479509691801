// The stream cipher of RFC 8439, for a thread that can call no Python library.
#pragma once

#include <array>
#include <cstdint>
#include <string>

namespace elastic {

using CipherKey = std::array<uint32_t, 8>;
using CipherNonce = std::array<uint32_t, 3>;

// Encrypts or decrypts, from block `counter` of the key stream. A nonce serves a key only once.
std::string chacha20(const CipherKey& key, const CipherNonce& nonce, uint32_t counter,
                     std::string text);

}  // namespace elastic
