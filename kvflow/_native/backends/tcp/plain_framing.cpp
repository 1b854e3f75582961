#include "backends/tcp/plain_framing.h"

#include "host/scratch.h"
#include "host/wide_copy.h"

namespace kvflow {
namespace {

constexpr int kVectors = 256;

}  // namespace

void PlainFraming::before_sending() {
  if (!pipe_) pipe_ = pipes_->borrow();
}

void PlainFraming::after_sending() {
  if (pipe_ && pipe_->empty()) pipes_->give_back(std::move(pipe_));
}

size_t PlainFraming::send_some(Socket& socket, const End* src, uint64_t offset, size_t limit) {
  if (pipe_ && !pipe_->drain(socket)) return 0;
  const size_t staged = std::min(limit, kScratchNbytes);
  if (!src) return socket.send(std::memset(scratch(), 0, staged), staged);
  Cursor cursor = src->cursor(offset);
  iovec vectors[kVectors];
  const auto batch = Cursor(cursor).fill(vectors, kVectors, limit);
  if (short_runs(batch, kVectors)) {
    cursor.gather(scratch(), staged);
    return socket.send(scratch(), staged);
  }
  const size_t lent = pipe_ ? pipe_->fill(vectors, batch.count) : 0;
  return lent ? lent : socket.send(vectors, batch.count);
}

size_t PlainFraming::receive_some(Socket& socket, const End* dst, uint64_t offset, size_t limit) {
  if (!dst) return socket.receive(scratch(), std::min(limit, kScratchNbytes));
  Cursor cursor = dst->cursor(offset);
  iovec vectors[kVectors];
  const auto batch = Cursor(cursor).fill(vectors, kVectors, limit);
  if (!short_runs(batch, kVectors)) return socket.receive(vectors, batch.count);
  const size_t received = socket.receive(scratch(), std::min(limit, kScratchNbytes));
  const Run staged{scratch(), received};
  stream_runs(cursor, &staged, 1);
  return received;
}

}  // namespace kvflow
