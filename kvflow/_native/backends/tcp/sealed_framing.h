// An encrypted lane. Bytes are sealed and opened in a buffer that stays in the CPU's cache, so most of a
// slice lands before its tag is checked. It is whole only once that has been.
#pragma once

#include "backends/tcp/cipher.h"
#include "backends/tcp/framing.h"

namespace kvflow {

class SealedFraming : public Framing {
 public:
  SealedFraming(Workers& workers, const std::shared_ptr<Tls>& tls,
                uint64_t nbytes_per_key = Cipher::kNbytesPerKey)
      : Framing(workers),
        out_(tls, Cipher::Way::kOut, nbytes_per_key),
        in_(tls, Cipher::Way::kIn, nbytes_per_key) {}

 private:
  void begin_sending(uint8_t follows) override;
  void begin_receiving(uint8_t follows) override;
  size_t send_some(Socket& socket, const End* src, uint64_t offset, size_t limit) override;
  size_t receive_some(Socket& socket, const End* dst, uint64_t offset, size_t limit) override;
  bool finish_sending(Socket& socket) override;
  bool finish_receiving(Socket& socket) override;

  bool flush(Socket& socket);

  Cipher out_, in_;
  Buffer unsent_;  // What was sealed, and the socket did not take.
  bool tagged_ = false;
  Cipher::Tag tag_;
  size_t tag_nbytes_ = 0;
};

}  // namespace kvflow
