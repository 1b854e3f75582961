#include "store/storage.h"

#include <set>

namespace kvflow::store {

Storage::Storage(uint64_t capacity, const Disk::Options& disk) : index(capacity) {
  if (disk.folders.empty()) return;
  tier.emplace(index, disk);
  Seconds applied_until = 0;  // To every folder that has values.
  for (const std::string& note : tier->disk().take_notes()) {
    attempt([&] {
      Reader in(note);
      // A lone folder holds only notes that were made with it, even if damage has changed its identity.
      const bool applied = tier->disk().found_only_in(in.get_array<uint64_t>()) || disk.folders.size() == 1;
      current_until_ = std::max(current_until_, in.get<Seconds>());
      removals.forget_before(in.get<Seconds>());
      const auto heard = in.get<Seconds>();
      // The disk may have dropped the notes before this one.
      if (heard > removals.heard()) removals.forget_before(heard);
      const Removal removal = Removal::decode(in);
      if (applied) applied_until = std::max({applied_until, heard, removal.time});
      removals.add(removal);
    });
  }
  if (removals.heard() > applied_until) apply_again(applied_until);
  // This says that all are now applied to these folders.
  if (removals.heard() > 0) mark();
}

void Storage::apply_again(Seconds since) {
  std::set<std::string> scopes;
  removals.each([&](uint64_t, uint64_t, std::string_view encoded) {
    Reader in(encoded);
    const Removal removal = Removal::decode(in);
    if (removal.time <= since) return;
    for (const Key& key : removal.keys) {
      if (removal.families == std::vector{kLabelled}) scopes.emplace(Buffer().put(key).view());
      index.table().each(key, [&](Id id) {
        if (is_among(index.format_of(id), removal.families)) index.remove(id);
      });
    }
  });
  for (Id id = 1; id < index.table().end(); ++id) {
    if (index[id].state != Entry::kStored) continue;
    const bool named =
        index[id].labelled && scopes.count(index.labels().at(id).label.text.substr(0, sizeof(Key)));
    if (named || removals.horizon() > since) index.remove(id);
  }
}

void Storage::set_behind(bool behind) {
  behind_ = behind;
  if (!behind && current_until_ < removals.heard()) mark();
}

void Storage::record(const Removal& removal) {
  if (!behind_) current_until_ = std::max({current_until_, removals.heard(), removal.time});
  if (tier) {
    tier->advance();  // The note counts as having applied the removal, so it follows the erasures.
    Buffer note;
    removal.encode(note.put_array(tier->disk().identities())
                       .put(current_until_)
                       .put(removals.horizon())
                       .put(removals.heard()));
    tier->disk().erase({}, std::string(note.view()));
  }
  removals.add(removal);
}

}  // namespace kvflow::store
