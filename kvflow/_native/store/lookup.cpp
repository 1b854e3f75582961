#include "store/lookup.h"

namespace kvflow::store {

bool LookUp::step(bool) {
  if (node_->state.paused) return false;
  const size_t count = keys_.size();
  // Most keys have the same formats, so each list of them is sent once, and a key names it by number.
  std::map<std::vector<uint64_t>, uint32_t> numbers{{{}, 0}};
  std::vector<uint32_t> holdings(count);
  std::vector<uint64_t> own, previous;
  Buffer lists;
  std::vector<int64_t> sizes(count, -1);
  std::vector<int32_t> ranks(count, kTopRank);
  std::vector<uint8_t> replicas(count);
  held_.reserve(count);
  index_.table().prefetch(keys_);
  for (size_t row = 0; row < count; ++row) {
    own.clear();
    index_.table().each(keys_[row], [&](Id id) {
      const Entry& entry = index_[id];
      // One that the disk has from a run with more memory cannot be loaded.
      if (entry.state != Entry::kStored || entry.nbytes > index_.capacity()) return;
      if (!is_among(index_.format_of(id), families_)) return;
      own.push_back(index_.format_of(id).id);
      sizes[row] = entry.nbytes;
      replicas[row] = std::max<uint8_t>(replicas[row], entry.replicas);
      if (entry.place == Entry::kInMemory) ranks[row] = std::min(ranks[row], relative_rank(index_, id));
      if (uses_) hold(id);
    });
    ++(own.empty() ? node_->looked_up.misses : node_->looked_up.hits);
    if (row > 0 && own == previous) {
      holdings[row] = holdings[row - 1];
      continue;
    }
    previous = own;
    std::sort(own.begin(), own.end());
    const auto [found, fresh] = numbers.try_emplace(own, numbers.size());
    holdings[row] = found->second;
    if (fresh) lists.put_array(own);
  }
  for (const Id id : held_) index_.use(id, true);
  Buffer out;
  out.put_array(holdings).put_array(sizes).put_array(ranks).put_array(replicas);
  reply(out.put_text(lists.view()).put_array(std::vector{node_->state.leaving}).view());
  return true;
}

}  // namespace kvflow::store
