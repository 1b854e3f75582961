// Which values a node has, where they lie, and which go first. It does no I/O.
//
// A value that is held or pinned is not in the queue of those to evict, so no eviction walks past any.
#pragma once

#include <limits>
#include <optional>

#include "store/arena.h"
#include "store/formats.h"
#include "store/queue.h"

namespace kvflow::store {

constexpr Tick kAnyRank = std::numeric_limits<Tick>::max();

class Index {
 public:
  // A tier under the memory.
  class Below {
   public:
    virtual void stored(Id id) = 0;
    virtual void used(Id id) = 0;
    // The value is about to leave memory. Gives whether the tier has it.
    virtual bool keeps(Id id) = 0;
    virtual void removed(Id id) = 0;

   protected:
    ~Below() = default;
  };

  // What is kept beside the values of the drop-in stores. Other values cost nothing here.
  struct Labelled {
    Label label;
    Seconds asked = -kNever;  // When it was last looked up or read.
  };

  explicit Index(uint64_t capacity);

  Entry& operator[](Id id) const { return table_[id]; }
  const Table& table() const { return table_; }
  const Formats& formats() const { return formats_; }
  const Format& format_of(Id id) const { return *formats_[table_[id].format]; }
  const std::map<Id, Labelled>& labels() const { return labels_; }
  // Of any label that it has had.
  uint64_t newest_stamp() const { return newest_stamp_; }
  Record record(Id id) const;
  // Adds where the value's bytes lie in memory.
  void add_spans(Id id, std::vector<Span>& spans) const;
  // 0 if there is none.
  Id find(const Key& key, uint64_t format, Entry::State state = Entry::kStored) const;

  // Ranks are counted from this.
  Tick now() const { return credit_.now(); }
  // In seconds. 0 if it is not pinned.
  Seconds pin_left(Id id) const;

  // An entry with room for the value, which is held and `kWriting`; or 0 if there is too little room.
  // It evicts only values that rank below `rank`.
  Id reserve(const Record& record, Tick rank);
  // Makes a reserved value visible. A copy from another node brings its rank.
  void commit(Id id, Label label, std::optional<Tick> rank);
  // A value that lies on the disk alone.
  Id recover(const Record& record, Disk::Location location);
  // Gives such a value room to be loaded into, and holds it. False if there is too little.
  bool admit(Id id);
  // Releases it. If it does not keep its memory, it lies on the disk alone again.
  void end_admission(Id id, bool keeps_memory);

  // While a value is held, its memory is not evicted or reused.
  void hold(Id id);
  // Puts it back in the queue, as the highest of its rank, or the lowest.
  void release(Id id, bool lowest = false);
  // These three need the value to be held.
  void use(Id id, bool asked_for);
  void pin(Id id, Seconds seconds);
  void set_rank(Id id, Tick rank);

  // Its memory is freed once nothing holds it.
  void remove(Id id);
  // The same, for a value that is lost for lack of room.
  void forget(Id id);

  uint64_t capacity() const { return capacity_; }
  uint64_t held_nbytes() const { return held_nbytes_; }
  std::map<std::string, uint64_t> stats() const;

  Below* below = nullptr;

 private:
  Id add(const Record& record);
  void publish(Id id, Label label);
  bool is_queued(const Entry& entry) const;
  void enqueue(Id id, bool lowest);
  void dequeue(Id id);
  bool end_a_pin();
  bool make_room(uint64_t nbytes, Tick rank);
  void evict(Id id);
  void allocate(Id id);
  void deallocate(Id id);
  void free(Id id);
  uint64_t hash(Id id) const { return table_[id].key.low ^ format_of(id).id; }

  const uint64_t capacity_;
  Table table_;
  Formats formats_;
  Arena arena_;
  Credit credit_;
  Queue evictable_{table_}, pins_{table_};
  // Ordered maps never pause to rehash, and a listing can resume in one.
  std::map<Id, std::vector<Span>> scattered_;
  std::map<Id, Labelled> labels_;
  uint64_t evictable_nbytes_ = 0, held_nbytes_ = 0, side_nbytes_ = 0;
  uint64_t keys_ = 0, keys_in_memory_ = 0, evictions_ = 0, newest_stamp_ = 0;
};

}  // namespace kvflow::store
