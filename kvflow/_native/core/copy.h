// A transfer between two of this process's own registrations.
#pragma once

#include "core/grant.h"
#include "core/mover.h"
#include "core/operation.h"

namespace kvflow {

class Copy : public Operation, private Move {
 public:
  Copy(Runtime& runtime, std::shared_ptr<Grant> from, Plan from_plan, std::shared_ptr<Grant> to, Plan to_plan)
      : Operation(runtime) {
    src = {from->descriptor(), std::move(from_plan)};
    dst = {to->descriptor(), std::move(to_plan)};
    outcome.nbytes = dst.plan.nbytes();
    const auto revoked = [this](const Status& why) { conclude(why); };
    src_hold_.take(std::move(from), revoked);
    dst_hold_.take(std::move(to), revoked);
  }

  Device source() const { return src.device(); }
  Device destination() const { return dst.device(); }

  void start(Mover& mover) {
    const Device device = destination().on_host() ? source() : destination();
    outcome.transport = device.on_host() ? mover.traits().transport : device.kind();
    mover.start(*this);
  }

 private:
  void moved(const Status& status) override {
    const auto keep = shared_from_this();
    conclude(status);
    end_if_still();
  }
  void halt() override { stop(); }
  bool busy() const override { return moving(); }
  void release() override {
    src_hold_.release();
    dst_hold_.release();
  }

  Hold src_hold_, dst_hold_;
};

}  // namespace kvflow
