// Memory that another process on this host can map.
#pragma once

#include "core/counted.h"
#include "core/memory.h"
#include "core/peer_files.h"

namespace kvflow {

// The size of a transparent huge page: 2 MiB with 4 KiB pages, but 512 MiB with 64 KiB ones.
size_t huge_page_nbytes();

// Never 0.
uint64_t random_word();

// A shared mapping of a whole file, aligned so that huge pages can back it.
class Mapping : Counted {
 public:
  Mapping(int fd, size_t nbytes, bool writable);
  ~Mapping();

  // Maps another process's segment. Throws if it is gone, or the kernel forbids it.
  static std::unique_ptr<Mapping> of_peer(PeerFiles& files, const SegmentName& name, bool writable);

  char* data() const { return data_; }
  size_t nbytes() const { return nbytes_; }

 private:
  char* data_;
  size_t nbytes_;
};

// A memfd whose size is sealed, so that a peer's mapping of it never faults.
class Segment {
 public:
  explicit Segment(size_t nbytes);
  ~Segment();

  // The segment that holds all of this range, or a name whose id is 0.
  static SegmentName containing(uint64_t begin, uint64_t end);

  char* data() const { return mapping_.data(); }
  SegmentName name() const;

  // Closes the descriptor. Existing mappings stay valid, but no new one can be made.
  void withdraw() { file_.close(); }

 private:
  uint64_t id_;
  int generation_;
  Fd file_;
  Mapping mapping_;
};

}  // namespace kvflow
