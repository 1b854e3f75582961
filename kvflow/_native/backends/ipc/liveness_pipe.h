// Shows an exporter when an importer has closed its imports or died, even after their link has ended.
#pragma once

#include <cstdint>

#include "core/peer_files.h"

namespace kvflow {

// The importer holds the only writing end. Nothing is written to it.
class LivenessPipe {
 public:
  struct Name {
    int64_t fd;
    uint64_t inode;
  };

  // Offers the reading end to the exporter.
  explicit LivenessPipe(PeerFiles& files);

  const Name& name() const { return name_; }
  // In the exporter's process: a descriptor that hangs up once the importer has closed that pipe.
  static Fd follow(PeerFiles& files, const Name& name);

 private:
  Fd reading_, writing_;
  Name name_{};
};

}  // namespace kvflow
