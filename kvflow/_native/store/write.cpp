#include "store/write.h"

namespace kvflow::store {
namespace {

std::shared_ptr<const Format> get_format(Reader& in) {
  return std::make_shared<Format>(Format{in.get<uint64_t>(), in.get<uint64_t>(), std::string(in.get_text())});
}

}  // namespace

Write::Write(Link& link, Node& node, Reader& in)
    : Visit(link, node),
      sender_(in.get<uint64_t>()),
      wait_(get_seconds(in)),
      ttl_(get_seconds(in)),
      format_(get_format(in)),
      keys_(get_keys(in)),
      sizes_(in, keys_.size()),
      pins_(in, keys_.size()),
      ranks_(in, keys_.size()),
      replicas_(in, keys_.size()),
      stamps_(in, keys_.size()),
      labels_(get_labels(in, keys_.size())) {}

bool Write::step(bool overdue) {
  if (node_->state.paused) return false;
  index_.table().prefetch(keys_);
  // Ranks that hold the same heads put them at the same moment. All but the first then move nothing.
  if (!overdue && overlaps_another()) return wait_at_most(wait_), false;
  results_.assign(keys_.size(), kFailed);
  ids_.assign(keys_.size(), 0);
  if (is_welcome()) admit();
  std::vector<uint32_t> counts;
  std::vector<Span> spans;
  for (size_t row = 0; row < keys_.size(); ++row) {
    const size_t before = spans.size();
    if (results_[row] == kStored) index_.add_spans(ids_[row], spans);
    counts.push_back(spans.size() - before);
  }
  Buffer out;
  lend(spans.empty() ? kPrivate : kWrite, ttl_, out.put_array(results_).put_array(counts).put_array(spans));
  return true;
}

bool Write::overlaps_another() const {
  return std::any_of(keys_.begin(), keys_.end(),
                     [&](const Key& key) { return index_.find(key, format_->id, Entry::kWriting); });
}

bool Write::is_welcome() const {
  // A node that is leaving has listed what it will hand over. One that is not listed is told of no removals.
  return !node_->state.leaving && (!copying_ || node_->state.lists(sender_));
}

void Write::admit() {
  started_ = index_.now();
  // First, so that the batch evicts none of its own keys.
  for (size_t row = 0; row < keys_.size(); ++row) {
    if (const Id id = index_.find(keys_[row], format_->id)) index_.hold(ids_[row] = id);
  }
  Record record{{}, format_, 0, 1, {}};
  for (size_t row = 0; row < keys_.size(); ++row) {
    if (ids_[row]) {
      results_[row] = keep(ids_[row], row);
      continue;
    }
    bool repeated = false;
    index_.table().each(keys_[row], [&](Id id) { repeated |= index_[id].in_batch; });
    record.key = keys_[row], record.nbytes = sizes_[row], record.replicas = replicas_[row];
    const Id id = ids_[row] = repeated ? 0 : index_.reserve(record, copying_ ? ceiling(row) : kAnyRank);
    results_[row] = repeated ? kExists : id ? kStored : kFull;
    if (id) index_[id].in_batch = true, index_[id].copied = copying_;
  }
  for (const Id id : ids_) index_[id].in_batch = false;
}

WriteResult Write::keep(Id id, size_t row) {
  Entry& entry = index_[id];
  // The disk drops whole segments, so a pin needs memory.
  if (pins_[row] > 0 && entry.place == Entry::kOnDisk && !node_->storage->tier->load(id)) return kFull;
  index_.pin(id, pins_[row]);
  entry.replicas = std::max<uint8_t>(entry.replicas, replicas_[row]);
  return kExists;
}

void Write::commit(Link& link, uint64_t id, Reader& body) {
  const auto write = std::dynamic_pointer_cast<Write>(link.find(body.get<uint64_t>()));
  if (!write || write->concluded() || write->ids_.empty())
    throw Failure(Code::kExpired, "the put took too long");
  write->commit_call_ = id;
  write->conclude({});
}

void Write::finish() {
  // The last goes first, so that a prefix loses its tail before its head.
  for (size_t row = ids_.size(); row-- > 0;) {
    if (ids_[row] && results_[row] == kStored) publish(row);
    // The key is repeated, and its first row has failed.
    if (!ids_[row] && results_[row] == kExists && !is_welcome()) results_[row] = kFailed;
  }
  settle_ranks();
  if (commit_call_) link_->answer(*commit_call_, {}, Buffer().put_array(results_).view());
}

void Write::publish(size_t row) {
  const Id id = ids_[row];
  // A copy may have been removed on its way.
  const bool wanted = commit_call_ && is_welcome() && index_[id].state == Entry::kWriting;
  const Id first = wanted ? index_.find(keys_[row], format_->id) : 0;
  if (wanted && !first) {
    Label label{labels_.empty() ? "" : std::move(labels_[row]), stamps_[row]};
    const bool ranked = copying_ && ranks_[row] != kTopRank;
    index_.commit(id, std::move(label), ranked ? std::optional(ceiling(row)) : std::nullopt);
    return index_.pin(id, pins_[row]);
  }
  if (index_[id].state == Entry::kWriting) index_.remove(id);
  index_.release(id);
  if ((ids_[row] = first)) index_.hold(first);
  results_[row] = first ? keep(first, row) : kFailed;
}

void Write::settle_ranks() {
  std::vector<Id> lowest;
  for (size_t row = ids_.size(); row-- > 0;) {
    const Id id = ids_[row];
    if (!id) continue;
    const bool fresh = results_[row] == kStored;
    const Tick most = fresh ? ceiling(row) : std::max(ceiling(row), index_[id].rank);
    if (!fresh && !copying_ && index_[id].state == Entry::kStored) index_.use(id, false);
    if (index_[id].rank < most) {
      index_.release(id);
    } else {
      index_.set_rank(id, most);
      lowest.push_back(id);
    }
  }
  // These continue a prefix, or are colder than the copies before them. Each goes under the one before.
  for (; !lowest.empty(); lowest.pop_back()) index_.release(lowest.back(), true);
}

}  // namespace kvflow::store
