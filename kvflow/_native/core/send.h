// The end of a transfer that owns the source: our push, or a peer's pull.
#pragma once

#include "core/exchange.h"
#include "core/grant.h"
#include "core/mover.h"

namespace kvflow {

class Send : public Exchange {
 public:
  Send(std::shared_ptr<Link> link, std::shared_ptr<Grant> grant, Plan plan, End destination);

  // Serves a PULL frame.
  static void serve(Link& link, uint64_t id, Reader& body);

  bool brief() const override { return src_.plan.nbytes() <= kSmallNbytes; }
  const End& source() const { return src_; }

  // A thread reads the source only between these two. `pin` fails once the outcome is settled.
  bool pin();
  void unpin();

 private:
  Carriage carriage() const;
  size_t cost() const override;
  void begin() override;
  void answered(std::string_view payload) override;

  bool stirring() const override { return pins_ > 0; }
  void release() override;

  End src_, dst_;
  Hold hold_;
  int pins_ = 0;
};

// Answers a peer's WANT frames, for a transport that is not one-sided.
class Supplier {
 public:
  // `send` is null if the transfer is over; the peer must still be told that nothing comes.
  virtual void supply(std::shared_ptr<Send> send, uint64_t offset, uint64_t nbytes, uint32_t lane) = 0;

 protected:
  ~Supplier() = default;
};

}  // namespace kvflow
