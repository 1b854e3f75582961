#include "core/poller.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <sys/eventfd.h>

#include "core/status.h"

namespace kvflow {
namespace {

int control(int epoll, int action, int fd, uint32_t events) {
  epoll_event event{};
  event.events = events;
  event.data.fd = fd;
  return epoll_ctl(epoll, action, fd, &event);
}

}  // namespace

Poller::Poller(Monitor& monitor)
    : monitor_(monitor),
      epoll_(epoll_create1(EPOLL_CLOEXEC), "creating an epoll descriptor"),
      wakeups_(EFD_SEMAPHORE) {
  watch(wakeups_.fd(), EPOLLIN, [] {});
}

void Poller::watch(int fd, uint32_t events, Handler handler) {
  if (control(epoll_.get(), EPOLL_CTL_ADD, fd, events) < 0) {
    throw system_failure(Code::kCapacity, "watching a descriptor");
  }
  handlers_[fd] = std::make_shared<Handler>(std::move(handler));
}

void Poller::change(int fd, uint32_t events) { control(epoll_.get(), EPOLL_CTL_MOD, fd, events); }

void Poller::forget(int fd) {
  if (handlers_.erase(fd)) control(epoll_.get(), EPOLL_CTL_DEL, fd, 0);
}

void Poller::wake() {
  monitor_.after_unlock([this] { wakeups_.signal(); });
}

bool Poller::dispatch(int timeout_ms, int limit) {
  constexpr int kMaxEvents = 32;
  epoll_event events[kMaxEvents];
  int count;
  bool woken = false;
  {
    Monitor::Unlock unlock(monitor_);
    count = epoll_wait(epoll_.get(), events, std::min(limit, kMaxEvents), timeout_ms);
    if (count == 0 && timeout_ms == 0) sched_yield();
    for (int i = 0; i < count; ++i) woken |= events[i].data.fd == wakeups_.fd() && wakeups_.clear();
  }
  for (int i = 0; i < count; ++i) {
    const auto found = handlers_.find(events[i].data.fd);
    if (found == handlers_.end()) continue;
    const auto handler = found->second;  // A copy, since the handler may call `forget`.
    (*handler)();
  }
  return woken;
}

EventFd::EventFd(int flags) : fd_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK | flags), "creating an eventfd") {}

void EventFd::signal() { eventfd_write(fd(), 1); }

bool EventFd::clear() {
  eventfd_t count;
  return eventfd_read(fd(), &count) == 0;
}

std::thread start_thread(const char* name, std::function<void()> body) {
  struct Masked {
    Masked() {
      sigset_t all;
      sigfillset(&all);
      for (int fault : {SIGSEGV, SIGBUS, SIGILL, SIGFPE}) sigdelset(&all, fault);
      pthread_sigmask(SIG_SETMASK, &all, &before);
    }
    ~Masked() { pthread_sigmask(SIG_SETMASK, &before, nullptr); }
    sigset_t before;
  } masked;
  try {
    std::thread thread([body = std::move(body)] { body(); });
    pthread_setname_np(thread.native_handle(), name);
    return thread;
  } catch (const std::system_error& error) {
    throw Failure(Code::kCapacity, std::string("starting a thread: ") + error.what());
  }
}

}  // namespace kvflow
