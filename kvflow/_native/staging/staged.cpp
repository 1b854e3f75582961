#include "staging/staged.h"

namespace kvflow {

StagedMover::StagedMover(Runtime& runtime, Traits traits, StagingPools& pools, Link* link)
    : JobMover(runtime, traits),
      pools_(pools),
      link_(link),
      packer_(std::make_shared<Packer>(runtime, pools)) {}

void StagedMover::called(uint64_t id, uint8_t verb, Reader& body) {
  if (verb != kPackVerb) return Mover::called(id, verb, body);
  packer_->pack(*link_, id, body, [this](Device src) -> Pool& { return outgoing(src); });
}

Mover& StagedMover::wire(const Job&, Leg& leg) {
  Mover* const mover =
      link_ ? link_->router().route(leg).mover : pools_.mover(leg.src.device(), leg.dst.device());
  if (!mover) throw Failure(Link::out_of_reach());
  return *mover;
}

void StagedMover::begin(const JobPointer& job) {
  if (!incoming(*job->slice.move)) return ask_to_pack(job);
  unbuffered_.push_back(job);
  admit();
}

void StagedMover::admit() {
  for (; !unbuffered_.empty(); unbuffered_.pop_front()) {
    const JobPointer job = unbuffered_.front();
    if (job->over()) continue;
    Pool& pool = *incoming(*job->slice.move);
    // Small moves pass the window, and a frozen peer must not keep every buffer.
    if (admitted_ >= std::clamp<size_t>(pool.capacity() / 2, 1, traits().window)) return;
    ++admitted_;
    job->admission = {nullptr, [this, keep = shared_from_this()](void*) {
                        --admitted_;
                        runtime_.monitor.defer([this, keep] { admit(); });
                      }};
    runtime_.monitor.defer([this, &pool, job] {
      pool.borrow([this, job](Pool::Lent buffer, const Status& status) {
        if (job->over()) return;
        job->buffer = std::move(buffer);
        job->buffer ? ask_to_pack(job) : wire_failed(job, status);
      });
    });
  }
}

void StagedMover::ask_to_pack(const JobPointer& job) {
  const auto& [move, offset, nbytes] = job->slice;
  if (!packs(move->src.part(offset, nbytes))) return fetch(job);
  Buffer request;
  request.put(move->exchange).put(move->src.skip + offset).put(nbytes);
  const BackendCall pack{traits().name, kPackVerb, /*opens_claim=*/true};
  job->packing =
      link_->ask(pack, request.view(), [this, link = link_, job](const Status& status, Reader& reply) {
        job->packing = nullptr;
        if (job->over()) return status.ok() ? link->answer(reply.get<uint64_t>(), {}) : void();
        if (!status.ok()) return finish(job, status);
        job->claim = reply.get<uint64_t>();
        job->packed = MemoryDescriptor::decode(reply);
        fetch(job);
      });
}

void StagedMover::fetch(const JobPointer& job) {
  const auto& [move, offset, nbytes] = job->slice;
  const auto leg = std::make_shared<Leg>(
      runtime_, job->claim ? Pool::first_bytes(job->packed, nbytes) : move->src.part(offset, nbytes),
      job->buffer ? Pool::first_bytes(*job->buffer, nbytes) : move->dst.part(offset, nbytes));
  leg->exchange = job->claim ? job->claim : move->exchange;
  Mover* mover = nullptr;
  if (const Status status = attempt([&] { mover = &wire(*job, *leg); }); !mover)
    return wire_failed(job, status);
  (job->leg = leg)->start(*mover, [this, job](const Status& status) {
    const auto ended = std::move(job->leg);
    if (stopped(job->slice)) return finish(job, status);
    if (!status.ok()) return wire_failed(job, status);
    if (link_) job->slice.move->transport = ended->transport;
    release_packed(*job);
    job->buffer ? store(job) : finish(job, {});
  });
}

void StagedMover::store(const JobPointer& job) {
  const auto& [move, offset, nbytes] = job->slice;
  job->leg = std::make_shared<Leg>(runtime_, Pool::first_bytes(*job->buffer, nbytes),
                                   move->dst.part(offset, nbytes));
  job->leg->start(*pools_.mover(job->leg->src.device(), job->leg->dst.device()),
                  [this, job](const Status& status) {
                    job->leg = nullptr;
                    finish(job, status);
                  });
}

void StagedMover::release_packed(Job& job) {
  if (job.claim) link_->answer(std::exchange(job.claim, 0), {});
}

Slice StagedMover::drop(Job& job) {
  release_packed(job);
  if (const auto packing = std::move(job.packing))
    packing->conclude({Code::kPeerLost, "the transfer is over"});
  job.buffer = nullptr;
  job.admission = nullptr;
  return remove(job);
}

}  // namespace kvflow
