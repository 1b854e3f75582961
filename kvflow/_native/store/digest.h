// SipHash-2-4 with 128 bits of output. Disks hold these digests, so this never changes.
#pragma once

#include <cstring>
#include <string_view>

#include "store/record.h"

namespace kvflow::store {

inline Key digest(Key scope, std::string_view text) {
  uint64_t v0 = scope.low ^ 0x736f6d6570736575, v1 = scope.high ^ 0x646f72616e646f6d ^ 0xee,
           v2 = scope.low ^ 0x6c7967656e657261, v3 = scope.high ^ 0x7465646279746573;
  const auto rotated = [](uint64_t word, int bits) { return word << bits | word >> (64 - bits); };
  const auto mix = [&](int rounds) {
    while (rounds-- > 0) {
      v0 += v1, v1 = rotated(v1, 13) ^ v0, v0 = rotated(v0, 32);
      v2 += v3, v3 = rotated(v3, 16) ^ v2;
      v0 += v3, v3 = rotated(v3, 21) ^ v0;
      v2 += v1, v1 = rotated(v1, 17) ^ v2, v2 = rotated(v2, 32);
    }
    return v0 ^ v1 ^ v2 ^ v3;
  };
  const auto absorb = [&](uint64_t word) { v3 ^= word, mix(2), v0 ^= word; };

  uint64_t last = uint64_t{text.size()} << 56;
  for (uint64_t word; text.size() >= sizeof word; text.remove_prefix(sizeof word)) {
    std::memcpy(&word, text.data(), sizeof word);
    absorb(word);
  }
  for (size_t at = 0; at < text.size(); ++at) last |= uint64_t{static_cast<uint8_t>(text[at])} << 8 * at;
  absorb(last);
  v2 ^= 0xee;
  const uint64_t low = mix(4);
  v1 ^= 0xdd;
  return {low, mix(4)};
}

}  // namespace kvflow::store
