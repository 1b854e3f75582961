#include "store/disk/note_log.h"

#include <algorithm>

#include "core/status.h"
#include "store/disk/disk.h"

namespace kvflow::store::disk {

std::vector<Note> NoteLog::load() {
  std::vector<Note> notes;
  for (const auto& [number, nbytes] : folder_.take_listing(FileKind::kNotes)) {
    Part& part = parts_.emplace_back(Part{number, nbytes, 0});
    last_number_ = number;
    attempt([&] {
      File file = folder_.open({FileKind::kNotes, part.number});
      for (Note& note : parse_notes(file.read_start(std::min(part.nbytes, kMaxFramedNbytes)), part.number)) {
        part.text_nbytes += note.text.size();
        notes.push_back(std::move(note));
      }
    });
  }
  return notes;
}

uint64_t NoteLog::footprint() const {
  uint64_t nbytes = 0;
  for (const Part& part : parts_) nbytes += round_up(part.nbytes);
  return nbytes;
}

uint64_t NoteLog::footprint_with(const std::vector<Note>& notes) const {
  uint64_t nbytes = 0;
  for (const Note& note : notes) nbytes += Frames::nbytes_of(note);
  // Each new file may leave most of a block unused, and holds at least a block.
  return std::min(limit_, footprint() + 2 * round_up(nbytes));
}

void NoteLog::make_room(uint64_t nbytes) {
  uint64_t text_nbytes = 0, taken = footprint();
  for (const Part& part : parts_) text_nbytes += part.text_nbytes;
  for (; !parts_.empty(); parts_.pop_front()) {
    const Part& oldest = parts_.front();
    text_nbytes -= oldest.text_nbytes;
    if (taken + round_up(nbytes) <= limit_ && text_nbytes < Disk::kNotesNbytes) return;
    folder_.remove({FileKind::kNotes, oldest.number});
    taken -= round_up(oldest.nbytes);
  }
}

void NoteLog::append(const std::vector<Note>& notes) {
  const uint64_t part_nbytes = std::clamp<uint64_t>(limit_ / 8, kBlockNbytes, 1 << 20);
  make_room(0);
  for (auto next = notes.begin(); next != notes.end();) {
    const bool goes_on =
        std::exchange(last_is_open_, false) && !parts_.empty() && parts_.back().nbytes < part_nbytes;
    Part part = goes_on ? parts_.back() : Part{++last_number_, 0, 0};
    Frames frames(part.number, part.nbytes);
    auto end = next;
    for (; end != notes.end() && frames.end() < part_nbytes; ++end) {
      frames.add(*end);
      part.text_nbytes += end->text.size();
    }
    make_room(frames.bytes().size());
    // The file that was to go on has made way, so these notes begin a new one.
    if (goes_on && parts_.empty()) continue;
    next = end;
    if (round_up(frames.end()) > limit_) continue;
    const FileName name{FileKind::kNotes, part.number};
    File file = goes_on ? folder_.open(name) : folder_.create(name);
    part.nbytes = frames.end();
    (goes_on ? parts_.back() : parts_.emplace_back()) = part;
    file.write(frames.bytes(), frames.start());
    file.sync();
    if (!goes_on) folder_.sync();
    last_is_open_ = true;
  }
}

}  // namespace kvflow::store::disk
