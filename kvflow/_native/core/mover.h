// Brings bytes into this process's memory, for a back end, for staging or for a device.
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
  bool pinnable() const { return !descriptor.memory || descriptor.memory->pinnable; }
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
  const char* transport = nullptr;   // Of the last mover that was given any of it.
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

  // Its places among the moves that wait for the window.
  struct Queued {
    std::list<Move*>::iterator in_rotation;
    std::multimap<uint64_t, Move*>::iterator by_size;
  };

  std::shared_ptr<Mover> mover_;
  Mover* fallback_ = nullptr;  // If `mover_` has passed it a slice.
  std::optional<Queued> queued_;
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
  enum class Mode {
    kTwoSided,    // The source sends each slice when asked, and confirms afterwards.
    kOneSided,    // The receiver reads. The source holds the transfer open, and confirms afterwards.
    kUnattended,  // The receiver reads with no word to the source, and `confirm` says whether that held on.
  };

  struct Traits {
    const char* name;       // Its back end's.
    const char* transport;  // What users are told.
    Mode mode;
    uint64_t slice_nbytes;
    int window;  // Slices out at once. A fence waits for no more than these.
    // How many threads copy its slices. A move is cut finer than `slice_nbytes` to keep them all busy.
    int threads = 1;
  };

  Mover(Runtime& runtime, Traits traits) : runtime_(runtime), traits_(traits) {}
  virtual ~Mover() = default;

  const Traits& traits() const { return traits_; }
  // Whether it can move between these two kinds of memory.
  virtual bool supports(Device src, Device dst) const { return src.on_host() && dst.on_host(); }
  // Whether such a source must first be gathered into a buffer there, and whether such a destination must be
  // filled from a buffer here.
  virtual bool needs_packing(const End& /*src*/) const { return false; }
  virtual bool needs_bounce(const End& /*dst*/) const { return false; }

  // The link is open.
  virtual void open() {}
  // False while it is out of order, and the next mover stands in.
  virtual bool usable() const { return true; }
  // Calls back once it is known whether the mover works.
  virtual void when_ready(std::function<void(const Status&)> ready) { ready({}); }
  // Serves a BackendCall from its other end. It must lead to one answer, or throw.
  virtual void called(uint64_t /*id*/, uint8_t /*verb*/, Reader&) { throw malformed("an unknown call"); }

  // Prepares `move`, or returns false if its source is out of reach. Throws if the source has let go.
  virtual bool attach(Move&) { return true; }
  void start(Move& move) noexcept;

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
  // Each slice must be reported to `landed` exactly once, after its last write, in any order. This is called
  // under the lock, so the copy itself and any vendor's call belong on another thread.
  virtual void post(const Slice& slice) = 0;
  // Reports the move's slices as soon as it safely can. Doing nothing is correct.
  virtual void fence(Move&) {}
  // Whether the source still holds on. It is asked after each move's last write.
  virtual Status confirm(const Move&) { return {}; }

  static void landed(const Slice& slice, const Status& status = {}) noexcept;
  // Has one of the router's fallbacks carry a slice, which still counts against this mover's window.
  static void fall_back(const Slice& slice, Mover& fallback);
  static bool stopped(const Slice& slice) { return slice.move->stopped_; }

  Runtime& runtime_;

 private:
  friend class Move;

  void post_next(Move& move);
  void fill_soon();
  void stop(Move& move) noexcept;
  Move& next_move();
  void enqueue(Move& move);
  void dequeue(Move& move);
  void report_if_done(Move& move);

  const Traits traits_;
  std::list<Move*> rotation_;
  std::multimap<uint64_t, Move*> by_bytes_left_;
  unsigned picks_ = 0;
  int out_ = 0;
  bool filling_ = false;
};

}  // namespace kvflow
