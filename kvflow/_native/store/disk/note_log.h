// One folder's files of notes. Only its syncer uses them.
#pragma once

#include <deque>

#include "store/disk/folder.h"

namespace kvflow::store::disk {

class NoteLog {
 public:
  // The files take at most `limit` bytes.
  NoteLog(Folder& folder, uint64_t limit) : folder_(folder), limit_(limit) {}

  std::vector<Note> load();
  // Makes them durable, and removes the files that are no longer needed.
  void append(const std::vector<Note>& notes);

  uint64_t limit() const { return limit_; }
  uint64_t footprint() const;
  // The most that the files take while these are appended.
  uint64_t footprint_with(const std::vector<Note>& notes) const;

 private:
  struct Part {
    uint64_t number, nbytes, text_nbytes;
  };

  void make_room(uint64_t nbytes);

  Folder& folder_;
  const uint64_t limit_;
  std::deque<Part> parts_;
  uint64_t last_number_ = 0;
  // Nothing is appended to a file of an earlier run, or after a failure.
  bool last_is_open_ = false;
};

}  // namespace kvflow::store::disk
