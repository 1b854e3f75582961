#include "backends/rdma/rdma.h"

#include "host/scratch.h"

namespace kvflow {
namespace {

constexpr uint64_t kSliceNbytes = 1 << 20;
constexpr int kSlicesPerNic = 8;
constexpr int kMaxAttempts = 3;

// Other failures say that the source has let go, which no transport can help.
bool is_rdma_fault(const Status& status) {
  return status.code == Code::kCapacity || status.code == Code::kDevice;
}

bool has_short_runs(const End& end) {
  constexpr int kSample = 32;
  iovec vectors[kSample];
  const uint64_t middle = end.nbytes() / 2;
  return end.nbytes() > 0 &&
         short_runs(end.cursor(middle).fill(vectors, kSample, end.nbytes() - middle), kSample);
}

}  // namespace

RdmaMover::RdmaMover(Fabric& fabric, RdmaPeer peer, AddressBook told, std::shared_ptr<Mover> fallback)
    : JobMover(fabric.runtime, {"rdma", "rdma", Mode::kOneSided, kSliceNbytes,
                                kSlicesPerNic * static_cast<int>(fabric.nics().size())}),
      fabric_(fabric),
      link_(peer.link),
      fallback_(std::move(fallback)),
      rails_(std::make_shared<Rails>(fabric, std::move(peer), std::move(told), [this] { rails_changed(); })),
      responder_(std::make_shared<Responder>(fabric, link_)) {}

bool RdmaMover::needs_packing(const End& src) const {
  // Each run of the source would cost a request.
  return src.descriptor.memory && (!src.pinnable() || has_short_runs(src));
}

void RdmaMover::open() { rails_->open(); }

void RdmaMover::when_ready(std::function<void(const Status&)> ready) {
  ready_.push_back(std::move(ready));
  rails_changed();
}

void RdmaMover::rails_changed() {
  const auto keep = self();
  const bool up = rails_->any_up(), expected = rails_->any_expected();
  if (up) fabric_.register_ahead();
  if (std::exchange(was_usable_, expected) != expected) {
    link_.notice(expected ? "RDMA works again" : no_path().text + (fallback_ ? "; falling back to tcp" : ""));
  }
  // With no fallback, even a slight hope is worth the wait.
  if (!up && (fallback_ ? expected : rails_->any_searching())) return;
  for (const auto& ready : std::exchange(ready_, {})) ready(up || fallback_ ? Status{} : no_path());
  for_each_job([&](const JobPointer& job) {
    if (std::exchange(job->wants_rail, false)) up ? advance(job) : give_up(job, no_path());
  });
}

Status RdmaMover::no_path() const { return {Code::kDevice, "no RDMA path works (" + rails_->fault() + ")"}; }

void RdmaMover::called(uint64_t id, uint8_t verb, Reader& body) {
  if (verb == kConnectCall.verb) return responder_->connect(id, body);
  if (verb == kKeysCall.verb) return responder_->send_keys(id, body);
  if (verb == kDisconnectCall.verb) return responder_->disconnect(id, body);
  if (verb != kPortsCall.verb) return Mover::called(id, verb, body);
  AddressBook theirs = AddressBook::decode(body, rails_->their_nics());
  if (theirs.ports != rails_->their_addresses().ports) {
    // The keys that we have lack those of a port that has just come up.
    for (const auto& [memory, known] : decltype(keys_)(keys_)) forget(memory);
  }
  rails_->ports_called(id, std::move(theirs));
}

void RdmaMover::forget(uint64_t memory) {
  const auto found = keys_.find(memory);
  if (found != keys_.end() && found->second.keys) keys_.erase(found);
}

int RdmaMover::beat() {
  rails_->retry(false);
  return 0;  // A NIC times out by itself.
}

void RdmaMover::close() {
  rails_->close();
  responder_->close();
  keys_.clear();
  for (const auto& ready : std::exchange(ready_, {})) ready(Link::lost());
}

void RdmaMover::advance(const JobPointer& job) {
  if (job->over()) return;
  if (!usable()) return give_up(job, no_path());
  if (!job->destination) return register_destination(job);
  if (!job->source_keys) return fetch_keys(job);
  if (Rail* const rail = rails_->best(job->destination->local.numa_node, job->source_keys->numa_node)) {
    return start_read(job, *rail);
  }
  job->wants_rail = true;
  if (!fallback_) rails_->retry(true);
  rails_changed();
}

void RdmaMover::register_destination(const JobPointer& job) {
  fabric_.register_memory(job->slice.move->dst.descriptor.memory->id,
                          [this, job](std::shared_ptr<MemoryRegion> region, const Status& status) {
                            if (job->over()) return;
                            job->destination = std::move(region);
                            status.ok() ? advance(job) : give_up(job, status);
                          });
}

void RdmaMover::fetch_keys(const JobPointer& job) {
  const MemoryDescriptor& source = job->slice.move->src.descriptor;
  const uint64_t memory = source.memory->id;
  KnownKeys& known = keys_[memory];
  if ((job->source_keys = known.keys)) return advance(job);
  known.waiting.push_back(job);
  if (known.waiting.size() > 1) return;
  ++fabric_.counters.key_fetches;
  link_.ask(
      kKeysCall, Buffer().put(memory).view(), [self = self(), memory](const Status& status, Reader& reply) {
        const auto keys = status.ok()
                              ? std::make_shared<const Keys>(Keys::decode(reply, self->rails_->their_nics()))
                              : nullptr;
        const auto waiting = std::move(self->keys_.extract(memory).mapped().waiting);
        if (keys) self->keys_[memory].keys = keys;
        for (const auto& job : waiting) {
          if (job->over()) continue;
          job->source_keys = keys;
          keys ? self->advance(job) : self->give_up(job, {status.code, "at the source, " + status.text});
        }
      });
}

void RdmaMover::start_read(const JobPointer& job, Rail& rail) {
  const auto& [move, offset, nbytes] = job->slice;
  const auto read = job->read = std::make_shared<Read>();
  read->src = KeyedCursor{move->src.cursor(offset), job->source_keys.get(), rail.path().their_nic};
  read->dst = KeyedCursor{move->dst.cursor(offset), &job->destination->local, rail.nic};
  read->left = nbytes;
  read->done = [self = self(), job, nic = rail.nic](Read::Result result) {
    if (result == Read::Result::kLanded) {
      self->fabric_.counters.by_nic[nic].nbytes += job->slice.nbytes;
      (*self->rails_)[nic].slice_landed();
    }
    self->read_ended(job, result);
  };
  job->send_queue = rail.next_queue();
  job->send_queue->start(read);
}

void RdmaMover::read_ended(const JobPointer& job, Read::Result result) {
  job->read = nullptr;
  job->send_queue = nullptr;
  if (result == Read::Result::kLanded || stopped(job->slice)) return landed(drop(*job));
  if (result != Read::Result::kInterrupted && ++job->attempts == kMaxAttempts) {
    return give_up(job, {Code::kDevice, "an RDMA READ failed three times"});
  }
  if (result == Read::Result::kRefused) {
    // The source's own answer says whether it has let go.
    forget(job->slice.move->src.descriptor.memory->id);
    job->source_keys = nullptr;
  }
  advance(job);
}

void RdmaMover::give_up(const JobPointer& job, const Status& why) {
  const Slice slice = drop(*job);
  if (!fallback_ || !is_rdma_fault(why)) return landed(slice, why);
  if (was_usable_ && std::exchange(last_notice_, why.text) != why.text)
    link_.notice(why.text + "; that transfer falls back to tcp");
  fall_back(slice, *fallback_);
}

Slice RdmaMover::drop(Job& job) {
  job.destination = nullptr;
  return remove(job);
}

}  // namespace kvflow
