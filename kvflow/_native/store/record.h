// What a store knows about a value, wherever the value lies.
#pragma once

#include <cstdint>
#include <memory>
#include <string>

namespace kvflow::store {

// The digest of a namespace and a caller's key.
struct Key {
  uint64_t low = 0, high = 0;

  bool operator==(const Key& other) const { return low == other.low && high == other.high; }
};

// How a value's bytes are laid out. One key may have a value in each of several formats, as when
// tensor-parallel ranks each store their heads of a block. Clients make all three fields.
struct Format {
  uint64_t id = 0;
  uint64_t family = 0;      // Equal for the formats of one model.
  std::string description;  // Only clients read it.
};

// The name of a drop-in store's value, and when it was put, in nanoseconds since 1970. Others have no text.
struct Label {
  std::string text;
  uint64_t stamp = 0;
};

struct Record {
  Key key;
  std::shared_ptr<const Format> format;
  uint64_t nbytes = 0;
  uint8_t replicas = 1;
  Label label;
};

}  // namespace kvflow::store
