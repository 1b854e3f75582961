// A node's entries, found by key. It grows by linear hashing, one bucket at a time.
#pragma once

#include <vector>

#include "store/credit.h"
#include "store/disk/disk.h"
#include "store/slab.h"

namespace kvflow::store {

// An entry's number. 0 is none.
using Id = uint32_t;

// One value. Its fields are packed because a node has millions.
struct Entry {
  // One that is removed while it is held stays `kRemoved` until it is let go.
  enum State : uint64_t { kFree, kWriting, kStored, kRemoved };
  enum Place : uint64_t { kOnDisk, kLoading, kInMemory };
  static constexpr uint64_t kMaxNbytes = (uint64_t{1} << 44) - 1;

  Key key;
  Id next;          // In its bucket, or among the free entries.
  uint32_t format;  // Its number in `Formats`.
  uint64_t nbytes : 44;
  uint64_t replicas : 8;
  State state : 2;
  Place place : 2;
  bool scattered : 1;  // It lies in several extents.
  bool pinned : 1;
  bool labelled : 1;
  bool recovered : 1;  // It was on the disk when the node started.
  bool copied : 1;     // It is, or may have been, on its way between this node and another.
  bool unwritten : 1;  // It waits for the disk.
  bool queued : 1;     // Its number is in the disk's queue, perhaps for an earlier value.
  bool in_batch : 1;   // The put that is being admitted has reserved it.
  uint64_t granule : 40;
  uint64_t holders : 24;
  Id lower, higher;  // Its neighbours in a `Queue`.
  Tick rank;         // While it is pinned, when that ends.
  Credit::History history;
  Disk::Location location;
};

class Table {
 public:
  Table();

  Entry& operator[](Id id) const { return entries_[id]; }
  // Above every id.
  Id end() const { return entries_.size(); }
  size_t nbytes() const { return sizeof(Entry) * entries_.size() + sizeof(Id) * buckets_.size(); }

  // Shows `visit` each of the key's entries. It may unlist the one that it is shown.
  template <class Visit>
  void each(const Key& key, Visit&& visit) const {
    for (Id id = bucket(key), next; id; id = next) {
      next = entries_[id].next;
      if (entries_[id].key == key) visit(id);
    }
  }
  // Fetches what looking up these keys will need, side by side. One at a time, each waits for memory twice.
  void prefetch(const std::vector<Key>& keys) const;
  void prefetch(const Key& key) const { __builtin_prefetch(&bucket(key)); }

  // All of its fields are 0, except `key` and `queued`.
  Id add(const Key& key);
  // It is no longer found, but its number stays taken until `free`.
  void unlist(Id id);
  void free(Id id);

 private:
  Id& bucket(const Key& key) const {
    const uint64_t wide = key.high & (2 * round_ - 1);
    return buckets_[wide < buckets_.size() ? wide : wide - round_];
  }
  void list(Id id);
  void split();

  Slab<Entry> entries_;
  Slab<Id> buckets_;
  uint64_t round_ = 1;  // The highest power of two that is not above the number of buckets.
  size_t listed_ = 0;
  Id first_free_ = 0;
};

}  // namespace kvflow::store
