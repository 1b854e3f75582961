#include "core/tls_stream.h"

namespace kvflow {
namespace {

// An inline transfer goes in one write.
constexpr size_t kSealNbytes = 80 << 10;
// Forgetting the boundaries that have been delivered takes a system call.
constexpr size_t kBoundariesPerSweep = 256;

}  // namespace

bool TlsStream::arm(bool reading, bool writing) {
  return carrier_->arm(reading, writing) || (reading && (!unread_.empty() || !ended_.ok()));
}

size_t TlsStream::read(char* into, size_t capacity) {
  for (size_t fresh = capacity; fresh == capacity && unread_.size() < capacity && ended_.ok();) {
    ended_ = attempt([&] {
      fresh = carrier_->read(into, capacity);
      if (fresh > 0) tls_->open({into, fresh}, unread_);
    });
  }
  if (unread_.empty() && !ended_.ok()) throw Failure(ended_);
  const size_t nbytes = unread_.view().copy(into, capacity);
  unread_.consume(nbytes);
  return nbytes;
}

size_t TlsStream::write(std::string_view bytes) {
  size_t written = 0;
  while (written < bytes.size()) {
    if (sealing_ == 0) {
      const std::string_view plain = bytes.substr(written, kSealNbytes);
      if (Status status = attempt([&] { tls_->seal(plain, unsent_); }); !status.ok()) {
        if (ended_.ok()) ended_ = std::move(status);
        if (!unsent_.empty()) unsent_.consume(carrier_->write(unsent_.view()));
        return bytes.size();
      }
      sealing_ = plain.size();
    }
    const size_t sent = carrier_->write(unsent_.view());
    unsent_.consume(sent);
    sent_ += sent;
    if (!unsent_.empty()) break;
    written += sealing_;
    written_.push_back({written_.back().plain + std::exchange(sealing_, 0), sent_});
    if (written_.size() % kBoundariesPerSweep == 0) written_.erase(written_.begin(), last_delivered());
  }
  return written;
}

// The peer can read nothing of a record until it has all of it.
size_t TlsStream::undelivered() const { return written_.back().plain - last_delivered()->plain; }

std::deque<TlsStream::Boundary>::const_iterator TlsStream::last_delivered() const {
  const uint64_t delivered = sent_ - std::min<uint64_t>(carrier_->undelivered(), sent_);
  const auto arrived = [&](const Boundary& boundary) { return boundary.sealed <= delivered; };
  return std::partition_point(written_.begin() + 1, written_.end(), arrived) - 1;
}

}  // namespace kvflow
