#include "staging/staged.h"

#include "host/scratch.h"

namespace kvflow {
namespace {

constexpr auto kMode = Mover::Mode::kOneSided;
constexpr Mover::Traits kForDevices{"staging", "host", kMode, StagingPools::kPinnedNbytes, 3};
constexpr Mover::Traits kForShortRuns{"staging", "host", kMode, StagingPools::kPackedNbytes, 8};
constexpr BackendCall kPackCall{"staging", 0, /*opens_claim=*/true};

bool has_short_runs(const End& end) {
  constexpr int kSample = 32;
  iovec vectors[kSample];
  const uint64_t middle = end.nbytes() / 2;
  return end.nbytes() > 0 &&
         short_runs(end.cursor(middle).fill(vectors, kSample, end.nbytes() - middle), kSample);
}

}  // namespace

StagedMover::StagedMover(Runtime& runtime, StagingPools& pools, Link* link, Purpose purpose)
    : JobMover(runtime, purpose == Purpose::kDevices ? kForDevices : kForShortRuns),
      pools_(pools),
      link_(link),
      purpose_(purpose),
      packer_(std::make_shared<Packer>(runtime, pools)) {}

bool StagedMover::attach(Move& move) {
  if (purpose_ == Purpose::kDevices) return !move.src.device().on_host() || !move.dst.device().on_host();
  return move.src.descriptor.memory && move.src.device().on_host() && has_short_runs(move.src);
}

void StagedMover::called(uint64_t id, uint8_t verb, Reader& body) {
  verb == kPackCall.verb ? packer_->pack(*link_, id, body) : Mover::called(id, verb, body);
}

void StagedMover::begin(const JobPointer& job) {
  if (link_ && job->slice.move->dst.device().on_host()) return ask_to_pack(job);
  unbuffered_.push_back(job);
  admit();
}

void StagedMover::admit() {
  for (; !unbuffered_.empty(); unbuffered_.pop_front()) {
    const JobPointer job = unbuffered_.front();
    if (job->over()) continue;
    Pool& pool = pools_.incoming(job->slice.move->src.device(), job->slice.move->dst.device());
    // Small moves pass the window, and a frozen peer must not keep every buffer.
    if (buffered_ >= std::clamp<size_t>(pool.options.max_buffers / 2, 1, kForDevices.window)) return;
    job->admitted = ++buffered_;
    runtime_.monitor.defer([this, &pool, job] {
      pool.borrow([this, job](Pool::Lent buffer, const Status& status) {
        if (job->over()) return;
        job->buffer = std::move(buffer);
        job->buffer ? ask_to_pack(job) : finish(job, status);
      });
    });
  }
}

void StagedMover::ask_to_pack(const JobPointer& job) {
  const auto& [move, offset, nbytes] = job->slice;
  if (!link_ || (purpose_ == Purpose::kDevices && move->src.device().on_host())) return fetch(job);
  Buffer request;
  request.put(move->exchange).put(move->src.skip + offset).put(nbytes);
  job->packing =
      link_->ask(kPackCall, request.view(), [this, link = link_, job](const Status& status, Reader& reply) {
        job->packing = nullptr;
        if (job->over()) return status.ok() ? link->answer(reply.get<uint64_t>(), {}) : void();
        if (!status.ok()) return finish(job, status);
        job->claim = reply.get<uint64_t>();
        job->packed = MemoryDescriptor::decode(reply);
        fetch(job);
      });
}

void StagedMover::fetch(const JobPointer& job) {
  Move& move = *job->slice.move;
  const uint64_t offset = job->slice.offset, nbytes = job->slice.nbytes;
  const auto leg = std::make_shared<Leg>(
      runtime_, job->claim ? Pool::first_bytes(job->packed, nbytes) : move.src.part(offset, nbytes),
      job->buffer ? Pool::first_bytes(*job->buffer, nbytes) : move.dst.part(offset, nbytes));
  leg->exchange = job->claim ? job->claim : move.exchange;
  Mover* mover = nullptr;
  const Status status = attempt([&] {
    mover = link_ ? link_->router().route(*leg).mover : pools_.mover(leg->src.device(), leg->dst.device());
  });
  if (!mover) return finish(job, status.ok() ? Link::out_of_reach() : status);
  job->leg = leg;
  run(job, *mover, [this, job, leg] {
    if (link_) job->slice.move->transport = leg->transport;
    release_packed(*job);
    job->buffer ? store(job) : finish(job, {});
  });
}

void StagedMover::store(const JobPointer& job) {
  const auto& [move, offset, nbytes] = job->slice;
  job->leg = std::make_shared<Leg>(runtime_, Pool::first_bytes(*job->buffer, nbytes),
                                   move->dst.part(offset, nbytes));
  run(job, *pools_.mover(job->leg->src.device(), job->leg->dst.device()), [this, job] { finish(job, {}); });
}

void StagedMover::run(const JobPointer& job, Mover& mover, std::function<void()> next) {
  job->leg->start(mover, [this, job, next = std::move(next)](const Status& status) {
    job->leg = nullptr;
    status.ok() && !stopped(job->slice) ? next() : finish(job, status);
  });
}

void StagedMover::release_packed(Job& job) {
  if (job.claim) link_->answer(std::exchange(job.claim, 0), {});
}

void StagedMover::finish(JobPointer job, const Status& status) {
  release_packed(*job);
  if (const auto packing = std::move(job->packing))
    packing->conclude({Code::kPeerLost, "the transfer is over"});
  job->buffer = nullptr;
  const Slice slice = remove(*job);
  if (job->admitted) {
    --buffered_;
    admit();
  }
  landed(slice, status);
}

}  // namespace kvflow
