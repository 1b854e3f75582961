// A stream that copies each slice in the fewest calls that this device and CANN version allow.
#pragma once

#include "device/rows.h"
#include "device/runtime.h"

namespace kvflow::acl {

class CopyStream final : public DeviceStream {
 public:
  // `enter` makes the stream's context this thread's.
  CopyStream(int index, Direction direction, std::function<void()> enter);
  ~CopyStream() override;

  void copy(const Slice& slice, const std::function<void()>& drain) override;
  Status wait(Seconds timeout) override;
  bool abort() override;

 private:
  void add(const Rows& rows);
  void flush();
  void make_room(size_t tasks);

  const int index_, kind_;
  const std::function<void()> enter_;
  void* handle_ = nullptr;
  bool has_batches_, has_2d_;  // Cleared when the call turns out not to work.
  // Of the slice that is being queued.
  std::function<void()> drain_;
  size_t queued_ = 0;
  std::vector<void*> dsts_, srcs_;
  std::vector<size_t> sizes_;
};

}  // namespace kvflow::acl
