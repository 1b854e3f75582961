// Registered buffers into which a source packs runs that are too short for a READ each.
#pragma once

#include "rdma/fabric.h"

namespace kvflow {

// One engine's links share them. Buffers are made when first needed, and kept.
class Staging : public std::enable_shared_from_this<Staging>, Counted {
 public:
  static constexpr uint64_t kNbytes = 1 << 20;

  explicit Staging(Fabric& fabric) : fabric_(fabric) {}

  // Calls back when one is free. It is lent until the last copy of its pointer goes.
  void borrow(Fabric::Pinning lent) {
    waiting_.push_back(std::move(lent));
    if (idle_.empty() && made_ < kMost) return grow();
    lend_soon();
  }

 private:
  static constexpr int kMost = 32;

  void grow() {
    ++made_;
    const auto buffer = fabric_.make<Pinned>();
    buffer->own_bytes.reset(new char[kNbytes]);
    const Tensor whole{reinterpret_cast<uint64_t>(buffer->own_bytes.get()), 0, kNbytes, {}};
    fabric_.offload([&nics = fabric_.nics(), buffer, whole] { buffer->open({whole}, nics); },
                    [self = shared_from_this(), buffer](const Status& status) {
                      if (status.ok()) return self->take_back(buffer);
                      if (--self->made_ > 0) return;
                      for (const auto& refused : std::exchange(self->waiting_, {})) refused(nullptr, status);
                    });
  }

  void take_back(std::shared_ptr<Pinned> buffer) {
    idle_.push_back(std::move(buffer));
    lend_soon();
  }

  void lend_soon() {
    fabric_.runtime.monitor.defer([this, self = shared_from_this()] {
      while (!idle_.empty() && !waiting_.empty()) {
        const auto buffer = std::move(idle_.back());
        const auto lent = std::move(waiting_.front());
        idle_.pop_back();
        waiting_.pop_front();
        lent({buffer.get(), [self, buffer](Pinned*) { self->take_back(buffer); }}, {});
      }
    });
  }

  Fabric& fabric_;
  std::vector<std::shared_ptr<Pinned>> idle_;
  std::deque<Fabric::Pinning> waiting_;
  int made_ = 0;
};

}  // namespace kvflow
