#include "store/remove.h"

#include <numeric>

namespace kvflow::store {

void remove_value(Node& node, Id id) {
  Index& index = node.storage->index;
  const bool exported = index[id].copied && index[id].holders > 0;
  index.remove(id);
  if (exported) node.stop_exports();
}

Remove::Remove(Link& link, Node& node, Reader& in) : Visit(link, node) {
  const Removal removal{wall_time(), in.get<uint64_t>(), in.get_array<uint64_t>(), get_keys(in)};
  const auto formats = in.get_array<uint64_t>();  // With none, all.
  index_.table().prefetch(removal.keys);
  for (const Key& key : removal.keys) {
    found_.push_back(false);
    index_.table().each(key, [&](Id id) {
      const Entry& entry = index_[id];
      const Format& format = index_.format_of(id);
      if (!is_among(format, removal.families)) return;
      if (!formats.empty() && std::find(formats.begin(), formats.end(), format.id) == formats.end()) return;
      // A client's put that is under way counts as coming after this.
      if (entry.state == Entry::kWriting && !entry.copied) return;
      found_.back() |= entry.state == Entry::kStored;
      copied_ |= entry.copied;
      remove_value(node, id);
    });
  }
  node.storage->record(removal);
  if (node.storage->tier) sync_ = node.storage->tier->disk().sync(false);
}

bool Remove::step(bool) {
  if (node_->synced < sync_) return false;
  const std::vector<uint8_t> flags{copied_, node_->certain < sync_, now() < node_->state.absence_until};
  const auto& listed = node_->state.listed;
  const uint64_t view = std::accumulate(listed.begin(), listed.end(), uint64_t{0}, std::bit_xor());
  reply(Buffer().put_array(found_).put_array(flags).put_array(std::vector{view}).view());
  return true;
}

}  // namespace kvflow::store
