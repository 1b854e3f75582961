#include "backends/local/local.h"

#include "core/grant.h"

namespace kvflow {

bool LocalMover::attach(Move& move) {
  const End& src = move.src;
  if (!src.descriptor.memory) return false;
  if (const Status held = confirm(move); !held.ok()) throw Failure(held);
  const auto view = view_of(src.descriptor.memory);
  if (view && view->memory != src.descriptor.memory) src.plan.check(*view->memory);
  move.view = view;
  move.proves_life = !view && peer_.readable && src.nbytes() > 0;
  return view || peer_.readable;
}

Status LocalMover::confirm(const Move& move) {
  const MemoryDescriptor& source = move.src.descriptor;
  return GrantTable::still_held(*peer_.grant_table, source) ? Status{} : Grants::lapse(source.grant);
}

std::shared_ptr<const LocalMover::View> LocalMover::view_of(const std::shared_ptr<const Memory>& memory) {
  const auto [entry, is_new] = views_.try_emplace(memory->id);
  if (is_new && !attempt([&, entry = entry] { entry->second = map(memory); }).ok()) {
    views_.erase(entry);  // Descriptors may be free again next time.
    return nullptr;
  }
  return entry->second;
}

std::shared_ptr<const LocalMover::View> LocalMover::map(const std::shared_ptr<const Memory>& memory) const {
  auto view = std::make_shared<View>(View{memory, {}, {}});
  std::unordered_map<uint64_t, Mapping*> mapped;
  for (const Tensor& tensor : memory->tensors) {
    if (tensor.segment.id == 0) return nullptr;
    Mapping*& mapping = mapped[tensor.segment.id];
    if (!mapping)
      mapping = view->mappings.emplace_back(Mapping::of_peer(peer_.process.pid, tensor.segment, false)).get();
    const __int128 start = __int128{tensor.address} - tensor.segment.address;
    if (start + tensor.low < 0 || start + tensor.high > mapping->nbytes()) {
      throw malformed("a tensor outside its segment");
    }
    view->bases.push_back(mapping->data() + static_cast<int64_t>(start));
  }
  return view;
}

void LocalMover::copy(const Slice& slice) const {
  const Move& move = *slice.move;
  if (move.view) return copy_from(static_cast<const View*>(move.view.get())->bases, slice);
  Cursor dst = move.dst.cursor(slice.offset), src = move.src.cursor(slice.offset);
  peer_.process.read(dst, src, slice.nbytes);
}

void LocalMover::forget(uint64_t memory) {
  auto entry = views_.extract(memory);
  if (!entry || !entry.mapped()) return;
  // Unmapping gigabytes takes milliseconds.
  runtime_.workers.run([&monitor = runtime_.monitor, view = std::move(entry.mapped())]() mutable {
    Monitor::Unlock unlock(monitor);
    view.reset();
  });
}

void LocalMover::close() {
  while (!views_.empty()) forget(views_.begin()->first);
}

}  // namespace kvflow
