#include "backends/tcp/sealed_framing.h"

#include "host/scratch.h"
#include "host/wide_copy.h"

namespace kvflow {

void SealedFraming::begin_sending(uint8_t follows) {
  out_.begin(follows);
  tagged_ = false;
}

void SealedFraming::begin_receiving(uint8_t follows) {
  in_.begin(follows);
  tag_nbytes_ = 0;
}

size_t SealedFraming::send_some(Socket& socket, const End* src, uint64_t offset, size_t limit) {
  if (!flush(socket)) return 0;
  const Run staged{scratch(), std::min(limit, kScratchNbytes)};
  if (src) {
    src->cursor(offset).gather(staged.at, staged.nbytes);
  } else {
    std::memset(staged.at, 0, staged.nbytes);
  }
  out_.update(staged.at, staged.nbytes);
  const size_t sent = socket.send(staged.at, staged.nbytes);
  unsent_.put_raw({staged.at + sent, staged.nbytes - sent});
  return staged.nbytes;
}

size_t SealedFraming::receive_some(Socket& socket, const End* dst, uint64_t offset, size_t limit) {
  const Run staged{scratch(), socket.receive(scratch(), std::min(limit, kScratchNbytes))};
  if (staged.nbytes == 0) return 0;
  in_.update(staged.at, staged.nbytes);
  if (dst) {
    Cursor cursor = dst->cursor(offset);
    stream_runs(cursor, &staged, 1);
  }
  return staged.nbytes;
}

bool SealedFraming::finish_sending(Socket& socket) {
  if (!std::exchange(tagged_, true)) unsent_.put(out_.tag());
  if (!flush(socket)) return false;
  unsent_ = {};  // An idle lane holds no buffer.
  return true;
}

bool SealedFraming::finish_receiving(Socket& socket) {
  tag_nbytes_ += socket.receive(tag_.data() + tag_nbytes_, tag_.size() - tag_nbytes_);
  if (tag_nbytes_ < tag_.size()) return false;
  in_.check(tag_);
  return true;
}

bool SealedFraming::flush(Socket& socket) {
  if (!unsent_.empty()) unsent_.consume(socket.send(unsent_.data(), unsent_.size()));
  return unsent_.empty();
}

}  // namespace kvflow
