#include "staging/pool.h"

namespace kvflow {

void Pool::borrow(Borrower borrower) {
  waiting_.push_back(std::move(borrower));
  if (waiting_.size() > idle_.size() + allocating_ && bytes_.size() + allocating_ < options.max_buffers) {
    ++allocating_;
    allocate_([this](std::shared_ptr<char> bytes, const Status& status) { add(std::move(bytes), status); });
  }
  lend_soon();
}

void Pool::retire(uint64_t address) {
  retired_.insert(address);
  lend_soon();
}

Status Pool::usable() const {
  if (capacity() > 0) return {};
  return {Code::kCapacity, "failed transfers have used up the buffers on " + options.device.name()};
}

void Pool::add(std::shared_ptr<char> bytes, Status status) {
  --allocating_;
  if (bytes) {
    status = attempt([&] {
      idle_.push_back(grants_.open_buffer(bytes.get(), options.buffer_nbytes, options.device)->descriptor());
      bytes_.push_back(std::move(bytes));
    });
  }
  // A failed allocation fails borrowers only if no other buffer can serve them.
  if (!bytes_.empty() || allocating_ > 0) return lend_soon();
  for (const Borrower& refused : std::exchange(waiting_, {})) refused(nullptr, status);
}

void Pool::lend_soon() {
  runtime_.monitor.defer([this] {
    if (const Status spent = usable(); !spent.ok()) {
      for (const Borrower& refused : std::exchange(waiting_, {})) refused(nullptr, spent);
    }
    while (!idle_.empty() && !waiting_.empty()) {
      const Lent lent(new MemoryDescriptor(std::move(idle_.back())), [this](const MemoryDescriptor* buffer) {
        if (!retired_.count(buffer->memory->tensors[0].address)) idle_.push_back(*buffer);
        delete buffer;
        lend_soon();
      });
      const Borrower borrower = std::move(waiting_.front());
      idle_.pop_back();
      waiting_.pop_front();
      borrower(lent, {});
    }
  });
}

}  // namespace kvflow
