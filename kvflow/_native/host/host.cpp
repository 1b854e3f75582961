#include "host/host.h"

#include "host/wide_copy.h"

namespace kvflow {

HostMover::HostMover(Runtime& runtime, const char* name)
    : Mover(runtime,
            {name, name, Mode::kUnattended, 1 << 20, 4 * runtime.workers.count(), runtime.workers.count()}) {}

void HostMover::post(const Slice& slice) {
  if (slice.move->dst.nbytes() <= kSmallNbytes) return landed(slice, attempt([&] { copy(slice); }));
  runtime_.workers.run([this, slice] {
    Status status;
    if (!stopped(slice)) {
      Monitor::Unlock unlock(runtime_.monitor);
      runtime_.workers.move_near(slice.move->dst.cursor(slice.offset).next(1).at);
      runtime_.workers.yield_policy().yield_if_due();
      status = attempt([&] { copy(slice); });
    }
    landed(slice, status);
  });
}

void HostMover::copy(const Slice& slice) const { copy_from(slice.move->src.descriptor.memory->bases, slice); }

void HostMover::copy_from(const Bases& source, const Slice& slice) {
  const Move& move = *slice.move;
  Cursor dst = move.dst.cursor(slice.offset), src = move.src.cursor(slice.offset, source);
  copy_runs(dst, src, slice.nbytes, move.dst.plan.nbytes());
}

}  // namespace kvflow
