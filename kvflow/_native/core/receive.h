// The end of a transfer that owns the destination: our pull, or a peer's push.
#pragma once

#include "core/exchange.h"
#include "core/grant.h"
#include "core/mover.h"

namespace kvflow {

class Receive : public Exchange, private Move {
 public:
  Receive(std::shared_ptr<Link> link, End source, std::shared_ptr<Grant> grant, Plan plan);

  // Serves a PUSH frame.
  static void serve(Link& link, uint64_t id, Reader& body);

  bool is_small() const override { return dst.plan.nbytes() <= kSmallNbytes; }

 private:
  size_t cost() const override;
  void begin() override;
  void answered(std::string_view payload) override;
  void moved(const Status& status) override;

  void halt() override;
  bool busy() const override { return moving(); }
  void release() override;

  void start(Mover* mover);

  Hold hold_;
  Mover* chosen_ = nullptr;
  // For a push that is slow to stop, since its sender takes the link's end for a stop.
  std::shared_ptr<void> bye_delay_;
  bool pushed_ = false, have_all_ = false;
};

}  // namespace kvflow
