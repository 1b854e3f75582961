#include "device/npu.h"

#include "device/acl.h"

namespace kvflow {

Npu::Npu(Runtime& runtime, int device, Seconds patience)
    : Mover(runtime, {"npu", "npu", Mode::kUnattended, Accelerator::kBufferNbytes, 8}),
      device_(device),
      patience_(patience),
      lanes_{{acl::kHostToDevice, {}}, {acl::kDeviceToHost, {}}, {acl::kDeviceToDevice, {}}},
      copies_(device),
      thread_(std::make_unique<Workers>(runtime.monitor, 1, "kvflow-npu")) {}

void Npu::offload(std::function<void()> work, std::function<void(const Status&)> done) {
  thread_->run(
      [this, pending = PendingWork(runtime_.monitor), work = std::move(work), done = std::move(done)] {
        Status status;
        {
          Monitor::Unlock unlock(runtime_.monitor);
          status = attempt([&] {
            enter(false);
            work();
          });
        }
        if (done) done(status);
      });
}

// torch_npu makes its context stop at the first failure, so our streams need one of their own. Events, keys
// and pinned memory are shared with others, and stay in the default one.
void Npu::enter(bool own_context) {
  const auto& lib = acl::library();
  if (own_context && !context_) {
    entered_ = nullptr;
    acl::check(lib.aclrtCreateContext(&context_, device_), "making a context");
  }
  void* const wanted = own_context ? context_ : default_context(device_);
  if (wanted != entered_) acl::check(lib.aclrtSetCurrentContext(wanted), "entering a context");
  entered_ = wanted;
}

void Npu::shut_down() {
  {
    Monitor::Lock lock(runtime_.monitor);
    offload([this] {
      if (!context_) return;
      enter(true);
      for (Lane& lane : lanes_) {
        if (lane.stream) acl::library().aclrtDestroyStream(lane.stream);
      }
      acl::library().aclrtDestroyContext(context_);
    });
  }
  thread_.reset();
}

bool Npu::reaches(int other) {
  if (other == device_) return true;
  const auto [known, is_new] = peers_.try_emplace(other, false);
  if (is_new) {
    attempt([&, known = known] {
      const OnDevice here(device_);
      int32_t can = 0;
      acl::check(acl::library().aclrtDeviceCanAccessPeer(&can, device_, other), "asking for peer access");
      if (can) acl::check(acl::library().aclrtDeviceEnablePeerAccess(other, 0), "enabling peer access");
      known->second = can;
    });
  }
  return known->second;
}

void Npu::post(const Slice& slice) {
  if (!failure_.ok()) return landed(slice, failure_);
  lanes_[slice.move->src.device().on_host()   ? 0
         : slice.move->dst.device().on_host() ? 1
                                              : 2]
      .waiting.push_back(slice);
  schedule();
}

void Npu::fence(Move& move) {
  // A copy that has been queued on a stream cannot be taken back alone, so it is waited for.
  for (Lane& lane : lanes_) {
    for (const Slice& slice : std::exchange(lane.waiting, {}))
      slice.move == &move ? landed(slice) : lane.waiting.push_back(slice);
  }
}

void Npu::after(std::shared_ptr<StreamGate> gate, std::shared_ptr<Operation> waiter,
                std::function<void(const Status&)> passed) {
  if (!failure_.ok()) return passed(failure_);
  waiters_[gate->stream].emplace(gate->number, Waiter{gate, std::move(waiter), std::move(passed)});
  idle_turns_ = 0;
  schedule();
}

void Npu::schedule() {
  if (std::exchange(scheduled_, true)) return;
  thread_->run([this, pending = PendingWork(runtime_.monitor)] {
    const auto busy = [this] {
      return std::any_of(lanes_, lanes_ + 3, [](const Lane& lane) { return !lane.waiting.empty(); });
    };
    // ACL gives no descriptor for an event, so gates are polled while any is shut: often at first, then less.
    if (!busy()) {
      const int pause_us = 10 * std::exchange(idle_turns_, std::min(idle_turns_ + 1, 50));
      Monitor::Unlock unlock(runtime_.monitor);
      std::this_thread::sleep_for(std::chrono::microseconds(pause_us));
    }
    watch_gates();
    copy_some();
    scheduled_ = false;
    if (busy() || !waiters_.empty()) schedule();
  });
}

void Npu::watch_gates() {
  for (auto stream = waiters_.begin(); stream != waiters_.end();) {
    auto& queue = stream->second;
    while (!queue.empty()) {
      const auto first = queue.begin();
      const Waiter waiter = first->second;
      bool passed = true;
      Status status;
      if (!waiter.operation->concluded()) {
        Monitor::Unlock unlock(runtime_.monitor);
        status = attempt([&] {
          enter(false);
          passed = waiter.gate->passed();
        });
      }
      if (!passed) break;
      queue.erase(first);
      if (!waiter.operation->concluded()) waiter.passed(status);
    }
    stream = queue.empty() ? waiters_.erase(stream) : std::next(stream);
  }
}

void Npu::copy_some() {
  struct Turn {
    Lane& lane;
    Slice slice;
    Status status;
  };
  std::vector<Turn> turns;
  for (Lane& lane : lanes_) {
    if (lane.waiting.empty()) continue;
    turns.push_back({lane, lane.waiting.front(), {}});
    lane.waiting.pop_front();
  }
  for (Turn& turn : turns) {
    Monitor::Unlock unlock(runtime_.monitor);
    turn.status = attempt([&] {
      enter(true);
      if (!turn.lane.stream)
        acl::check(acl::library().aclrtCreateStream(&turn.lane.stream), "making a stream");
      copies_.issue(turn.slice, turn.lane.kind, turn.lane.stream, [&] { synchronize(turn.lane); });
    });
  }
  for (Turn& turn : turns) {
    if (turn.lane.stream) {
      Monitor::Unlock unlock(runtime_.monitor);
      // A stream goes on after a failed copy, so only this says whether they all worked.
      const Status status = attempt([&] { synchronize(turn.lane); });
      if (turn.status.ok()) turn.status = status;
    }
    if (!turn.status.ok()) turn.status.text = "on npu:" + std::to_string(device_) + ", " + turn.status.text;
    landed(turn.slice, turn.status);
  }
}

void Npu::synchronize(Lane& lane) {
  const auto& lib = acl::library();
  const auto wait = [&, ms = static_cast<int32_t>(std::clamp(patience_ * 1000, 1.0, 3.6e6))] {
    return lib.aclrtSynchronizeStreamWithTimeout(lane.stream, ms);
  };
  const int code = wait();
  if (code == acl::kSuccess) return;
  // An error may come back before the stream is idle, so it is stopped, and destroying it waits for that.
  const Status why = attempt([&] { acl::check(code, "a copy"); });
  if (lib.aclrtStreamAbort(lane.stream) != acl::kSuccess || wait() == acl::kStreamTimedOut) {
    give_up();
    while (wait() == acl::kStreamTimedOut) continue;
  }
  lib.aclrtDestroyStream(std::exchange(lane.stream, nullptr));
  lib.aclGetRecentErrMsg();
  throw Failure(why);
}

void Npu::give_up() {
  Monitor::Lock lock(runtime_.monitor);
  failure_ = {Code::kDevice,
              "npu:" + std::to_string(device_) +
                  " will not stop a copy; its call waits for that, and new calls on the device fail"};
  Event event;
  event.kind = Event::Kind::kFailed;
  event.status = failure_;
  runtime_.events.post(std::move(event));
  for (Lane& lane : lanes_) {
    for (const Slice& slice : std::exchange(lane.waiting, {})) landed(slice, failure_);
  }
  for (const auto& [stream, queue] : waiters_) {
    for (const auto& [number, waiter] : queue) {
      if (!waiter.operation->concluded()) waiter.passed(failure_);
    }
  }
}

}  // namespace kvflow
