// Blocks that are open to the holders of one ticket, until the lease ends. It ends exactly once.
#pragma once

#include <list>
#include <memory_resource>

#include "core/claim.h"
#include "handoff/readers.h"

namespace kvflow {

class Lease : public Operation {
 public:
  enum class Kind : uint8_t { kOffer, kReservation };

  // Some blocks of one cache.
  struct Part {
    uint64_t grant = 0;
    std::vector<uint32_t> blocks;
    std::string note;  // For the claimant's Python side.
  };

  // What outlives the end.
  struct Epitaph {
    Kind kind;
    std::string ending;
    std::pmr::vector<std::pair<std::shared_ptr<const std::string>, std::pmr::string>> parts;

    Epitaph copy_in(std::pmr::memory_resource* memory) const { return {kind, ending, {parts, memory}}; }
    Status why() const;
    // Answers a late claim.
    void show(Claim& claim) const;
  };

  Lease(Runtime& runtime, Grants& grants, Kind kind) : Operation(runtime), grants_(grants), kind_(kind) {}

  // Throws, and holds nothing, if a cache is gone.
  void open(std::vector<Part> parts);
  // Takes over from what happened before the lease existed.
  void start(Readers early, std::function<void(const Epitaph&)> on_concluded);

  Kind kind() const { return kind_; }
  Seconds expiry() const { return expiry_; }
  void expire_at(Seconds when);

  // Claims wait until this is 0: the caller's streams have yet to write the blocks, or to finish with them.
  size_t gates = 0;
  void fail(const Status& why) { end("failed", why); }

  // Grants the claim or refuses it.
  void admit(Claim& claim);
  void waive(Seat seat, Verdict verdict);

 protected:
  // Throws to refuse. Gives, for each part, which of the claimant's layers it is to move.
  virtual std::vector<std::string> accept(Claim& claim, Reader& terms) = 0;
  virtual void settled(Claim& claim) = 0;
  // Ends the lease if nothing more is awaited. Called only while no claim is open.
  virtual void review() = 0;

  void end(const char* ending, const Status& why = {});

  Readers readers_;

 private:
  struct Opened {
    std::shared_ptr<const std::string> description;
    MemoryDescriptor descriptor;
    Part part;
    Hold hold;
  };

  void review_if_idle();
  void tell_of_expiry();
  Epitaph epitaph() const;
  void halt() override;
  bool busy() const override { return undrained_ > 0; }
  void release() override;
  Counters::Handoffs& counters() { return runtime_.counters->handoffs[static_cast<int>(kind_)]; }

  Grants& grants_;
  const Kind kind_;
  std::list<Opened> opened_;
  std::unordered_set<Claim*> claims_;
  std::function<void(const Epitaph&)> on_concluded_;
  Seconds expiry_ = 0;
  size_t undrained_ = 0;
};

}  // namespace kvflow
