#include "staging/packer.h"

#include "staging/leg.h"

namespace kvflow {

// It stays open after its answer, and its buffer as it is, until the reader's END.
class Packer::PackedSlice : public Source {
 public:
  PackedSlice(Link& link, std::shared_ptr<Source> whole, uint64_t offset, uint64_t nbytes)
      : Source(link.shared_from_this()), whole_(std::move(whole)), offset_(offset), nbytes_(nbytes) {}

  void fill(StagingPools& pools, Pool::Lent buffer) {
    if (concluded()) return;
    if (!whole_->begin_read()) return conclude(whole_->outcome.status.ok() ? over() : whole_->outcome.status);
    begin_read();
    buffer_ = std::move(buffer);
    const End into = Pool::first_bytes(*buffer_, nbytes_);
    if (into.device().on_host()) pools.packed_nbytes += nbytes_;
    leg_ = std::make_shared<Leg>(runtime_, whole_->source().part(offset_, nbytes_), into);
    leg_->start(*pools.mover(leg_->src.device(), into.device()),
                [this, keep = shared_from_this()](const Status& status) {
                  if (!status.ok()) conclude(status);
                  if (!concluded()) {
                    src_ = leg_->dst;
                    Buffer reply;
                    buffer_->encode(reply.put(id_));
                    peer_waits_ = false;
                    link_->answer(id_, {}, reply.view());
                  }
                  leg_ = nullptr;
                  std::exchange(whole_, nullptr)->end_read();
                  end_read();
                });
  }

  static Status over() { return {Code::kPeerLost, "the transfer is over"}; }

  std::function<void()> on_release;

 private:
  bool is_small() const override { return false; }
  size_t cost() const override { return 0; }
  void begin() override {}
  void answered(std::string_view) override { succeed(); }
  void halt() override {
    if (leg_) leg_->stop();
  }
  void release() override {
    buffer_ = nullptr;
    if (on_release) on_release();
    Exchange::release();
  }

  std::shared_ptr<Source> whole_;
  uint64_t offset_, nbytes_;
  Pool::Lent buffer_;
  std::shared_ptr<Leg> leg_;
};

void Packer::pack(Link& link, uint64_t id, Reader& body, const std::function<Pool&(Device)>& pool_for) {
  auto whole = std::dynamic_pointer_cast<Source>(link.find(body.get<uint64_t>()));
  const auto offset = body.get<uint64_t>(), nbytes = body.get<uint64_t>();
  // The reader has already been told why.
  if (!whole) throw Failure(PackedSlice::over());
  whole->check(offset, nbytes);
  Pool& pool = pool_for(whole->source().device());
  if (nbytes > pool.options.buffer_nbytes) throw malformed("a slice that is larger than a buffer");
  const auto packed = std::make_shared<PackedSlice>(link, std::move(whole), offset, nbytes);
  link.adopt(packed, id);
  queues_[&pool].waiting.push_back(packed);
  admit(pool);
}

void Packer::admit(Pool& pool) {
  // So that a frozen peer cannot keep them all.
  const size_t share = std::clamp<size_t>(pool.options.max_buffers / 2, 1, 8);
  Queue& queue = queues_[&pool];
  for (; !queue.waiting.empty() && queue.out < share; queue.waiting.pop_front()) {
    const auto packed = queue.waiting.front();
    if (packed->concluded()) continue;
    ++queue.out;
    packed->on_release = [self = shared_from_this(), &pool] {
      --self->queues_[&pool].out;
      self->runtime_.monitor.defer([self, &pool] { self->admit(pool); });
    };
    pool.borrow([&pools = pools_, packed](Pool::Lent buffer, const Status& status) {
      buffer ? packed->fill(pools, std::move(buffer)) : packed->conclude(status);
    });
  }
}

}  // namespace kvflow
