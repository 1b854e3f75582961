// Opens registered memory to peers until it is concluded: by its deadline, a cancellation, or the memory's
// unregistration. It ends once nothing in this process touches the memory through its grants.
#pragma once

#include <map>

#include "core/grant.h"
#include "core/operation.h"

namespace kvflow {

class Lease : public Operation {
 public:
  Lease(Runtime& runtime, Grants& grants) : Operation(runtime), grants_(grants) {}

  // Opens some blocks of a registration, or all of it, under a new grant. Throws if it was unregistered.
  const Grant& add(uint64_t registration, std::optional<std::vector<uint32_t>> blocks, uint8_t access) {
    auto whole = grants_.find(registration);
    const auto narrow = grants_.narrow(*whole, std::move(blocks), access);
    holds_[narrow->descriptor().grant].take(std::move(whole), [this](const Status& why) { conclude(why); });
    return *narrow;
  }

 protected:
  void halt() override { revoke_grants({Code::kExpired, "the lease has ended"}); }
  void release() override { holds_.clear(); }

  void revoke_grants(const Status& why) {
    undrained_ = holds_.size() + 1;  // The extra one keeps the lease from ending inside the loop.
    for (const auto& [grant, hold] : holds_) {
      grants_.revoke(grant, why, [this, keep = shared_from_this()] {
        --undrained_;
        end_if_still();
      });
    }
    --undrained_;
  }

 private:
  bool busy() const override { return undrained_ > 0; }

  Grants& grants_;
  std::map<uint64_t, Hold> holds_;  // On each registration, by the id of the grant made from it.
  size_t undrained_ = 0;
};

}  // namespace kvflow
