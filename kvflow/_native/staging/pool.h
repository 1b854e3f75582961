// Buffers of one size, made when first needed and then kept. Each is a grant, so a back end can read it.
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
  // Never lends the buffer at this address again. Once all are retired, borrowers are refused.
  void retire(uint64_t address);
  // A failure if all are retired.
  Status usable() const;
  size_t size() const { return bytes_.size(); }
  // How many may be out at once.
  size_t capacity() const { return options.max_buffers - retired_.size(); }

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
  std::unordered_set<uint64_t> retired_;
  size_t allocating_ = 0;
};

// With one pool, two processes that had each filled theirs with incoming slices would wait for each other.
struct PoolPair {
  explicit PoolPair(const Pool& empty) : incoming(empty), outgoing(empty) {}

  size_t buffers() const { return incoming.size() + outgoing.size(); }

  Pool incoming, outgoing;
};

}  // namespace kvflow
