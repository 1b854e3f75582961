#include "backends/ipc/ipc.h"

#include <climits>

namespace kvflow {

constexpr BackendCall kExportCall{"ipc", 0, /*opens_claim=*/true};

bool IpcMover::attach(Move& move) {
  const auto view = view_for(move);
  if (!view->opening && !view->memory) return false;
  if (view->theirs != move.src.descriptor.memory) move.src.plan.check(*view->theirs);
  move.view = view;
  return true;
}

void IpcMover::called(uint64_t id, uint8_t verb, Reader& body) {
  if (verb != kExportCall.verb) return Mover::called(id, verb, body);
  exports_.serve(*link_, *files_, id, body);
}

void IpcMover::forget(uint64_t memory) {
  views_.erase(views_.lower_bound({memory, 0}), views_.upper_bound({memory, INT_MAX}));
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
  if (!pipe_) pipe_ = std::make_shared<LivenessPipe>(*files_);
  const auto close = [&ours, mover = std::weak_ptr(self())](View* last) {
    ours.offload([last] { last->handles.close(); },
                 [last, mover](const Status&) {
                   const std::unique_ptr<View> closed(last);
                   if (const auto self = mover.lock(); self && self->link_ && closed->claim)
                     self->link_->answer(closed->claim, {});
                 });
  };
  const std::shared_ptr<View> view(new View(ours.context()), close);
  view->bye_delay = link_->delay_bye();
  view->pipe = pipe_;
  view->theirs = theirs;
  if (!draining_) views_[key] = view;
  const auto request = std::make_shared<Buffer>();
  ours.offload(
      [&ours, request, theirs, device, same_process = files_->is_this_process(), pipe = pipe_->name()] {
        // This process's own memory is not imported, and it is the import that would enable peer access.
        if (same_process && !enable_peer_access(device, theirs->device))
          throw Failure(Code::kDevice, "no peer access");
        if (!same_process) ours.context().check_may_import();
        request->put(theirs->id).put_text(ours.context().importer_id()).put(pipe);
      },
      [self = self(), view, device, request](const Status& status) {
        if (!status.ok() || !self->link_) return self->opened(*view, status);
        self->link_->ask(kExportCall, request->view(),
                         [self, view, device](const Status& status, Reader& reply) {
                           status.ok() ? self->import(view, device, reply) : self->opened(*view, status);
                         });
      });
  return view;
}

void IpcMover::import(std::shared_ptr<View> view, Device device, Reader& reply) {
  view->claim = reply.get<uint64_t>();
  const auto tensors = std::make_shared<std::vector<Tensor>>(view->theirs->tensors);
  devices_[device].offload(
      [view, tensors, handles = IpcHandles::decode(reply)] { view->handles.import(handles, *tensors); },
      [self = self(), view, tensors, device](const Status& status) {
        if (status.ok())
          view->memory = std::make_shared<Memory>(view->theirs->id, view->theirs->blocks, *tensors, device);
        self->opened(*view, status);
      });
}

void IpcMover::opened(View& view, const Status& status) {
  // Any other failure means that the memory or the link is gone, which the transfer will report.
  if (link_ && (status.code == Code::kDevice || status.code == Code::kCapacity)) {
    link_->notice("the peer's memory on " + view.theirs->device.name() + " cannot be imported (" +
                  status.text + "); its transfers go through host memory");
  }
  view.opening = false;
  for_each_job([&](const JobPointer& job) {
    if (job->slice.move->view.get() == &view) begin(job);
  });
}

void IpcMover::begin(const JobPointer& job) {
  const auto& [move, offset, nbytes] = job->slice;
  const View& view = *static_cast<const View*>(move->view.get());
  if (view.opening || job->leg) return;
  if (!view.memory) return fall_back(remove(*job), *staged_);
  End from = move->src.part(offset, nbytes);
  from.descriptor.memory = view.memory;
  job->leg = std::make_shared<Leg>(runtime_, std::move(from), move->dst.part(offset, nbytes));
  job->leg->start(devices_[move->dst.device()],
                  [this, job](const Status& status) { landed(remove(*job), status); });
}

}  // namespace kvflow
