// A mover finishes short moves first, and yet no stream of them keeps a long one waiting for good.
#include "rig.h"

namespace kvflow::testing {
namespace {

constexpr uint64_t kSliceNbytes = 256 << 10;

class SteppedMover : public Mover {
 public:
  explicit SteppedMover(Runtime& runtime, uint64_t slice_nbytes = kSliceNbytes)
      : Mover(runtime, {"stepped", "stepped", Mode::kUnattended, slice_nbytes, 2}) {}

  // False if no slice is out.
  bool land_oldest() {
    runtime_.monitor.run_deferred();
    if (slices_.empty()) return false;
    landed(slices_.front());
    slices_.pop_front();
    return true;
  }

 private:
  void post(const Slice& slice) override { slices_.push_back(slice); }

  std::deque<Slice> slices_;
};

struct SizedMove final : Move {
  explicit SizedMove(int slices) { dst.plan.add(Span{0, slices * kSliceNbytes}); }
  void moved(const Status& status) override { CHECK(status.ok()); }
};

void check_beside_stream(int short_slices) {
  constexpr int kLongSlices = 32, kAtOnce = 8;
  Runtime runtime(1);
  Monitor::Lock lock(runtime.monitor);
  const auto mover = std::make_shared<SteppedMover>(runtime);
  SizedMove long_move(kLongSlices);
  mover->start(long_move);
  std::optional<SizedMove> short_moves[kAtOnce];
  int begun = 0;
  for (int steps = 0; long_move.moving(); ++steps) {
    // At worst it shares every fourth slice with all the others.
    CHECK(steps < 4 * (kAtOnce + 1) * kLongSlices);
    for (auto& move : short_moves) {
      if (move && move->moving()) continue;
      mover->start(move.emplace(short_slices));
      ++begun;
    }
    CHECK(mover->land_oldest());
  }
  CHECK(begun * short_slices >= 2 * kLongSlices);
  while (mover->land_oldest()) continue;
  CHECK(runtime.moves == 0);
}

// Only a mover whose slices are copied by the workers has its moves cut finer for them.
void check_slices_ignore_workers() {
  Runtime runtime(48);
  Monitor::Lock lock(runtime.monitor);
  const auto mover = std::make_shared<SteppedMover>(runtime, 64 * kSliceNbytes);
  SizedMove move(128);
  mover->start(move);
  int slices = 0;
  while (mover->land_oldest()) ++slices;
  CHECK(slices == 2);
}

}  // namespace

void test_rotation() {
  check_slices_ignore_workers();
  for (const int short_slices : {2, 1, 4, 8}) check_beside_stream(short_slices);
}

}  // namespace kvflow::testing
