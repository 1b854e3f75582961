// A link's movers, and the choice of one for each transfer.
#pragma once

#include "core/mover.h"

namespace kvflow {

// How a PULL or a PUSH asks for its bytes to travel.
enum class Protocol : uint8_t {
  kInline,     // Inside the PUSH, or inside the PULL's answer.
  kRequested,  // The receiver's mover fetches them.
  kDescribed,  // The same, and the PUSH says where its source lies, which a one-sided mover needs to know.
};

struct Route {
  Mover* mover = nullptr;  // Null if nothing reaches the source.
  // For a pull: having the source answer with the bytes is quicker than using `mover`.
  bool prefers_inline = false;
};

class Router {
 public:
  using Movers = std::vector<std::shared_ptr<Mover>>;

  // They take the device memory that no back end can move, and the host memory that one needs buffers for.
  void set_staging(std::shared_ptr<Mover> for_devices, std::shared_ptr<Mover> for_host);
  // Adds a back end's mover, ahead of those that are already there.
  void prefer(std::shared_ptr<Mover> mover);
  void clear() { *this = {}; }

  // The receiver's choice, for a pull or for a peer's push: the best back end that can move this pair of
  // memories, or else staging. The mover is attached to `move`.
  Route route(Move& move) const;
  // A pusher chooses no mover, but sends what the receiver's choice will need. `complete` says that the
  // best back end reaches all of our host memory.
  Protocol push_protocol(const End& src, const End& dst, bool complete) const;

  // The best mover for host memory, and the best of those that work now.
  Mover& preferred() const { return *for_host_.front(); }
  const Mover& current() const;
  // That of the best mover which works now, for any kind of memory.
  const char* transport() const;
  // The fallbacks for slices that a mover cannot carry after all. `two_sided` may be null.
  std::shared_ptr<Mover> two_sided() const;
  std::shared_ptr<Mover> staging() const { return device_staging_; }

  const Movers& movers() const { return all_; }
  bool has_one_sided() const;
  // The mover that serves the calls of the back end of that name. Throws if there is none.
  Mover& named(std::string_view name) const;

 private:
  bool fits_inline(const End& src, const End& dst) const;

  Movers all_, direct_, for_host_;  // Best first.
  std::shared_ptr<Mover> device_staging_, host_staging_;
};

// What describing a source adds to a PUSH frame.
size_t description_nbytes(const End& src);

}  // namespace kvflow
