// Who may touch which memory, until when.
#pragma once

#include <functional>
#include <optional>
#include <unordered_map>
#include <unordered_set>

#include "core/grant_table.h"
#include "core/plan.h"

namespace kvflow {

// What peers may do. The owner may always do both.
enum Access : uint8_t { kPrivate = 0, kRead = 1, kWrite = 2 };

class Grant;

// Keeps a grant's memory alive. A revocation asks each holder to stop, and waits for its release.
class Hold {
 public:
  using Revoked = std::function<void(const Status&)>;

  Hold() = default;
  Hold(const Hold&) = delete;
  ~Hold() { release(); }

  void take(std::shared_ptr<Grant> grant, Revoked revoked);
  void release();

 private:
  friend class Grants;

  std::shared_ptr<Grant> grant_;
  Revoked revoked_;
};

class Grant : Counted {
 public:
  Grant(MemoryDescriptor descriptor, uint8_t access) : descriptor_(std::move(descriptor)), access_(access) {}

  const MemoryDescriptor& descriptor() const { return descriptor_; }
  const Memory& memory() const { return *descriptor_.memory; }

  // Throws unless the grant lets a peer do `wanted` to all of `plan`.
  void check(const Plan& plan, Access wanted) const;

  // What a ticket's holder is told about the memory. Only Python reads it.
  std::shared_ptr<const std::string> description;
  bool pushed_to = false;  // By a peer, at any time.

 private:
  friend class Grants;
  friend class Hold;

  void finish_if_drained();

  MemoryDescriptor descriptor_;
  uint8_t access_;
  std::optional<std::vector<uint32_t>> only_blocks_;  // Sorted.
  std::unordered_set<Hold*> holds_;
  std::function<void()> drained_;  // Set once it is revoked.
};

// The grants that are held now. One that is revoked is gone for good: ids are never reused.
class Grants {
 public:
  std::shared_ptr<Grant> open(uint64_t blocks, std::vector<Tensor> tensors, uint8_t access, Device device,
                              bool pinnable);
  // One of the engine's own staging buffers, which lasts as long as the engine.
  std::shared_ptr<Grant> open_buffer(const char* address, uint64_t nbytes, Device device);
  // A separate grant on `whole`, or on some of its blocks. The caller must revoke it when `whole` is revoked.
  std::shared_ptr<Grant> narrow(const Grant& whole, std::optional<std::vector<uint32_t>> blocks,
                                uint8_t access);
  // Throws if it was revoked.
  std::shared_ptr<Grant> find(uint64_t id) const;
  // Calls `drained` once nothing in this process touches the memory through this grant.
  void revoke(uint64_t id, const Status& why, std::function<void()> drained);
  void revoke_all(const Status& why);

  std::vector<uint64_t> memories() const;
  // Staging buffers are not counted.
  size_t size() const { return held_.size() - buffers_; }
  const GrantTable& grant_table() const { return grant_table_; }

  // The error for using a grant that was revoked.
  static Status lapse(uint64_t id);

 private:
  static constexpr uint64_t kNarrow = uint64_t{1} << 62;

  std::shared_ptr<Grant> add(uint64_t id, std::shared_ptr<const Memory> memory, uint8_t access);

  GrantTable grant_table_;
  std::unordered_map<uint64_t, std::shared_ptr<Grant>> held_;
  uint64_t last_id_ = 0;
  size_t buffers_ = 0;
};

}  // namespace kvflow
