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
  char* const sealed = scratch();
  const size_t nbytes = std::min(limit, kScratchNbytes);
  if (src) {
    Cursor cursor = src->cursor(offset);
    if (getenv("A")) {
      cursor.gather(sealed, nbytes);
      out_.update(sealed, sealed, nbytes);
    } else
      for (size_t done = 0; done < nbytes;) {
        const Run run = cursor.next(nbytes - done);
        out_.update(sealed + done, run.at, run.nbytes);
        done += run.nbytes;
      }
  } else {
    out_.update(sealed, static_cast<char*>(std::memset(sealed, 0, nbytes)), nbytes);
  }
  const size_t sent = socket.send(sealed, nbytes);
  unsent_.put_raw({sealed + sent, nbytes - sent});
  return nbytes;
}

size_t SealedFraming::receive_some(Socket& socket, const End* dst, uint64_t offset, size_t limit) {
  char* const sealed = scratch();
  const size_t nbytes = socket.receive(sealed, std::min(limit, kScratchNbytes));
  if (nbytes == 0) return 0;
  if (!dst || getenv("B")) {
    in_.update(sealed, sealed, nbytes);
    if (!dst) return nbytes;
    Cursor cursor = dst->cursor(offset);
    const Run staged{sealed, nbytes};
    stream_runs(cursor, &staged, 1);
    return nbytes;
  }
  Cursor cursor = dst->cursor(offset);
  for (size_t done = 0; done < nbytes;) {
    const Run run = cursor.next(nbytes - done);
    in_.update(run.at, sealed + done, run.nbytes);
    done += run.nbytes;
  }
  return nbytes;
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
