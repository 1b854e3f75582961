#include "device/copies.h"

#include "device/acl.h"

namespace kvflow {
namespace {

constexpr size_t kMaxWidth = 5'000'000;
// Half of a stream's queue. The runtime may make a task of each row, and of each item of a batch.
constexpr size_t kMaxTasks = 1024;
// Fewer rows than this are cheaper as items of a batch than as a call of their own.
constexpr size_t kRowsWorthACall = 64;

}  // namespace

bool Copies::Rows::take(char* next_dst, char* next_src, size_t nbytes) {
  if (nbytes != width || width > kMaxWidth || height == kMaxTasks) return false;
  if (height == 1) {
    if (next_dst < dst + width || next_src < src + width) return false;
    dst_pitch = next_dst - dst;
    src_pitch = next_src - src;
  }
  if (next_dst != dst + height * dst_pitch || next_src != src + height * src_pitch) return false;
  return ++height;
}

void Copies::issue(const Slice& slice, int kind, void* stream, std::function<void()> drain) {
  drain_ = std::move(drain);
  queued_ = 0;
  kind_ = kind;
  stream_ = stream;
  dsts_.clear(), srcs_.clear(), sizes_.clear();
  Cursor dst = slice.move->dst.cursor(slice.offset), src = slice.move->src.cursor(slice.offset);
  std::optional<Rows> rows;
  std::pair<size_t, size_t> tensors;
  Run to{nullptr, 0}, from{nullptr, 0};
  for (size_t left = slice.nbytes; left > 0;) {
    if (to.nbytes == 0) to = dst.next_in_tensor(left);
    if (from.nbytes == 0) from = src.next_in_tensor(left);
    const size_t nbytes = std::min(to.nbytes, from.nbytes);
    // Tensors that happen to be neighbours may be different allocations, which one copy cannot span.
    const std::pair these(dst.last_tensor(), src.last_tensor());
    if (!rows || std::exchange(tensors, these) != these || !rows->take(to.at, from.at, nbytes)) {
      if (rows) issue(*rows);
      rows = Rows{to.at, from.at, nbytes};
      tensors = these;
    }
    to = {to.at + nbytes, to.nbytes - nbytes};
    from = {from.at + nbytes, from.nbytes - nbytes};
    left -= nbytes;
  }
  issue(*rows);
  flush();
}

void Copies::issue(const Rows& rows) {
  const auto& lib = acl::library();
  const bool batched = batches_ && lib.aclrtMemcpyBatchAsync && kind_ != acl::kDeviceToDevice;
  if (rectangles_[kind_] && lib.aclrtMemcpy2dAsync && rows.height >= (batched ? kRowsWorthACall : 2)) {
    make_room(rows.height);
    const int code = lib.aclrtMemcpy2dAsync(rows.dst, rows.dst_pitch, rows.src, rows.src_pitch, rows.width,
                                            rows.height, kind_, stream_);
    if (accepted(code, rectangles_[kind_])) return;
  }
  for (size_t row = 0; row < rows.height; ++row) {
    dsts_.push_back(rows.dst + row * rows.dst_pitch);
    srcs_.push_back(rows.src + row * rows.src_pitch);
    sizes_.push_back(rows.width);
    if (!batched || sizes_.size() == kMaxTasks) flush();
  }
}

void Copies::flush() {
  const auto& lib = acl::library();
  const acl::Location host{0, acl::kOnHost}, device{static_cast<uint32_t>(device_), acl::kOnDevice};
  acl::BatchRoute route{
      kind_ == acl::kHostToDevice ? device : host, kind_ == acl::kHostToDevice ? host : device, {}};
  size_t first = 0, failed = 0;
  make_room(sizes_.size());
  if (sizes_.size() < 2 ||
      !accepted(lib.aclrtMemcpyBatchAsync(dsts_.data(), sizes_.data(), srcs_.data(), sizes_.data(),
                                          sizes_.size(), &route, &first, 1, &failed, stream_),
                batches_)) {
    for (size_t i = 0; i < sizes_.size(); ++i) {
      acl::check(lib.aclrtMemcpyAsync(dsts_[i], sizes_[i], srcs_[i], sizes_[i], kind_, stream_), "a copy");
    }
  }
  dsts_.clear(), srcs_.clear(), sizes_.clear();
}

void Copies::make_room(size_t tasks) {
  if ((queued_ += tasks) <= kMaxTasks) return;
  drain_();
  queued_ = tasks;
}

bool Copies::accepted(int code, bool& supported) {
  // CANN 8.5 calls a 2D copy between devices a bad argument. Plain copies will say if it really was one.
  supported = code != acl::kUnsupported && code != acl::kUnsupportedCall && code != acl::kBadArgument;
  if (supported)
    acl::check(code, "a copy");
  else
    acl::library().aclGetRecentErrMsg();
  return supported;
}

}  // namespace kvflow
