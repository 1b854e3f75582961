// Shows an exporter when an importer has closed its imports or died, even after their link has ended.
#pragma once

#include <cstdint>

#include "core/fd.h"

namespace kvflow {

// The writing end of a pipe, which the importer holds. Nothing is written to it.
class LivenessPipe {
 public:
  struct Name {
    int32_t pid, fd;
    uint64_t inode;
  };

  LivenessPipe();

  const Name& name() const { return name_; }
  // In the exporter's process: a descriptor that hangs up once the importer has closed that pipe.
  static Fd follow(const Name& name);

 private:
  Fd end_;
  Name name_{};
};

}  // namespace kvflow
