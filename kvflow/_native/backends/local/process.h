// Another process's ordinary memory, through process_vm_readv.
#pragma once

#include <sys/types.h>

#include "core/cursor.h"

namespace kvflow {

struct Process {
  pid_t pid = 0;
  SegmentName grant_table;

  // Throws if the read fails, or the pid has passed to another program.
  void read(Cursor& dst, Cursor& src, size_t nbytes) const;
  // Each array has room for one vector more than its count.
  void read(iovec* dst, int dst_count, iovec* src, int src_count, size_t nbytes) const;

 private:
  size_t read_through_scratch(Cursor& dst, Cursor& src, size_t limit) const;
};

}  // namespace kvflow
