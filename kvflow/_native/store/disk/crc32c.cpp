#include "store/disk/crc32c.h"

#include <cstring>

#if defined(__x86_64__)
#include <nmmintrin.h>
#elif defined(__aarch64__)
#include <sys/auxv.h>
#endif

namespace kvflow::store::disk {
namespace {

// A checksum is a polynomial modulo this one, with the highest bit for x^0.
constexpr uint32_t kPolynomial = 0x82f63b78, kOne = 1u << 31;

constexpr uint32_t multiply(uint32_t a, uint32_t b) {
  uint32_t product = 0;
  for (; a != 0; a <<= 1) {
    if (a & kOne) product ^= b;
    b = (b >> 1) ^ (b & 1 ? kPolynomial : 0);
  }
  return product;
}

// What `nbytes` zeros multiply a checksum by.
constexpr uint32_t factor(uint64_t nbytes) {
  uint32_t result = kOne;
  for (uint32_t square = kOne >> 8; nbytes != 0; nbytes >>= 1, square = multiply(square, square)) {
    if (nbytes & 1) result = multiply(result, square);
  }
  return result;
}

// Multiplies by one factor, with a look-up for each byte.
class Shift {
 public:
  constexpr explicit Shift(uint64_t nbytes) {
    const uint32_t by = factor(nbytes);
    for (uint32_t i = 0; i < 1024; ++i) table_[i / 256][i % 256] = multiply(by, (i % 256) << (i / 256 * 8));
  }
  uint32_t operator()(uint32_t crc) const {
    return table_[0][crc & 255] ^ table_[1][crc >> 8 & 255] ^ table_[2][crc >> 16 & 255] ^
           table_[3][crc >> 24];
  }

 private:
  uint32_t table_[4][256] = {};
};

template <class Word>
Word load(const char* at) {
  Word word;
  std::memcpy(&word, at, sizeof word);
  return word;
}

#if defined(__x86_64__)

#define KVFLOW_CRC_TARGET __attribute__((target("sse4.2")))
bool has_instruction() { return __builtin_cpu_supports("sse4.2"); }
KVFLOW_CRC_TARGET inline uint32_t step(uint32_t crc, uint64_t word) { return _mm_crc32_u64(crc, word); }

#elif defined(__aarch64__)

#define KVFLOW_CRC_TARGET
bool has_instruction() { return getauxval(AT_HWCAP) & HWCAP_CRC32; }
// Compilers disagree on how one function asks for the extension, but their assemblers do not.
inline uint32_t step(uint32_t crc, uint64_t word) {
  asm(".arch_extension crc\n\tcrc32cx %w0, %w0, %x1" : "+r"(crc) : "r"(word));
  return crc;
}

#endif

#ifdef KVFLOW_CRC_TARGET

// The instruction takes three cycles and one can begin in each, so three lanes run side by side.
KVFLOW_CRC_TARGET uint32_t hardware_crc32c(std::string_view bytes, uint32_t crc) {
  constexpr size_t kLane = 1360;  // Three nearly fill a page.
  static const Shift past_lane(kLane);
  crc = ~crc;
  for (; bytes.size() >= 3 * kLane; bytes.remove_prefix(3 * kLane)) {
    uint32_t second = 0, third = 0;
    for (const char *at = bytes.data(), *end = at + kLane; at < end; at += 8) {
      crc = step(crc, load<uint64_t>(at));
      second = step(second, load<uint64_t>(at + kLane));
      third = step(third, load<uint64_t>(at + 2 * kLane));
    }
    crc = past_lane(past_lane(crc) ^ second) ^ third;
  }
  for (; bytes.size() >= 8; bytes.remove_prefix(8)) crc = step(crc, load<uint64_t>(bytes.data()));
  return portable_crc32c(bytes, ~crc);
}

#endif

}  // namespace

uint32_t portable_crc32c(std::string_view bytes, uint32_t crc) {
  static const Shift past_word(4), past_byte(1);
  crc = ~crc;
  for (; bytes.size() >= 4; bytes.remove_prefix(4)) crc = past_word(crc ^ load<uint32_t>(bytes.data()));
  for (const uint8_t byte : bytes) crc = past_byte(crc ^ byte);
  return ~crc;
}

uint32_t crc32c(std::string_view bytes, uint32_t crc) {
#ifdef KVFLOW_CRC_TARGET
  static const bool in_hardware = has_instruction();
  if (in_hardware) return hardware_crc32c(bytes, crc);
#endif
  return portable_crc32c(bytes, crc);
}

uint32_t crc32c_share(uint32_t crc, uint64_t nbytes_after) { return multiply(factor(nbytes_after), crc); }

}  // namespace kvflow::store::disk
