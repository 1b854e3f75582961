// A stream that copies each slice in the fewest device tasks that this device and CANN version allow.
#pragma once

#include "device/acl/context.h"
#include "device/rows.h"

namespace kvflow::acl {

class CopyStream final : public DeviceStream {
 public:
  CopyStream(int index, OwnContext& context, std::atomic<uint64_t>& tasks);
  ~CopyStream() override;

  void copy(const Slice& slice, const std::function<void()>& drain) override;
  Status wait(Seconds timeout) override;
  bool abort() override;

 private:
  void add(const Rows& rows);
  void queue(void* dst, void* src, size_t nbytes);
  void flush();
  void make_room(size_t tasks);

  const int index_;
  OwnContext& context_;
  std::atomic<uint64_t>& tasks_;
  void* handle_ = nullptr;
  // Cleared when the call turns out not to work. `has_2d_` is for copies with the host, and between devices.
  bool has_batches_, has_2d_[2];
  // Of the slice that is being copied.
  int kind_ = 0;
  std::function<void()> drain_;
  size_t queued_ = 0;
  std::vector<void*> dsts_, srcs_;
  std::vector<size_t> sizes_;
};

}  // namespace kvflow::acl
