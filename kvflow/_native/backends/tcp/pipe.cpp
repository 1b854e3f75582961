#include "backends/tcp/pipe.h"

#include <fcntl.h>
#include <unistd.h>

#include "core/status.h"

namespace kvflow {

Pipe::Pipe() {
  int ends[2] = {-1, -1};
  if (pipe2(ends, O_CLOEXEC | O_NONBLOCK) < 0) throw system_failure(Code::kCapacity, "creating a pipe");
  out_ = Fd(ends[0], "creating a pipe");
  in_ = Fd(ends[1], "creating a pipe");
  if (fcntl(in_.get(), F_SETPIPE_SZ, kNbytes) < 0) throw system_failure(Code::kCapacity, "sizing a pipe");
}

size_t Pipe::fill(iovec* vectors, int count) {
  return held_ = std::max<ssize_t>(vmsplice(in_.get(), vectors, count, SPLICE_F_NONBLOCK), 0);
}

bool Pipe::drain(Socket& socket) {
  if (held_ > 0) held_ -= socket.splice(out_.get(), held_);
  return empty();
}

std::unique_ptr<Pipe> Pipes::borrow() {
  if (idle_.empty() && lent_ < kMaxPipes && !refused_) {
    refused_ = !attempt([&] { idle_.push_back(std::make_unique<Pipe>()); }).ok();
  }
  if (idle_.empty()) return nullptr;
  auto pipe = std::move(idle_.back());
  idle_.pop_back();
  ++lent_;
  return pipe;
}

void Pipes::trim() {
  idle_.clear();
  refused_ = false;
}

void Pipes::give_back(std::unique_ptr<Pipe> pipe) {
  if (!pipe) return;
  --lent_;
  if (pipe->empty()) idle_.push_back(std::move(pipe));
}

}  // namespace kvflow
