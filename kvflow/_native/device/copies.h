// The fewest ACL calls that copy a slice. Each takes microseconds to issue, however little it moves.
#pragma once

#include "core/mover.h"

namespace kvflow {

class Copies {
 public:
  explicit Copies(int device) : device_(device) {}

  // Queues the slice on `stream`. If this throws, a part of it may have been queued. `drain` waits for
  // the stream, whose queue is not deep.
  void issue(const Slice& slice, int kind, void* stream, std::function<void()> drain);

 private:
  // Rows of one width, evenly spaced on both sides.
  struct Rows {
    char *dst, *src;
    size_t width, height = 1;
    size_t dst_pitch = 0, src_pitch = 0;

    bool take(char* next_dst, char* next_src, size_t nbytes);
  };

  void issue(const Rows& rows);
  void flush();
  void make_room(size_t tasks);
  // False, from now on, if this device or CANN version does not have the call.
  static bool accepted(int code, bool& supported);

  const int device_;
  bool batches_ = true;
  bool rectangles_[4] = {true, true, true, true};  // By the kind of copy.
  int kind_ = 0;
  void* stream_ = nullptr;
  std::function<void()> drain_;
  size_t queued_ = 0;
  std::vector<void*> dsts_, srcs_;
  std::vector<size_t> sizes_;
};

}  // namespace kvflow
