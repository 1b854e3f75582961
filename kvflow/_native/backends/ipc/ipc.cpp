#include "backends/ipc/ipc.h"

namespace kvflow {

constexpr BackendCall kExportCall{"ipc", 0, /*opens_claim=*/true};

bool IpcMover::attach(Move& move) {
  const auto known = views_.find({move.src.descriptor.memory->id, move.dst.device().index()});
  if (known != views_.end() && !known->second->opening && !known->second->memory) return false;
  move.view = view_for(move);
  return true;
}

void IpcMover::called(uint64_t id, uint8_t verb, Reader& body) {
  if (verb != kExportCall.verb) return Mover::called(id, verb, body);
  exports_.serve(*link_, id, body);
}

void IpcMover::forget(uint64_t memory) {
  views_.erase(views_.lower_bound({memory, 0}), views_.lower_bound({memory + 1, 0}));
}

void IpcMover::drain() {
  draining_ = true;
  views_.clear();
}

void IpcMover::close() {
  exports_.link_ended(link_->id());
  link_ = nullptr;
  pipe_.reset();
  views_.clear();
}

std::shared_ptr<IpcMover::View> IpcMover::view_for(const Move& move) {
  const auto theirs = move.src.descriptor.memory;
  const Device device = move.dst.device();
  const Key key{theirs->id, device.index()};
  if (const auto known = views_.find(key); known != views_.end()) return known->second;
  DeviceMover& ours = devices_[device];
  if (!pipe_) pipe_ = std::make_shared<LivenessPipe>();
  const auto close = [&ours, mover = std::weak_ptr(self())](View* last) {
    ours.offload([last] { last->handles.close(); },
                 [last, mover](const Status&) {
                   const std::unique_ptr<View> closed(last);
                   if (const auto self = mover.lock(); self && self->link_ && closed->claim)
                     self->link_->answer(closed->claim, {});
                 });
  };
  const std::shared_ptr<View> view(new View(ours.context()), close);
  view->farewell_delay = link_->delay_farewell();
  view->pipe = pipe_;
  if (!draining_) views_[key] = view;
  const auto request = std::make_shared<Buffer>();
  ours.offload(
      [&ours, request, theirs, device, same_process = same_process_, pipe = pipe_->name()] {
        // This process's own memory is not imported, and it is the import that would enable peer access.
        if (same_process && !enable_peer_access(device, theirs->device))
          throw Failure(Code::kDevice, "no peer access");
        request->put(theirs->id).put_text(ours.context().importer_id()).put(pipe);
      },
      [self = self(), view, theirs, device, request](const Status& status) {
        if (!status.ok() || !self->link_) return self->opened(*view);
        self->link_->ask(kExportCall, request->view(),
                         [self, view, theirs, device](const Status& status, Reader& reply) {
                           status.ok() ? self->import(view, theirs, device, reply) : self->opened(*view);
                         });
      });
  return view;
}

void IpcMover::import(std::shared_ptr<View> view, std::shared_ptr<const Memory> theirs, Device device,
                      Reader& reply) {
  view->claim = reply.get<uint64_t>();
  const auto tensors = std::make_shared<std::vector<Tensor>>(theirs->tensors);
  devices_[device].offload(
      [view, tensors, handles = IpcHandles::decode(reply)] { view->handles.import(handles, *tensors); },
      [self = self(), view, theirs, tensors, device](const Status& status) {
        if (status.ok())
          view->memory = std::make_shared<Memory>(theirs->id, theirs->blocks, *tensors, device);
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
  job->leg->start(devices_[job->leg->dst.device()], [this, job, slice](const Status& status) {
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
