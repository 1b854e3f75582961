// What the store's calls and answers have in common. store/wire.py is the other end.
#pragma once

#include "core/wire.h"
#include "store/index.h"

namespace kvflow::store {

// Of one call, which bounds how long it holds the lock.
constexpr size_t kMaxKeys = 65536;

constexpr size_t kMaxLabelNbytes = 8192 + 16;

// What a write gives for a key. Until the commit, `kStored` says that there is room.
enum WriteResult : uint8_t { kStored, kExists, kFull, kFailed };

// Ranks travel as ticks from the node's own present. This one is above all others.
constexpr int32_t kTopRank = INT32_MAX;

inline int32_t relative_rank(const Index& index, Id id) {
  return index[id].pinned ? kTopRank
                          : std::clamp<Tick>(index[id].rank - index.now(), -kTopRank, kTopRank - 1);
}

inline std::vector<Key> get_keys(Reader& in) {
  auto keys = in.get_array<Key>();
  if (keys.size() > kMaxKeys) throw malformed("too many keys for a store");
  return keys;
}

// One for each key, or none.
inline std::vector<std::string> get_labels(Reader& in, size_t keys) {
  const std::string_view text = in.get_text();
  std::vector<std::string> labels;
  for (Reader each(text); !text.empty() && labels.size() < keys;) {
    if (labels.emplace_back(each.get_text()).size() > kMaxLabelNbytes)
      throw malformed("a label that is too long");
  }
  return labels;
}

// One value for each key, or a single one that stands for all.
template <class T>
class Column {
 public:
  Column(Reader& in, size_t keys) : values_(in.get_array<T>()) {
    if (values_.size() != 1 && values_.size() != keys) throw malformed("a list that does not match its keys");
  }
  T operator[](size_t row) const { return values_[values_.size() == 1 ? 0 : row]; }

 private:
  std::vector<T> values_;
};

inline Seconds get_seconds(Reader& in) {
  const auto seconds = in.get<Seconds>();
  if (!(seconds >= 0)) throw malformed("a time that is negative");
  return seconds;
}

}  // namespace kvflow::store
