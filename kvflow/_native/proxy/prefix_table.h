// Which caches have seen which prompts' prefixes. A proxy's processes share the table with no lock: a race
// can lose an entry, and that only makes a request's route worse.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

namespace kvflow::proxy {

// A map of fixed size. Each bucket is one cache line, and drops the entry that was put longest ago.
class PrefixTable {
 public:
  static constexpr size_t kWays = 8;

  PrefixTable(uint64_t* words, size_t count) : words_(words), buckets_(count / kWays) {}

  std::optional<uint32_t> get(uint64_t key) const;
  void put(uint64_t key, uint32_t value);
  void prefetch(uint64_t key) const { __builtin_prefetch(bucket_of(key)); }

 private:
  uint64_t* bucket_of(uint64_t key) const { return words_ + ((key >> 32) * buckets_ >> 32) * kWays; }

  uint64_t* words_;
  size_t buckets_;
};

// A worker's prefix cache. Its clock counts the blocks that it has computed.
struct PrefixCache {
  uint64_t id;
  uint32_t clock;
  uint32_t blocks;  // It holds this many, so it has lost any that was last used longer ago.
};

// A prompt's prefixes: one for each whole block, and the prompt itself. Without that last one, chats that
// share a system prompt could not be told apart until each had filled another block.
class Prefixes {
 public:
  static constexpr size_t kBlockBytes = 256;

  // The prompt is its parts, one after another. They are not copied.
  Prefixes(PrefixTable table, std::vector<std::string_view> parts);

  size_t size() const { return size_; }

  // How many bytes each cache has seen.
  std::vector<size_t> match(const std::vector<PrefixCache>& caches) const;
  void remember(const PrefixCache& cache);
  // Counts one more prompt in `scope` that goes its own way after so many bytes, and gives the count.
  uint32_t count_fork(size_t bytes, uint64_t scope);

 private:
  // Up to a block of the prompt, from `offset`. It lies in `scratch` if it spans parts.
  std::string_view piece(size_t offset, size_t bytes, char* scratch) const;
  bool holds(const PrefixCache& cache, uint64_t prefix) const;
  uint64_t hash_of(size_t bytes) const;

  PrefixTable table_;
  std::vector<std::string_view> parts_;
  size_t size_ = 0;
  std::vector<uint64_t> blocks_;
};

}  // namespace kvflow::proxy
