#include "proxy/prefix_table.h"

#include <algorithm>
#include <cstring>
#include <utility>

namespace kvflow::proxy {
namespace {

constexpr uint64_t kOdd = 0x9e3779b97f4a7c15, kOtherOdd = 0xd6e8feb86659fd93;
// Stands for any cache, so that one lookup says whether a prompt has ended at some byte.
constexpr uint64_t kAnyCache = 0;
constexpr size_t kLookAhead = 16;

uint64_t mix(uint64_t a, uint64_t b) {
  const auto product = static_cast<unsigned __int128>(a ^ kOdd) * (b ^ kOtherOdd);
  return static_cast<uint64_t>(product) ^ static_cast<uint64_t>(product >> 64);
}

uint64_t with_byte(uint64_t hash, char byte) { return mix(hash, static_cast<unsigned char>(byte)); }

// An entry is a tag and then a value. No tag is 0, which marks an empty place.
uint64_t tag_of(uint64_t key) { return static_cast<uint32_t>(key) | 1; }

}  // namespace

std::optional<uint32_t> PrefixTable::get(uint64_t key) const {
  const uint64_t* bucket = bucket_of(key);
  for (size_t way = 0; way < kWays; ++way) {
    const uint64_t entry = __atomic_load_n(bucket + way, __ATOMIC_RELAXED);
    if (entry >> 32 == tag_of(key)) return static_cast<uint32_t>(entry);
  }
  return std::nullopt;
}

void PrefixTable::put(uint64_t key, uint32_t value) {
  uint64_t* bucket = bucket_of(key);
  uint64_t entry = tag_of(key) << 32 | value;
  for (size_t way = 0; way < kWays; ++way) {
    const uint64_t displaced = __atomic_load_n(bucket + way, __ATOMIC_RELAXED);
    __atomic_store_n(bucket + way, entry, __ATOMIC_RELAXED);
    if (!displaced || displaced >> 32 == tag_of(key)) return;
    entry = displaced;
  }
}

Prefixes::Prefixes(PrefixTable table, std::vector<std::string_view> parts)
    : table_(table), parts_(std::move(parts)) {
  for (std::string_view part : parts_) size_ += part.size();
  blocks_.resize(size_ / kBlockBytes);
  uint64_t hash = 0, words[2];
  char scratch[kBlockBytes];
  for (size_t i = 0; i < blocks_.size(); ++i) {
    const char* block = piece(i * kBlockBytes, kBlockBytes, scratch).data();
    for (size_t at = 0; at < kBlockBytes; at += sizeof words) {
      std::memcpy(words, block + at, sizeof words);
      hash = mix(words[0], words[1] ^ hash);
    }
    blocks_[i] = hash;
  }
}

std::vector<size_t> Prefixes::match(const std::vector<PrefixCache>& caches) const {
  std::vector<size_t> seen;
  size_t deepest = 0;
  for (const PrefixCache& cache : caches) {
    // A block is remembered whenever a later one is, so those that a cache holds come first.
    const auto lacking = std::partition_point(blocks_.begin(), blocks_.end(),
                                              [&](uint64_t block) { return holds(cache, block); });
    seen.push_back((lacking - blocks_.begin()) * kBlockBytes);
    deepest = std::max(deepest, seen.back());
  }
  if (!deepest) return seen;

  std::vector<uint64_t> endings;
  uint64_t hash = hash_of(deepest);
  char scratch[kBlockBytes];
  for (char byte : piece(deepest, kBlockBytes - 1, scratch)) {
    endings.push_back(hash = with_byte(hash, byte));
    table_.prefetch(mix(hash, kAnyCache));
  }
  for (size_t at = 0; at < endings.size(); ++at) {
    if (!table_.get(mix(endings[at], kAnyCache))) continue;
    for (size_t i = 0; i < caches.size(); ++i) {
      if (holds(caches[i], endings[at])) seen[i] = deepest + at + 1;
    }
  }
  return seen;
}

void Prefixes::remember(const PrefixCache& cache) {
  if (blocks_.empty()) return;
  for (size_t i = 0; i < blocks_.size(); ++i) {
    if (i + kLookAhead < blocks_.size()) table_.prefetch(mix(blocks_[i + kLookAhead], cache.id));
    table_.put(mix(blocks_[i], cache.id), cache.clock);
  }
  const uint64_t whole = hash_of(size_);
  table_.put(mix(whole, kAnyCache), 0);
  table_.put(mix(whole, cache.id), cache.clock);
}

uint32_t Prefixes::count_fork(size_t bytes, uint64_t scope) {
  const uint64_t key = mix(hash_of(std::min(bytes, size_)), ~scope);
  const uint32_t count = table_.get(key).value_or(0) + 1;
  table_.put(key, count);
  return count;
}

std::string_view Prefixes::piece(size_t offset, size_t bytes, char* scratch) const {
  size_t filled = 0;
  for (std::string_view part : parts_) {
    const size_t skipped = std::min(offset, part.size());
    const std::string_view next = part.substr(skipped, bytes - filled);
    if (next.size() == bytes) return next;
    offset -= skipped;
    filled += next.copy(scratch + filled, next.size());
  }
  return {scratch, filled};
}

bool Prefixes::holds(const PrefixCache& cache, uint64_t prefix) const {
  const auto used = table_.get(mix(prefix, cache.id));
  // Signed, since another process may have used it after `clock` was read.
  return used && static_cast<int32_t>(cache.clock - *used) < static_cast<int64_t>(cache.blocks);
}

uint64_t Prefixes::hash_of(size_t bytes) const {
  const size_t whole = bytes / kBlockBytes;
  uint64_t hash = whole ? blocks_[whole - 1] : 0;
  char scratch[kBlockBytes];
  for (char byte : piece(whole * kBlockBytes, bytes % kBlockBytes, scratch)) hash = with_byte(hash, byte);
  return hash;
}

}  // namespace kvflow::proxy
