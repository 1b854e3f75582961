// A lane that is not encrypted. The kernel moves its bytes to and from the blocks themselves.
#pragma once

#include "backends/tcp/framing.h"
#include "backends/tcp/pipe.h"

namespace kvflow {

// It is made and destroyed under the lock.
class PlainFraming : public Framing {
 public:
  PlainFraming(Workers& workers, std::shared_ptr<Pipes> pipes) : Framing(workers), pipes_(std::move(pipes)) {}
  ~PlainFraming() override { pipes_->give_back(std::move(pipe_)); }

  void before_sending() override;
  void after_sending() override;

 private:
  size_t send_some(Socket& socket, const End* src, uint64_t offset, size_t limit) override;
  size_t receive_some(Socket& socket, const End* dst, uint64_t offset, size_t limit) override;
  bool finish_sending(Socket& socket) override { return !pipe_ || pipe_->drain(socket); }

  const std::shared_ptr<Pipes> pipes_;
  std::unique_ptr<Pipe> pipe_;
};

}  // namespace kvflow
