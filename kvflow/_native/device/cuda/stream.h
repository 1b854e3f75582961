// A stream that gives a slice's long runs to the copy engines, and all the others to one launch of the
// kernel.
#pragma once

#include "device/cuda/context.h"
#include "device/rows.h"

namespace kvflow::cuda {

class CopyStream final : public DeviceStream {
 public:
  explicit CopyStream(Context& context);
  ~CopyStream() override;

  void copy(const Slice& slice, const std::function<void()>& drain) override;
  Status wait(Seconds timeout) override;
  bool abort() override { return true; }

 private:
  void queue_copies(const Rows& rows, AddressCheck& dst, AddressCheck& src);
  void add_tiles(const Rows& rows);
  void add(const Tile& tile);
  void launch();
  void count_task();

  Context& context_;
  const int index_;
  std::shared_ptr<void> handle_, done_;
  // The kernel reads its table from pinned memory, which saves copying it first.
  std::shared_ptr<Tile> tiles_;
  // Of the slice that is being copied.
  std::function<void()> drain_;
  unsigned tile_count_ = 0, queued_ = 0;
  bool launched_ = false;
};

}  // namespace kvflow::cuda
