#include "store/upkeep.h"

#include "store/fields.h"
#include "store/remove.h"

namespace kvflow::store {
namespace {

constexpr uint64_t kPageEntries = 8192, kPageLabels = 2048, kPageNbytes = 128 << 10;

bool starts_with(const Label& label, std::string_view prefix) {
  return label.text.compare(0, prefix.size(), prefix) == 0;
}

// Shows `visit` one page of the stored values, and gives where the next starts: 0 after the last.
template <class Visit>
std::vector<Id> each_in_page(const Index& index, Id start, Visit&& visit) {
  const Id end = std::min<uint64_t>(start + kPageEntries, index.table().end());
  for (Id id = start; id < end; ++id) {
    if (index[id].state == Entry::kStored) visit(id);
  }
  return {end < index.table().end() ? end : 0};
}

void describe(const Index& index, Reader& in, Buffer& out) {
  const Format* format = index.formats().find(in.get<uint64_t>());
  out.put_text(format ? format->description : "");
}

void leased(const Index& index, Reader& in, Buffer& out) {
  const Seconds since = now() - get_seconds(in);
  std::vector<uint8_t> leased;
  for (const Key& key : get_keys(in)) {
    leased.push_back(false);
    index.table().each(
        key, [&](Id id) { leased.back() |= index[id].labelled && index.labels().at(id).asked > since; });
  }
  out.put_array(leased);
}

// One page of the labels that have a prefix, or of the keys whose labels are newer than a stamp.
void labels(const Index& index, Reader& in, Buffer& out) {
  auto next = index.labels().lower_bound(in.get<Id>());
  const auto since = in.get<uint64_t>();
  const std::string_view prefix = in.get_text();
  std::vector<Key> keys;
  std::vector<uint64_t> stamps;
  Buffer texts;
  for (uint64_t seen = 0; next != index.labels().end() && seen < kPageLabels; ++next, ++seen) {
    const Label& label = next->second.label;
    if (label.stamp < since || !starts_with(label, prefix)) continue;
    keys.push_back(index[next->first].key);
    stamps.push_back(label.stamp);
    if (!prefix.empty()) texts.put_text(std::string_view(label.text).substr(prefix.size()));
  }
  const std::vector<Id> cursor{next == index.labels().end() ? 0 : next->first};
  out.put_array(cursor).put_array(keys).put_array(stamps).put_text(texts.view());
}

// One page of the values that have replicas, or of those that are in memory.
void scan(const Index& index, Reader& in, Buffer& out) {
  const auto start = in.get<Id>();
  const bool replicated = in.get<uint8_t>();
  std::vector<Id> ids;
  std::vector<int32_t> ranks;
  out.put_array(each_in_page(index, start, [&](Id id) {
    if (replicated ? index[id].replicas < 2 : index[id].place != Entry::kInMemory) return;
    ids.push_back(id);
    ranks.push_back(relative_rank(index, id));
  }));
  out.put_array(ids).put_array(ranks);
}

// All that another node needs to store these values. Those that have gone since the scan are left out.
void list(const Index& index, Reader& in, Buffer& out) {
  std::vector<Key> keys;
  std::vector<uint64_t> formats, families, sizes, stamps;
  std::vector<Seconds> pins;
  std::vector<int32_t> ranks;
  std::vector<uint8_t> replicas;
  Buffer texts;
  for (const Id id : in.get_array<Id>()) {
    if (id >= index.table().end() || index[id].state != Entry::kStored) continue;
    index[id].copied = true;
    const Record record = index.record(id);
    keys.push_back(record.key);
    formats.push_back(record.format->id);
    families.push_back(record.format->family);
    sizes.push_back(record.nbytes);
    pins.push_back(index.pin_left(id));
    ranks.push_back(relative_rank(index, id));
    replicas.push_back(record.replicas);
    stamps.push_back(record.label.stamp);
    texts.put_text(record.label.text);
  }
  out.put_array(keys).put_array(formats).put_array(families).put_array(sizes).put_array(pins).put_array(
      ranks);
  out.put_array(replicas).put_array(stamps).put_text(texts.view());
}

// What this node has heard, for another's `unheard`.
void known(const Storage& storage, Buffer& out) {
  out.put_array(std::vector{storage.current_until()}).put_array(std::vector{storage.index.newest_stamp()});
  out.put_array(storage.removals.ids());
}

// One page of the removals that the asker lacks, with this node's time and horizon; whether it lists the
// asker, so that no later removal can pass that by; and whether it is behind itself.
void unheard(const Node& node, Reader& in, Buffer& out) {
  const Removals& removals = node.storage->removals;
  const std::vector<uint8_t> flags{node.state.lists(in.get<uint64_t>()), node.storage->is_behind()};
  const auto start = in.get<uint64_t>();
  const auto known = in.get_array<uint64_t>();  // Sorted.
  std::vector<uint64_t> cursor{0};
  Buffer lacking;
  removals.each([&](uint64_t number, uint64_t id, std::string_view encoded) {
    if (number < start || cursor[0] || std::binary_search(known.begin(), known.end(), id)) return;
    if (lacking.put_text(encoded).size() >= kPageNbytes) cursor[0] = number + 1;
  });
  out.put_array(std::vector{wall_time(), removals.horizon()})
      .put_text(lacking.view())
      .put_array(flags)
      .put_array(cursor);
}

// One of those, with its time by this host's clock.
void apply(Node& node, Reader& in) {
  Storage& storage = *node.storage;
  const Removal removal = Removal::decode(in);
  if (storage.removals.has(removal.id) || !(removal.time > 0)) return;
  for (const Key& key : removal.keys) {
    storage.index.table().each(key, [&](Id id) {
      if (storage.index[id].state == Entry::kStored && storage.predates(id, removal.time) &&
          is_among(storage.index.format_of(id), removal.families)) {
        remove_value(node, id);
      }
    });
  }
  storage.record(removal);
}

// One page of dropping the values that a removal at some time may have named: those whose labels have a
// prefix, or with none, all of them, since nobody remembers which it was.
void clear(Node& node, Reader& in, Buffer& out) {
  Storage& storage = *node.storage;
  const auto start = in.get<Id>();
  const auto time = in.get<Seconds>();
  const std::string_view prefix = in.get_text();
  const auto cursor = each_in_page(storage.index, start, [&](Id id) {
    if (storage.predates(id, time) && starts_with(storage.index.record(id).label, prefix))
      remove_value(node, id);
  });
  if (cursor[0] == 0 && prefix.empty()) storage.removals.forget_before(time);
  out.put_array(cursor);
}

// Drops the labelled values of which another node has a later one.
void supersede(Node& node, Reader& in) {
  const Index& index = node.storage->index;
  const auto keys = get_keys(in);
  const Column<uint64_t> stamps(in, keys.size());
  for (size_t row = 0; row < keys.size(); ++row) {
    index.table().each(keys[row], [&](Id id) {
      if (index[id].labelled && index.labels().at(id).label.stamp < stamps[row]) remove_value(node, id);
    });
  }
}

}  // namespace

std::string upkeep(Node& node, Verb verb, Reader& body) {
  const Storage& storage = *node.storage;
  Buffer out;
  switch (verb) {
    case Verb::kDescribe:
      describe(storage.index, body, out);
      break;
    case Verb::kLeased:
      leased(storage.index, body, out);
      break;
    case Verb::kLabels:
      labels(storage.index, body, out);
      break;
    case Verb::kScan:
      scan(storage.index, body, out);
      break;
    case Verb::kList:
      list(storage.index, body, out);
      break;
    case Verb::kKnown:
      known(storage, out);
      break;
    case Verb::kUnheard:
      unheard(node, body, out);
      break;
    case Verb::kApply:
      apply(node, body);
      break;
    case Verb::kClear:
      clear(node, body, out);
      break;
    case Verb::kSupersede:
      supersede(node, body);
      break;
    default:
      throw malformed("an unknown call on a store");
  }
  return std::string(out.view());
}

}  // namespace kvflow::store
