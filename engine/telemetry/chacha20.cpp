#include "telemetry/chacha20.h"

#include <algorithm>
#include <bit>

namespace elastic {
namespace {

static_assert(std::endian::native == std::endian::little, "keys and nonces are read as words");

using Block = std::array<uint32_t, 16>;

void quarter_round(uint32_t& a, uint32_t& b, uint32_t& c, uint32_t& d) {
  d = std::rotl(d ^ (a += b), 16);
  b = std::rotl(b ^ (c += d), 12);
  d = std::rotl(d ^ (a += b), 8);
  b = std::rotl(b ^ (c += d), 7);
}

Block key_stream(const Block& state) {
  Block x = state;
  for (int round = 0; round < 20; ++round) {
    const int slant = round % 2;  // Columns and diagonals take turns.
    for (int i = 0; i < 4; ++i) {
      quarter_round(x[i], x[4 + (i + slant) % 4], x[8 + (i + 2 * slant) % 4],
                    x[12 + (i + 3 * slant) % 4]);
    }
  }
  for (size_t i = 0; i < x.size(); ++i) x[i] += state[i];
  return x;
}

}  // namespace

std::string chacha20(const CipherKey& key, const CipherNonce& nonce, uint32_t counter,
                     std::string text) {
  Block state{0x61707865, 0x3320646e, 0x79622d32, 0x6b206574};
  std::copy(key.begin(), key.end(), state.begin() + 4);
  std::copy(nonce.begin(), nonce.end(), state.begin() + 13);
  for (size_t at = 0; at < text.size(); at += sizeof(Block)) {
    state[12] = counter++;
    const Block stream = key_stream(state);
    const auto* bytes = reinterpret_cast<const char*>(stream.data());
    for (size_t i = 0; i < std::min(sizeof(Block), text.size() - at); ++i) text[at + i] ^= bytes[i];
  }
  return text;
}

}  // namespace elastic
