#include "rdma/responder.h"

#include "core/cursor.h"

namespace kvflow {
namespace {

constexpr uint32_t kMostNics = 256;
// So that a frozen peer cannot keep them all.
constexpr int kMostBuffersPerPeer = 8;

}  // namespace

void Responder::connect(uint64_t id, Reader& body) {
  const auto their_nic = body.get<uint32_t>(), nic = body.get<uint32_t>();
  const auto theirs = body.get<QueuePair::Card>();
  if (their_nic >= kMostNics || nic >= fabric_.nics().size()) throw malformed("a NIC that is not there");
  const auto queue_pair = queue_pairs_[their_nic] =
      fabric_.make<QueuePair>(*fabric_.nics()[nic], QueuePair::Role::kSource, 0);
  fabric_.offload(
      [queue_pair, theirs] {
        queue_pair->open();
        queue_pair->connect(theirs);
      },
      [self = shared_from_this(), id, queue_pair](const Status& status) {
        Buffer reply;
        self->answer(id, status, reply.put(queue_pair->card()));
      });
}

void Responder::give_keys(uint64_t id, Reader& body) {
  const uint64_t memory = fabric_.grants.find(body.get<uint64_t>())->memory().id;
  fabric_.pin(memory, [self = shared_from_this(), id](std::shared_ptr<Pinned> pinned, const Status& status) {
    Buffer reply;
    if (pinned) pinned->remote.encode(reply);
    self->answer(id, status, reply);
  });
}

void Responder::pack(uint64_t id, Reader& body) {
  auto send = std::dynamic_pointer_cast<Send>(link_->find(body.get<uint64_t>()));
  const auto offset = body.get<uint64_t>(), nbytes = body.get<uint64_t>();
  // The reader has already been told why.
  if (!send) throw Failure(Code::kPeerLost, "the transfer is over");
  const uint64_t total = send->source().plan.nbytes();
  if (nbytes == 0 || nbytes > Staging::kNbytes || offset > total || nbytes > total - offset) {
    throw malformed("a request for bytes outside its transfer");
  }
  const auto claim = std::make_shared<Claim>(link_->shared_from_this(), "");
  link_->adopt(claim, id);
  packings_.push_back({claim, std::move(send), offset, nbytes});
  admit_packings();
}

void Responder::admit_packings() {
  for (; !packings_.empty() && buffers_ < kMostBuffersPerPeer; packings_.pop_front()) {
    const Packing& packing = packings_.front();
    if (packing.claim->concluded()) continue;
    ++buffers_;
    packing.claim->on_settled = [self = shared_from_this()](Claim&) {
      --self->buffers_;
      self->fabric_.runtime.monitor.defer([self] { self->admit_packings(); });
    };
    staging_->borrow(
        [self = shared_from_this(), packing](std::shared_ptr<Pinned> buffer, const Status& status) {
          buffer ? self->fill(packing, std::move(buffer)) : packing.claim->conclude(status);
        });
  }
}

void Responder::fill(const Packing& packing, std::shared_ptr<Pinned> buffer) {
  if (packing.claim->concluded()) return;
  if (!packing.send->pin()) return packing.claim->conclude({Code::kPeerLost, "the transfer is over"});
  Runtime& runtime = fabric_.runtime;
  runtime.workers.run([&runtime, chore = Chore(runtime), packing, buffer] {
    {
      Monitor::Unlock unlock(runtime.monitor);
      const End& source = packing.send->source();
      Cursor(source.plan, source.exposure.memory->bases, packing.offset)
          .gather(buffer->own_bytes.get(), packing.nbytes);
    }
    packing.send->unpin();
    if (packing.claim->concluded()) return;
    // The buffer stays as it is until the reader settles the claim.
    packing.claim->on_settled = [buffer, release = std::move(packing.claim->on_settled)](Claim& claim) {
      release(claim);
    };
    Buffer reply;
    buffer->remote.encode(reply.put(buffer->own_bytes.get()));
    packing.claim->grant(reply.view());
  });
}

void Responder::answer(uint64_t id, const Status& status, const Buffer& payload) {
  if (link_) link_->answer(id, status, payload.view());
}

void Responder::close() {
  link_ = nullptr;
  queue_pairs_.clear();
  packings_.clear();
  staging_.reset();
}

}  // namespace kvflow
