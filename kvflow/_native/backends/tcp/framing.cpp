#include "backends/tcp/framing.h"

namespace kvflow {

template <class Step>
bool Framing::move_bytes(Progress& progress, Step step) {
  const YieldPolicy& policy = workers_.yield_policy();
  while (progress.left > 0) {
    const size_t nbytes = step(std::min(progress.left, policy.step_nbytes()));
    if (nbytes == 0) return false;
    policy.yield_if_due();
    progress.offset += nbytes;
    progress.left -= nbytes;
  }
  return true;
}

bool Framing::send(Socket& socket, Progress& progress, const End* src) {
  if (!progress.announced) {
    const uint8_t follows = src != nullptr;
    if (!socket.send(&follows, 1)) return false;
    progress.announced = true;
    if (!follows) progress.left = 0;
    begin_sending(follows);
  }
  const auto step = [&](size_t limit) { return send_some(socket, src, progress.offset, limit); };
  return move_bytes(progress, step) && finish_sending(socket);
}

bool Framing::receive(Socket& socket, Progress& progress, const End* dst) {
  if (!progress.announced) {
    uint8_t follows;
    if (!socket.receive(&follows, 1)) return false;
    if (dst) workers_.move_near(dst->cursor(progress.offset).next(1).at);
    progress.announced = true;
    progress.withheld = !follows;
    if (!follows) progress.left = 0;
    begin_receiving(follows);
  }
  const auto step = [&](size_t limit) { return receive_some(socket, dst, progress.offset, limit); };
  return move_bytes(progress, step) && finish_receiving(socket);
}

}  // namespace kvflow
