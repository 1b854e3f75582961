// Host buffers of one size, made when first needed and then kept. Each is a grant, so any transport can read
// it.
#pragma once

#include "core/grant.h"
#include "core/mover.h"

namespace kvflow {

class Pool {
 public:
  // The buffer returns to the pool when the last copy of this is dropped, which must happen under the lock.
  using Lent = std::shared_ptr<const MemoryDescriptor>;
  using Borrower = std::function<void(Lent, const Status&)>;
  using Allocated = std::function<void(std::shared_ptr<char>, const Status&)>;
  using Allocate = std::function<void(const Allocated&)>;
  struct Options {
    uint64_t buffer_nbytes;
    size_t max_buffers;
    Device device;
  };

  Pool(Runtime& runtime, Grants& grants, Options options, Allocate allocate)
      : options(options), runtime_(runtime), grants_(grants), allocate_(std::move(allocate)) {}

  // Calls back when a buffer is free. Borrowers are served in order.
  void borrow(Borrower borrower);
  size_t size() const { return bytes_.size(); }

  static End first_bytes(const MemoryDescriptor& buffer, uint64_t nbytes) {
    End end{buffer, {}};
    end.plan.add(Span{0, nbytes});
    return end;
  }

  const Options options;

 private:
  void add(std::shared_ptr<char> bytes, Status status);
  void lend_soon();

  Runtime& runtime_;
  Grants& grants_;
  Allocate allocate_;
  std::vector<std::shared_ptr<char>> bytes_;
  std::vector<MemoryDescriptor> idle_;
  std::deque<Borrower> waiting_;
  size_t allocating_ = 0;
};

}  // namespace kvflow
