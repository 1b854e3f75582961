// A way to bring bytes into this process's memory: a transport or a device.
#pragma once

#include <list>
#include <map>

#include "core/channel.h"
#include "core/counted.h"
#include "core/cursor.h"
#include "core/runtime.h"

namespace kvflow {

// Up to this size a transfer is copied where it is handled, and travels with its request or reply.
constexpr uint64_t kSmallNbytes = 64 << 10;

// One side of a transfer.
struct End {
  MemoryDescriptor descriptor;  // Its memory is null for a peer that has not shown it.
  Plan plan;
  // Set if only a part of the plan is meant.
  uint64_t skip = 0, length = 0;

  uint64_t nbytes() const { return length ? length : plan.nbytes(); }
  Device device() const { return descriptor.memory ? descriptor.memory->device : Device{}; }
  End part(uint64_t offset, uint64_t nbytes) const { return {descriptor, plan, skip + offset, nbytes}; }
  Cursor cursor(uint64_t offset) const { return cursor(offset, descriptor.memory->bases); }
  Cursor cursor(uint64_t offset, const Bases& bases) const { return {plan, bases, skip + offset}; }
};

class Mover;

// The bytes of one transfer on their way in.
class Move {
 public:
  End src, dst;
  uint64_t exchange = 0;             // Names the transfer to the peer.
  const char* carrier = nullptr;     // The last mover that was given any of it.
  std::shared_ptr<const void> view;  // What the mover attached.
  bool proves_life = false;          // Its reads fail unless the source's process is alive.

  bool moving() const { return mover_ != nullptr; }
  // Posts no more slices, and hurries those that are out.
  void stop();

 protected:
  ~Move() = default;
  // Called once, after the last write. Being stopped is not reported as a failure.
  virtual void moved(const Status& status) = 0;

 private:
  friend class Mover;

  struct Turn {
    std::list<Move*>::iterator in_rotation;
    std::multimap<uint64_t, Move*>::iterator by_size;
  };

  std::shared_ptr<Mover> mover_;
  std::optional<Turn> turn_;
  uint64_t posted_ = 0;
  int out_ = 0;
  bool stopped_ = false;
  Status status_;
};

struct Slice {
  Move* move;
  uint64_t offset, nbytes;
};

// Cuts moves into slices and shares a window among them. Subclasses carry the slices.
class Mover : public std::enable_shared_from_this<Mover>, Counted {
 public:
  enum class Reach {
    kAsks,   // The source sends each slice, and confirms afterwards.
    kHeld,   // It reads the source's memory by itself. The source holds the transfer open, and confirms.
    kAlone,  // It reads with no help from the source's owner, and `confirm` says whether that held on.
  };

  struct Abilities {
    const char* name;
    uint64_t slice_nbytes;
    int window;  // Slices out at once. A fence waits for no more than these.
    Reach reach;
    // It has no descriptor to wait on, so `poll` is called while slices are out.
    bool polled = false;
    // Worker threads carry its slices, so even a move of a few megabytes is shared among them.
    bool on_workers = true;
  };

  Mover(Runtime& runtime, Abilities abilities) : runtime_(runtime), abilities_(abilities) {}
  virtual ~Mover() = default;

  const Abilities& abilities() const { return abilities_; }

  // The link is open.
  virtual void open() {}
  // False while it is out of order, and the next mover stands in.
  virtual bool usable() const { return true; }
  // Calls back once it is known whether the mover works.
  virtual void when_ready(std::function<void(const Status&)> ready) { ready({}); }
  // Takes a call that is meant for it, which must lead to one answer, or throw.
  virtual bool called(uint64_t /*id*/, Call, Reader&) { return false; }

  // Prepares `move`, or returns false if its source is out of reach. Throws if the source has let go.
  virtual bool attach(Move& move) = 0;
  void start(Move& move);

  // Keeps `token` until the bytes that are still on their way for stopped moves have come and been dropped.
  virtual void hold_until_discarded(const std::shared_ptr<void>& /*token*/) {}
  // The peer has unregistered this memory.
  virtual void forget(uint64_t /*memory*/) {}
  // Called at each heartbeat: the most beats for which any one connection has owed bytes and brought none.
  virtual int beat() { return 0; }
  // The link is about to end, so keep nothing of the peer's for later.
  virtual void drain() {}
  // The link has ended, and every move has been stopped.
  virtual void close() {}

 protected:
  // Each slice must be reported to `landed` exactly once, after its last write, in any order.
  virtual void post(const Slice& slice) = 0;
  // Reports the move's slices as soon as it safely can. Doing nothing is correct.
  virtual void fence(Move&) {}
  virtual void poll() {}
  // Whether the source still holds on. It is asked after each move's last write.
  virtual Status confirm(const Move&) { return {}; }

  static void landed(const Slice& slice, const Status& status = {});
  // Has another mover carry a slice of ours, and later hurry it.
  static void pass_to(Mover& other, const Slice& slice) {
    slice.move->carrier = other.abilities_.name;
    other.post(slice);
  }
  static void fence_in(Mover& other, Move& move) { other.fence(move); }
  static bool stopped(const Slice& slice) { return slice.move->stopped_; }

  Runtime& runtime_;

 private:
  friend class Move;

  void post_next(Move& move);
  void fill_soon();
  void stop(Move& move);
  Move& whose_turn();
  void join_turns(Move& move);
  void leave_turns(Move& move);
  void report_if_done(Move& move);

  Abilities abilities_;
  std::list<Move*> turns_;
  std::multimap<uint64_t, Move*> by_bytes_left_;
  unsigned picks_ = 0;
  int out_ = 0;
  bool filling_ = false, polling_ = false;
};

}  // namespace kvflow
