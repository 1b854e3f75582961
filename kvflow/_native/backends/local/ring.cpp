#include "backends/local/ring.h"

namespace kvflow {

// New shared memory is all zeros, which is an empty ring.
struct RingStream::Ring {
  static constexpr size_t kNbytes = 256 << 10;

  alignas(128) std::atomic<uint64_t> written;
  alignas(128) std::atomic<uint64_t> taken;
  alignas(128) std::atomic<bool> reader_asleep;
  std::atomic<bool> writer_asleep;
  std::atomic<bool> closed;
  alignas(128) char bytes[kNbytes];

  size_t held() const { return std::min<uint64_t>(written - taken, kNbytes); }
};

size_t RingStream::segment_nbytes() { return sizeof(Ring); }

RingStream::RingStream(Poller& poller, Socket socket, std::unique_ptr<Segment> ours,
                       std::unique_ptr<Mapping> theirs)
    : poller_(poller),
      socket_(std::move(socket)),
      ours_(std::move(ours)),
      theirs_(std::move(theirs)),
      out_(*reinterpret_cast<Ring*>(ours_->data())),
      in_(*reinterpret_cast<Ring*>(theirs_->data())) {
  ours_->withdraw();
}

RingStream::~RingStream() {
  out_.closed = true;
  poller_.forget(socket_.fd());
}

void RingStream::open(std::function<void()> ready) {
  poller_.watch(socket_.fd(), EPOLLIN, [this, ready = std::move(ready)] {
    char wakeups[64];
    if (socket_status_.ok()) socket_status_ = attempt([&] { socket_.receive(wakeups, sizeof wakeups); });
    ready();
  });
}

bool RingStream::arm(bool reading, bool writing) {
  if (in_.reader_asleep != reading) in_.reader_asleep = reading;
  if (out_.writer_asleep != writing) out_.writer_asleep = writing;
  return (reading && in_.held() > 0) || (writing && out_.held() < Ring::kNbytes);
}

void RingStream::wake_if(std::atomic<bool>& asleep) {
  if (asleep && asleep.exchange(false)) attempt([&] { socket_.send("!", 1); });
}

size_t RingStream::read(char* into, size_t capacity) {
  const size_t nbytes = std::min(capacity, in_.held());
  if (nbytes == 0) {
    if (!socket_status_.ok()) throw Failure(socket_status_);
    return 0;
  }
  const size_t start = in_.taken % Ring::kNbytes, first = std::min(nbytes, Ring::kNbytes - start);
  std::memcpy(into, in_.bytes + start, first);
  std::memcpy(into + first, in_.bytes, nbytes - first);
  in_.taken += nbytes;
  wake_if(in_.writer_asleep);
  return nbytes;
}

size_t RingStream::write(std::string_view bytes) {
  const size_t nbytes = std::min(bytes.size(), Ring::kNbytes - out_.held());
  const size_t start = out_.written % Ring::kNbytes, first = std::min(nbytes, Ring::kNbytes - start);
  std::memcpy(out_.bytes + start, bytes.data(), first);
  std::memcpy(out_.bytes, bytes.data() + first, nbytes - first);
  out_.written += nbytes;
  wake_if(out_.reader_asleep);
  return nbytes;
}

bool RingStream::hung_up() { return left() || socket_.hung_up(); }

bool RingStream::left() { return in_.closed; }

}  // namespace kvflow
