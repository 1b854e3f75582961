// AES-128-GCM over the slices that go one way on a lane. Each slice is one message.
#pragma once

#include <array>

#include "core/tls.h"

namespace kvflow {

class Cipher {
 public:
  using Tag = std::array<char, 16>;
  enum class Way { kOut, kIn };

  // Well within what RFC 8446 allows one AES-GCM key.
  static constexpr uint64_t kNbytesPerKey = uint64_t{64} << 30;

  // Its keys are exported from the lane's own TLS handshake.
  Cipher(std::shared_ptr<Tls> tls, Way way, uint64_t nbytes_per_key);

  // Starts the next slice. `header` travels as it is, and the tag covers it.
  void begin(uint8_t header);
  // Encrypts or decrypts the next bytes, in place.
  void update(char* bytes, size_t nbytes);
  Tag tag();
  // Throws unless the slice is, byte for byte, the one that the other end sent in this place.
  void check(Tag tag);

 private:
  void next_key(const openssl::Use& ssl);

  const std::shared_ptr<Tls> tls_;
  const bool sealing_;
  const uint64_t nbytes_per_key_;
  std::unique_ptr<void, openssl::Free<&openssl::Library::EVP_CIPHER_CTX_free>> context_;
  std::array<char, 12> nonce_mask_;
  uint64_t keys_ = 0, slices_ = 0, nbytes_ = 0;  // The last two are under this key.
};

}  // namespace kvflow
