#include "device/cuda/stream.h"

#include "device/cuda/on_device.h"

namespace kvflow::cuda {
namespace {

// A plain copy costs microseconds, however short. From this length that is little, and it takes no SM.
constexpr size_t kLongRunNbytes = 1 << 20;
// Small enough to spread a slice evenly over the warps, and large enough that reading a tile costs little.
constexpr size_t kTileNbytes = 16 << 10;
// A slice takes one launch, unless its runs are irregular and under 512 bytes.
constexpr unsigned kMaxTiles = 32 << 10;
// Nothing takes a queued copy back, so no more than these are queued at a time.
constexpr unsigned kMaxQueued = 512;
// The driver clamps it. The kernel then gets the next SM that is free, and not the last.
constexpr int kHighestPriority = -1000;

uint64_t address_of(const char* pointer) { return reinterpret_cast<uint64_t>(pointer); }

}  // namespace

CopyStream::CopyStream(Context& context) : context_(context), index_(context.device.index()) {
  const OnDevice there(index_);
  void* made = nullptr;
  check(library().cuStreamCreateWithPriority(&made, kNonBlocking, kHighestPriority), "making a stream");
  handle_ = owned<OnDevice>(index_, made, library().cuStreamDestroy);
  done_ = new_event(index_);
  if (context.kernel())
    tiles_ = std::static_pointer_cast<Tile>(allocate_host(index_, kMaxTiles * sizeof(Tile)));
}

// The driver destroys a stream while its work goes on.
CopyStream::~CopyStream() {
  attempt([&] {
    const OnDevice there(index_);
    library().cuStreamSynchronize(handle_.get());
  });
}

void CopyStream::copy(const Slice& slice, const std::function<void()>& drain) {
  const OnDevice there(index_);
  drain_ = drain;
  tile_count_ = queued_ = 0;
  AddressCheck dst(slice.move->dst.device(), kWritable), src(slice.move->src.device(), kReadable);
  for_each_rows(slice, kLongRunNbytes, SIZE_MAX, [&](const Rows& rows) {
    const bool writes = dst.kernel_reaches(address_of(rows.dst), rows.width, rows.height, rows.dst_pitch);
    const bool reads = src.kernel_reaches(address_of(rows.src), rows.width, rows.height, rows.src_pitch);
    const bool short_runs = rows.width < std::min<size_t>(kLongRunNbytes, slice.nbytes);
    if (tiles_ && short_runs && writes && reads) return add_tiles(rows);
    queue_copies(rows, dst, src);
  });
  launch();
}

// The driver has no wait with a timeout, so the device's watchdog is what notices a hang.
Status CopyStream::wait(Seconds) {
  const Status status = attempt([&] {
    const OnDevice there(index_);
    // Waiting for the stream itself would spin, unless the context's flags were changed under torch.
    check(library().cuEventRecord(done_.get(), handle_.get()), "a copy");
    check(library().cuEventSynchronize(done_.get()), "a copy");
  });
  if (std::exchange(launched_, false)) --context_.streams_with_launches;
  return status;
}

void CopyStream::queue_copies(const Rows& rows, AddressCheck& dst, AddressCheck& src) {
  for (size_t row = 0; row < rows.height; ++row) {
    uint64_t to = address_of(rows.dst) + row * rows.dst_pitch,
             from = address_of(rows.src) + row * rows.src_pitch;
    for (size_t left = rows.width; left > 0;) {
      const size_t nbytes = dst.in_one_piece(to, src.in_one_piece(from, left));
      check(library().cuMemcpyAsync(to, from, nbytes, handle_.get()), "a copy");
      count_task();
      to += nbytes, from += nbytes, left -= nbytes;
    }
  }
}

void CopyStream::add_tiles(const Rows& rows) {
  const size_t max_height = std::max<size_t>(kTileNbytes / rows.width, 1);
  for (size_t row = 0; row < rows.height; row += max_height) {
    const auto height = static_cast<unsigned>(std::min(max_height, rows.height - row));
    for (size_t column = 0; column < rows.width; column += kTileNbytes) {
      add({address_of(rows.dst) + row * rows.dst_pitch + column,
           address_of(rows.src) + row * rows.src_pitch + column, height > 1 ? rows.dst_pitch : 0,
           height > 1 ? rows.src_pitch : 0, static_cast<unsigned>(std::min(kTileNbytes, rows.width - column)),
           height});
    }
  }
}

void CopyStream::add(const Tile& tile) {
  if (tile_count_ == kMaxTiles) {
    launch();
    drain_();
  }
  tiles_.get()[tile_count_++] = tile;
}

void CopyStream::launch() {
  if (tile_count_ == 0) return;
  if (!std::exchange(launched_, true)) ++context_.streams_with_launches;
  const bool alone = context_.streams_with_launches == 1;
  context_.kernel()->launch(tiles_.get(), std::exchange(tile_count_, 0), alone, handle_.get());
  count_task();
}

void CopyStream::count_task() {
  ++context_.tasks;
  if (++queued_ % kMaxQueued == 0) drain_();
}

}  // namespace kvflow::cuda
