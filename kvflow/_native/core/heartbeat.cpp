#include "core/heartbeat.h"

#include <fcntl.h>
#include <sys/socket.h>

#include <cerrno>

#include "core/poller.h"

namespace kvflow {
namespace {

// A full socket is rare, so trying it again on a timer saves the descriptor that would wake a poll.
constexpr Seconds kRetryInterval = 0.005;

}  // namespace

Heartbeat::Heartbeat(int socket, std::shared_ptr<Tls> tls, Seconds interval, bool discard_replies)
    : socket_(fcntl(socket, F_DUPFD_CLOEXEC, 0), "duplicating a socket"),
      tls_(std::move(tls)),
      interval_(interval),
      discard_replies_(discard_replies),
      thread_(start_thread("kvflow-beat", [this] { run(); })) {}

Heartbeat::~Heartbeat() {
  {
    std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_one();
  thread_.join();
}

void Heartbeat::queue(std::string beat) {
  std::lock_guard lock(mutex_);
  beats_.push_back(std::move(beat));
  if (beats_.size() == 1) changed_.notify_one();
}

size_t Heartbeat::queued() {
  std::lock_guard lock(mutex_);
  return beats_.size();
}

void Heartbeat::send(const std::string& message) {
  std::lock_guard lock(mutex_);
  if (broken_) return;
  write(message);
  flush();
  if (!unsent_.empty()) changed_.notify_one();
}

bool Heartbeat::broken() {
  std::lock_guard lock(mutex_);
  return broken_;
}

void Heartbeat::run() {
  std::unique_lock lock(mutex_);
  Seconds due = now();
  while (!stopping_ && !broken_) {
    if (unsent_.empty() && !beats_.empty() && now() >= due) {
      write(beats_.front());
      beats_.pop_front();
      due = now() + interval_;
      if (discard_replies_) discard();
    }
    flush();
    if (unsent_.empty() && beats_.empty()) {
      changed_.wait(lock);
    } else {
      changed_.wait_for(lock, std::chrono::duration<Seconds>(unsent_.empty() ? due - now() : kRetryInterval));
    }
  }
}

void Heartbeat::write(std::string_view message) {
  if (!attempt([&] { tls_ ? tls_->seal(message, unsent_) : void(unsent_.put_raw(message)); }).ok()) fail();
}

void Heartbeat::flush() {
  if (unsent_.empty()) return;
  const ssize_t nbytes = ::send(socket_.get(), unsent_.data(), unsent_.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
  if (nbytes >= 0) {
    unsent_.consume(nbytes);
  } else if (errno != EAGAIN) {
    fail();
  }
}

void Heartbeat::discard() {
  char replies[16 << 10];
  const ssize_t nbytes = recv(socket_.get(), replies, sizeof replies, MSG_DONTWAIT);
  if (nbytes == 0 || (nbytes < 0 && errno != EAGAIN)) fail();
}

void Heartbeat::fail() {
  broken_ = true;
  unsent_ = {};
  shutdown(socket_.get(), SHUT_RDWR);  // Whoever reads the socket must not wait for an answer.
}

}  // namespace kvflow
