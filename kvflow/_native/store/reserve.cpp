#include "store/reserve.h"

#include "store/remove.h"

namespace kvflow::store {
namespace {

// Ranges mean something only in a value of plain bytes.
constexpr uint64_t kPlainFormat = 0;

Id draft_of(const Node& node, const Key& key) {
  Id found = 0;
  node.storage->index.table().each(key, [&](Id id) { found = node.drafts.count(id) ? id : found; });
  return found;
}

}  // namespace

Reserve::Reserve(Link& link, Node& node, Reader& in)
    : Visit(link, node),
      shared_(in.get<uint8_t>()),
      ttl_(get_seconds(in)),
      pin_(get_seconds(in)),
      replicas_(in.get<uint8_t>()),
      keys_(get_keys(in)),
      sizes_(in, keys_.size()),
      labels_(get_labels(in, keys_.size())) {
  labels_.resize(keys_.size());
}

bool Reserve::step(bool) {
  if (node_->state.paused) return false;
  ids_.assign(keys_.size(), 0);
  std::vector<WriteResult> results;
  std::vector<uint32_t> counts;
  std::vector<Span> spans;
  for (size_t row = 0; row < keys_.size(); ++row) {
    const size_t before = spans.size();
    results.push_back(admit(row));
    if (ids_[row]) index_.add_spans(ids_[row], spans);
    counts.push_back(spans.size() - before);
  }
  Buffer out;
  lend(spans.empty() ? kPrivate : kWrite, ttl_, out.put_array(results).put_array(counts).put_array(spans));
  return true;
}

WriteResult Reserve::admit(size_t row) {
  if (node_->state.leaving) return kFailed;
  if (index_.find(keys_[row], kPlainFormat)) return kExists;
  Id id = draft_of(*node_, keys_[row]);
  if (id) {
    if (!shared_) return kExists;
    if (index_[id].nbytes != sizes_[row] || index_[id].holders > kMaxHolders) return kFailed;
    index_.hold(id);
  } else {
    const auto format = std::make_shared<Format>(Format{kPlainFormat, 0, {}});
    if (!(id = index_.reserve({keys_[row], format, sizes_[row], replicas_, {}}, kAnyRank))) return kFull;
  }
  ++node_->drafts[ids_[row] = id].writers;
  return kStored;
}

std::string Reserve::settle(Link& link, Reader& body) {
  const auto reserve = std::dynamic_pointer_cast<Reserve>(link.find(body.get<uint64_t>()));
  if (!reserve || reserve->concluded()) throw Failure(Code::kExpired, "the writing took too long");
  const auto stamp = body.get<uint64_t>();
  const auto rows = body.get_array<uint32_t>();
  if (rows.size() > kMaxKeys) throw malformed("too many keys for a store");
  const Column<Verdict> verdicts(body, rows.size());
  std::vector<WriteResult> results(rows.size(), kFailed);
  // The last goes first, so that a prefix loses its tail before its head.
  for (size_t at = rows.size(); at-- > 0;) {
    if (rows[at] < reserve->ids_.size()) results[at] = reserve->leave(rows[at], verdicts[at], stamp);
  }
  reserve->node_->changed();
  return std::string(Buffer().put_array(results).view());
}

std::string Reserve::spoil(Node& node, Reader& body) {
  std::vector<uint8_t> found;
  for (const Key& key : get_keys(body)) {
    const Id id = draft_of(node, key);
    if (id) node.drafts[id].spoiled = true;
    found.push_back(id != 0);
  }
  return std::string(Buffer().put_array(found).view());
}

void Reserve::finish() {
  for (size_t row = 0; row < ids_.size(); ++row) {
    if (ids_[row] && lent_ && lent_->pushed_to) tear(ids_[row]);
    leave(row, kGivenUp, 0);
  }
}

// A push that was cut short may have brought whatever its source held later, over another writer's bytes.
void Reserve::tear(Id id) {
  if (const auto found = node_->drafts.find(id); found != node_->drafts.end()) {
    found->second.torn = true;
  } else if (index_[id].state == Entry::kStored) {
    remove_value(*node_, id);
  }
}

WriteResult Reserve::leave(size_t row, Verdict verdict, uint64_t stamp) {
  const Id id = ids_[row];
  if (!id) return kFailed;
  WriteResult result = kExists;  // If it is no draft any more, another client has published it.
  if (const auto found = node_->drafts.find(id); found != node_->drafts.end()) {
    Node::Draft& draft = found->second;
    draft.spoiled |= verdict != kPart && verdict != kWhole;
    const bool last = --draft.writers == 0;
    if (!node_->state.leaving && !draft.torn && (verdict == kWhole || (last && !draft.spoiled))) {
      node_->drafts.erase(found);
      result = publish(row, stamp);
    } else if (last) {
      node_->drafts.erase(found);
      index_.remove(id);
      result = kFailed;
    } else {
      result = draft.spoiled || node_->state.leaving ? kFailed : kStored;
    }
  }
  index_.release(std::exchange(ids_[row], 0));
  return result;
}

WriteResult Reserve::publish(size_t row, uint64_t stamp) {
  if (index_.find(keys_[row], kPlainFormat)) {
    index_.remove(ids_[row]);
    return kExists;
  }
  index_.commit(ids_[row], {std::move(labels_[row]), stamp}, std::nullopt);
  index_.pin(ids_[row], pin_);
  return kStored;
}

}  // namespace kvflow::store
