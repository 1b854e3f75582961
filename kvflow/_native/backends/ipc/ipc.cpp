#include "backends/ipc/ipc.h"

#include "device/acl.h"

namespace kvflow {

constexpr BackendCall kExportCall{"ipc", 0, /*opens_claim=*/true};

bool IpcMover::attach(Move& move) {
  if (same_process_ && !npus()[move.dst.device().index].reaches(move.src.device().index)) return false;
  const auto known = views_.find({move.src.descriptor.memory->id, move.dst.device().index});
  if (known != views_.end() && !known->second->opening && !known->second->memory) return false;
  move.view = view_for(move);
  return true;
}

void IpcMover::called(uint64_t id, uint8_t verb, Reader& body) {
  if (verb != kExportCall.verb) return Mover::called(id, verb, body);
  if (!depot_.accelerator) throw malformed("a request to export host memory");
  npus().exports.serve(*link_, id, body);
}

void IpcMover::forget(uint64_t memory) {
  views_.erase(views_.lower_bound({memory, 0}), views_.lower_bound({memory + 1, 0}));
}

void IpcMover::drain() {
  draining_ = true;
  views_.clear();
}

void IpcMover::close() {
  if (depot_.accelerator) npus().exports.outlast(link_->id());
  link_ = nullptr;
  lifeline_.reset();
  views_.clear();
}

std::shared_ptr<IpcMover::View> IpcMover::view_for(const Move& move) {
  const auto theirs = move.src.descriptor.memory;
  const int device = move.dst.device().index;
  if (const auto known = views_.find({theirs->id, device}); known != views_.end()) return known->second;
  Npu& npu = npus()[device];
  if (!lifeline_) lifeline_ = std::make_shared<LivenessPipe>();
  const std::shared_ptr<View> view(new View, [&npu, mover = std::weak_ptr(self())](View* last) {
    npu.offload([last] { last->keys.close(); },
                [last, mover](const Status&) {
                  const std::unique_ptr<View> closed(last);
                  if (const auto self = mover.lock(); self && self->link_ && closed->claim)
                    self->link_->answer(closed->claim, {});
                });
  });
  view->farewell_delay = link_->delay_farewell();
  view->lifeline = lifeline_;
  if (!draining_) views_[{theirs->id, device}] = view;
  // The pid that the driver knows, which in a container is not this process's own.
  const auto pid = std::make_shared<int32_t>();
  npu.offload(
      [pid] { acl::check(acl::library().aclrtDeviceGetBareTgid(pid.get()), "finding this process's id"); },
      [self = self(), view, theirs, device, pid](const Status& status) {
        if (!status.ok() || !self->link_) return self->opened(*view);
        self->link_->ask(kExportCall, Buffer().put(theirs->id).put(*pid).put(view->lifeline->name()).view(),
                         [self, view, theirs, device](const Status& status, Reader& reply) {
                           status.ok() ? self->import(view, theirs, device, reply) : self->opened(*view);
                         });
      });
  return view;
}

void IpcMover::import(std::shared_ptr<View> view, std::shared_ptr<const Memory> theirs, int device,
                      Reader& reply) {
  view->claim = reply.get<uint64_t>();
  const auto tensors = std::make_shared<std::vector<Tensor>>(theirs->tensors);
  npus()[device].offload(
      [view, tensors, device, keys = reply.get_array<IpcKey>()] {
        const auto addresses = view->keys.import_all(keys, device);
        for (Tensor& tensor : *tensors) {
          const auto key =
              std::find_if(keys.begin(), keys.end(), [&](const IpcKey& key) { return key.holds(tensor); });
          if (key != keys.end())
            tensor.address += addresses[key - keys.begin()] - key->address;
          else if (tensor.low != tensor.high)
            throw malformed("a tensor outside its allocations");
        }
      },
      [self = self(), view, theirs, tensors, device](const Status& status) {
        if (status.ok())
          view->memory = std::make_shared<Memory>(theirs->id, theirs->blocks, *tensors, Device{device});
        self->opened(*view);
      });
}

void IpcMover::opened(View& view) {
  view.opening = false;
  const auto waits = [&](const Job& job) { return job.view.get() == &view && !job.leg; };
  for (auto job = jobs_.begin(); (job = std::find_if(jobs_.begin(), jobs_.end(), waits)) != jobs_.end();)
    start(job);
}

void IpcMover::post(const Slice& slice) {
  const auto view = std::static_pointer_cast<View>(std::const_pointer_cast<void>(slice.move->view));
  const auto job = jobs_.insert(jobs_.end(), {slice, view, nullptr});
  if (!view->opening) start(job);
}

void IpcMover::start(std::list<Job>::iterator job) {
  const Slice slice = job->slice;
  if (!job->view->memory) {
    jobs_.erase(job);
    return fall_back(slice, *staged_);
  }
  End from = slice.move->src.part(slice.offset, slice.nbytes);
  from.descriptor.memory = job->view->memory;
  job->leg =
      std::make_shared<Leg>(runtime_, std::move(from), slice.move->dst.part(slice.offset, slice.nbytes));
  job->leg->start(npus()[job->leg->dst.device().index], [this, job, slice](const Status& status) {
    jobs_.erase(job);
    landed(slice, status);
  });
}

void IpcMover::fence(Move& move) {
  for (auto next = jobs_.begin(); next != jobs_.end();) {
    const auto job = next++;
    if (job->slice.move != &move) continue;
    if (job->leg) {
      job->leg->stop();
    } else {
      landed(job->slice);
      jobs_.erase(job);
    }
  }
}

}  // namespace kvflow
