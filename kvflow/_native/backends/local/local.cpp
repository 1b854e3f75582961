#include "backends/local/local.h"

#include "core/grant.h"

namespace kvflow {
namespace {

const View* view_of(const Move& move) { return static_cast<const View*>(move.view.get()); }

}  // namespace

LocalMover::LocalMover(Link& link, LocalPeer peer)
    : HostMover(link.runtime(), "local"),
      peer_(std::move(peer)),
      views_(std::make_shared<Views>(link, peer_.files, [this] { post_waiting(); })) {}

bool LocalMover::attach(Move& move) {
  const End& src = move.src;
  if (!src.descriptor.memory) return false;
  if (const Status held = confirm(move); !held.ok()) throw Failure(held);
  const auto view = views_->of(src.descriptor.memory);
  if (view && view->memory != src.descriptor.memory) src.plan.check(*view->memory);
  move.view = view;
  move.proves_life = !view && peer_.readable && src.nbytes() > 0;
  return view || peer_.readable;
}

void LocalMover::called(uint64_t id, uint8_t verb, Reader& body) {
  verb == Views::kSegmentCall.verb ? views_->called(id, body) : Mover::called(id, verb, body);
}

void LocalMover::post(const Slice& slice) {
  const View* const view = view_of(*slice.move);
  if (view && !view->failure.ok()) return landed(slice, view->failure);
  if (view && view->opening()) return void(waiting_.emplace(slice.move, slice));
  HostMover::post(slice);
}

void LocalMover::post_waiting() {
  const auto keep = shared_from_this();
  std::vector<const Move*> ready;
  for (const auto& [move, slice] : waiting_) {
    if (!view_of(*move)->opening()) ready.push_back(move);
  }
  // One at a time, since a slice that ends may stop any other move.
  for (const Move* move : ready) {
    if (const auto waiting = waiting_.extract(move)) post(waiting.mapped());
  }
}

void LocalMover::fence(Move& move) {
  while (const auto waiting = waiting_.extract(&move)) landed(waiting.mapped());
}

Status LocalMover::confirm(const Move& move) {
  const MemoryDescriptor& source = move.src.descriptor;
  return GrantTable::still_held(*peer_.grant_table, source) ? Status{} : Grants::lapse(source.grant);
}

void LocalMover::copy(const Slice& slice) const {
  const Move& move = *slice.move;
  if (move.view) return copy_from(view_of(move)->bases, slice);
  Cursor dst = move.dst.cursor(slice.offset), src = move.src.cursor(slice.offset);
  peer_.process.read(dst, src, slice.nbytes);
}

}  // namespace kvflow
