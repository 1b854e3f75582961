// An operation that both ends of a link take part in.
#pragma once

#include <list>

#include "core/channel.h"
#include "core/operation.h"

namespace kvflow {

class Link;

class Exchange : public Operation {
 public:
  explicit Exchange(std::shared_ptr<Link> link);

  // A message for the peer's mailbox, sent once the rest has succeeded.
  std::string notification;

  // Whether one round trip ends it, so that its caller may spin for the answer.
  virtual bool is_small() const = 0;

 protected:
  friend class Link;

  // The bytes that its frames will take in buffers.
  virtual size_t cost() const = 0;
  // Whether it opens a claim. One may wait long for its ticket, and must not keep other calls out meanwhile.
  virtual bool claiming() const { return false; }
  // Whether it has the peer write to its own memory.
  virtual bool pushing() const { return false; }
  // Sends this end's request. May throw.
  virtual void begin() = 0;
  // The peer has done its part.
  virtual void answered(std::string_view payload) = 0;

  void peer_ended(const Status& status, std::string_view payload);
  void call(Call kind, std::string_view payload);
  void succeed();
  bool notifying() const { return notifying_; }
  void release() override;

  std::shared_ptr<Link> link_;
  uint64_t id_ = 0;
  bool peer_waits_ = false;  // For this end's END frame.

 private:
  std::optional<std::pair<std::list<Exchange*>*, std::list<Exchange*>::iterator>> place_in_queue_;
  size_t charged_ = 0;
  bool notifying_ = false;
};

// One CALL and its answer.
class Request : public Exchange {
 public:
  Request(std::shared_ptr<Link> link, Call kind, std::string payload, bool opens_claim = false)
      : Exchange(std::move(link)), kind_(kind), payload_(std::move(payload)), opens_claim_(opens_claim) {}

  bool is_small() const override { return kind_ != Call::kQuery; }

 private:
  size_t cost() const override { return payload_.size(); }
  bool claiming() const override {
    return kind_ == Call::kClaim || kind_ == Call::kStoreClaim || opens_claim_;
  }
  void begin() override { call(kind_, payload_); }
  void answered(std::string_view payload) override {
    outcome.payload = payload;
    succeed();
  }

  Call kind_;
  std::string payload_;
  bool opens_claim_;
};

}  // namespace kvflow
