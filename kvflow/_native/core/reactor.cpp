#include "core/reactor.h"

#include <algorithm>
#include <cmath>

namespace kvflow {

Reactor::Reactor(Monitor& monitor) : monitor_(monitor), poller_(monitor) {
  Monitor::Lock lock(monitor_);
  thread_ = start_thread("kvflow-reactor", [this] { run(); });
}

void Reactor::poll(std::function<bool()> step) {
  polled_.push_back(std::move(step));
  wake_by(0);
}

void Reactor::stop() {
  if (!thread_.joinable()) return;
  {
    Monitor::Lock lock(monitor_);
    stopping_ = true;
    poller_.wake();
  }
  thread_.join();
  polled_.clear();
}

void Reactor::wake_by(Seconds when) {
  if (when >= asleep_until_ || std::this_thread::get_id() == thread_.get_id()) return;
  asleep_until_ = 0;
  poller_.wake();
}

void Reactor::run() {
  constexpr Seconds kMaxSleep = 3600;
  std::vector<std::function<bool()>> steps;
  Monitor::Lock lock(monitor_);
  while (!stopping_) {
    monitor_.run_deferred();
    asleep_until_ = !polled_.empty() ? 0 : timers_.empty() ? kNever : timers_.begin()->first;
    const Seconds sleep = std::clamp(asleep_until_ - now(), 0.0, kMaxSleep);
    poller_.dispatch(static_cast<int>(std::ceil(sleep * 1000)), 32);
    asleep_until_ = 0;
    fire_timers();
    steps.swap(polled_);
    for (auto& step : steps) {
      if (step()) polled_.push_back(std::move(step));
    }
    steps.clear();
  }
}

void Reactor::fire_timers() {
  const Seconds time = now();
  while (!timers_.empty() && timers_.begin()->first <= time) {
    Timer& timer = *timers_.begin()->second;
    const auto callback = std::move(timer.callback_);
    timer.clear();
    callback();
  }
}

void Timer::set(Seconds when, std::function<void()> callback) {
  clear();
  if (when == kNever) return;
  callback_ = std::move(callback);
  entry_ = reactor_.timers_.emplace(when, this);
  reactor_.wake_by(when);
}

void Timer::clear() {
  if (entry_) reactor_.timers_.erase(*entry_);
  entry_.reset();
}

}  // namespace kvflow
