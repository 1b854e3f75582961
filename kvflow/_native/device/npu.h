// One NPU: a thread that owns our streams on it, makes the copies, and watches callers' gates.
#pragma once

#include <map>

#include "core/service.h"
#include "device/context.h"
#include "device/copies.h"

namespace kvflow {

class Npu : public Mover {
 public:
  // A copy that takes longer than `patience` is aborted.
  Npu(Runtime& runtime, int device, Seconds patience);

  bool attach(Move&) override { return true; }
  // Runs `work` on the device's thread without the lock, and then `done` with it.
  void offload(std::function<void()> work, std::function<void(const Status&)> done = nullptr);
  void after(std::shared_ptr<StreamGate> gate, std::shared_ptr<Operation> waiter,
             std::function<void(const Status&)> passed);
  // Called without the lock.
  void shut_down();

  // Whether this device can copy from another of this process's. It may block, once.
  bool reaches(int other);
  // Set for good if a copy could not be stopped.
  const Status& failure() const { return failure_; }

 private:
  // One for each direction, so that they overlap, and so that an error belongs to one slice.
  struct Lane {
    int kind;
    std::deque<Slice> waiting;
    void* stream = nullptr;
  };
  struct Waiter {
    std::shared_ptr<StreamGate> gate;
    std::shared_ptr<Operation> operation;
    std::function<void(const Status&)> passed;
  };

  void post(const Slice& slice) override;
  void fence(Move& move) override;

  void enter(bool own_context);
  void schedule();
  void copy_some();
  void synchronize(Lane& lane);
  void give_up();
  void watch_gates();

  const int device_;
  const Seconds patience_;
  Lane lanes_[3];
  Copies copies_;
  std::map<uint64_t, std::multimap<uint64_t, Waiter>>
      waiters_;  // By the caller's stream, then in the order of recording.
  std::map<int, bool> peers_;
  Status failure_;
  bool scheduled_ = false;
  int idle_turns_ = 0;
  void* context_ = nullptr;
  void* entered_ = nullptr;
  std::unique_ptr<Workers> thread_;
};

}  // namespace kvflow
