#include "store/storage.h"

namespace kvflow::store {

Storage::Storage(char* memory, uint64_t capacity, const Disk::Options& disk) : index(capacity) {
  if (disk.folders.empty()) return;
  tier.emplace(index, memory, disk);
  for (const std::string& note : tier->disk().take_notes()) {
    attempt([&] {
      Reader in(note);
      removals.forget_before(in.get<Seconds>());
      removals.add(Removal::decode(in));
    });
  }
}

void Storage::record(Removal removal) {
  if (tier) {
    tier->advance();  // The note counts as having applied the removal, so it follows the erasures.
    Buffer note;
    removal.encode(note.put(removals.horizon()));
    tier->disk().erase({}, std::string(note.view()));
  }
  removals.add(std::move(removal));
}

}  // namespace kvflow::store
