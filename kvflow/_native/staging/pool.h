// Host buffers of one size, made when first needed and then kept. Each is a grant, so any transport can read
// it.
#pragma once

#include "core/grant.h"
#include "core/mover.h"

namespace kvflow {

class Pool {
 public:
  // It is lent until the last copy of this goes, which must happen under the lock.
  using Lent = std::shared_ptr<const MemoryDescriptor>;
  using Borrower = std::function<void(Lent, const Status&)>;
  using Allocated = std::function<void(std::shared_ptr<char>, const Status&)>;
  struct Shape {
    uint64_t buffer_nbytes;
    size_t most;
    Device device;
  };

  Pool(Runtime& runtime, Grants& grants, Shape shape, std::function<void(Allocated)> allocate)
      : shape(shape), runtime_(runtime), grants_(grants), allocate_(std::move(allocate)) {}

  // Calls back, in turn, when one is free.
  void borrow(Borrower borrower);
  size_t size() const { return bytes_.size(); }

  static End first_bytes(const MemoryDescriptor& buffer, uint64_t nbytes) {
    End end{buffer, {}};
    end.plan.add(Span{0, nbytes});
    return end;
  }

  const Shape shape;

 private:
  void add(std::shared_ptr<char> bytes, Status status);
  void lend_soon();

  Runtime& runtime_;
  Grants& grants_;
  std::function<void(Allocated)> allocate_;
  std::vector<std::shared_ptr<char>> bytes_;
  std::vector<MemoryDescriptor> idle_;
  std::deque<Borrower> waiting_;
  size_t coming_ = 0;
};

}  // namespace kvflow
