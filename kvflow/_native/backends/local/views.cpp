#include "backends/local/views.h"

namespace kvflow {

std::shared_ptr<const View> Views::of(const std::shared_ptr<const Memory>& memory) {
  if (const auto known = views_.find(memory->id); known != views_.end()) return known->second;
  const auto is_shared = [](const Tensor& tensor) { return tensor.segment.id != 0; };
  if (!std::all_of(memory->tensors.begin(), memory->tensors.end(), is_shared))
    return views_[memory->id] = nullptr;
  const auto view = std::make_shared<View>(View{memory, {}, {}, {}});
  // A failure is not remembered, since descriptors may be free again next time.
  if (!attempt([&] { map(*view, false); }).ok()) return nullptr;
  if (view->opening()) {
    opening_.push_back(view);
    if (opening_.size() == 1) ask();
  }
  return views_[memory->id] = view;
}

// Goes on until it comes to a segment that has to be asked for. `offered` says that the first such has come.
void Views::map(View& view, bool offered) {
  while (view.opening()) {
    const Tensor& tensor = view.memory->tensors[view.bases.size()];
    auto& mapping = view.mappings[tensor.segment.id];
    if (!mapping && files_->needs_offers() && !std::exchange(offered, false)) return;
    if (!mapping) mapping = Mapping::of_peer(*files_, tensor.segment, false);
    const __int128 start = __int128{tensor.address} - tensor.segment.address;
    if (start + tensor.low < 0 || start + tensor.high > mapping->nbytes())
      throw malformed("a tensor outside its segment");
    view.bases.push_back(mapping->data() + static_cast<int64_t>(start));
  }
}

void Views::ask() {
  const View& next = *opening_.front();
  Buffer request;
  request.put(next.memory->id).put(uint64_t{next.bases.size()});
  link_.ask(kSegmentCall, request.view(), [this, keep = shared_from_this()](const Status& status, Reader&) {
    const auto view = opening_.front();
    view->failure = status.ok() ? attempt([&] { map(*view, true); }) : status;
    if (view->opening()) return ask();
    opening_.pop_front();
    if (!opening_.empty()) ask();
    if (!view->failure.ok()) forget(view->memory->id);
    opened_();
  });
}

void Views::called(uint64_t id, Reader& body) {
  const auto grant = link_.grants().find(body.get<uint64_t>());
  const auto tensor = body.get<uint64_t>();
  const auto& tensors = grant->memory().tensors;
  if (tensor >= tensors.size() || tensors[tensor].segment.id == 0)
    throw malformed("a request for no segment");
  files_->offer(tensors[tensor].segment.fd);
  link_.answer(id, {});
}

void Views::forget(uint64_t memory) {
  auto entry = views_.extract(memory);
  if (!entry || !entry.mapped()) return;
  // Unmapping gigabytes takes milliseconds.
  runtime_.workers.run([&monitor = runtime_.monitor, view = std::move(entry.mapped())]() mutable {
    Monitor::Unlock unlock(monitor);
    view.reset();
  });
}

void Views::close() {
  opening_.clear();
  while (!views_.empty()) forget(views_.begin()->first);
}

}  // namespace kvflow
