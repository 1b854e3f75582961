#include "device/acl/stream.h"

#include "device/acl/acl.h"

namespace kvflow::acl {
namespace {

constexpr int kCopyKinds[] = {kHostToDevice, kDeviceToHost, kDeviceToDevice};  // By `Direction`.
constexpr size_t kMaxWidth = 5'000'000;
// Half of a stream's queue. The runtime may make a task of each row, and of each item of a batch.
constexpr size_t kMaxTasks = 1024;
// Fewer rows than this are cheaper as items of a batch than as a call of their own.
constexpr size_t kMin2dRows = 64;

// False if this device or CANN version does not have the call that gave `code`. Throws any other error.
bool supported(int code) {
  // CANN 8.5 calls a 2D copy between devices a bad argument. Plain copies will say if it really was one.
  if (code == kUnsupported || code == kUnsupportedCall || code == kBadArgument) {
    library().aclGetRecentErrMsg();
    return false;
  }
  check(code, "a copy");
  return true;
}

}  // namespace

CopyStream::CopyStream(int index, Direction direction, std::function<void()> enter)
    : index_(index),
      kind_(kCopyKinds[static_cast<int>(direction)]),
      enter_(std::move(enter)),
      has_batches_(library().aclrtMemcpyBatchAsync && kind_ != kDeviceToDevice),
      has_2d_(library().aclrtMemcpy2dAsync) {
  enter_();
  check(library().aclrtCreateStream(&handle_), "making a stream");
}

CopyStream::~CopyStream() {
  attempt(enter_);
  library().aclrtDestroyStream(handle_);
  library().aclGetRecentErrMsg();
}

void CopyStream::copy(const Slice& slice, const std::function<void()>& drain) {
  enter_();
  drain_ = drain;
  queued_ = 0;
  dsts_.clear(), srcs_.clear(), sizes_.clear();
  for_each_rows(slice, kMaxWidth, kMaxTasks, [this](const Rows& rows) { add(rows); });
  flush();
}

Status CopyStream::wait(Seconds timeout) {
  // The thread is still in the context that `copy` entered.
  const auto ms = static_cast<int32_t>(std::clamp(timeout * 1000, 1.0, 3.6e6));
  const int code = library().aclrtSynchronizeStreamWithTimeout(handle_, ms);
  Status status = attempt([&] { check(code, "a copy"); });
  if (code == kStreamTimedOut) status.code = Code::kDeadline;
  return status;
}

bool CopyStream::abort() { return library().aclrtStreamAbort(handle_) == kSuccess; }

void CopyStream::add(const Rows& rows) {
  if (has_2d_ && rows.height >= (has_batches_ ? kMin2dRows : 2)) {
    make_room(rows.height);
    has_2d_ = supported(library().aclrtMemcpy2dAsync(rows.dst, rows.dst_pitch, rows.src, rows.src_pitch,
                                                     rows.width, rows.height, kind_, handle_));
    if (has_2d_) return;
  }
  for (size_t row = 0; row < rows.height; ++row) {
    dsts_.push_back(rows.dst + row * rows.dst_pitch);
    srcs_.push_back(rows.src + row * rows.src_pitch);
    sizes_.push_back(rows.width);
    if (!has_batches_ || sizes_.size() == kMaxTasks) flush();
  }
}

void CopyStream::flush() {
  const Location host{0, kOnHost}, device{static_cast<uint32_t>(index_), kOnDevice};
  BatchAttributes ends{kind_ == kHostToDevice ? device : host, kind_ == kHostToDevice ? host : device, {}};
  const size_t count = sizes_.size();
  size_t first = 0, failed = 0;
  make_room(count);
  if (count > 1) {
    has_batches_ = supported(library().aclrtMemcpyBatchAsync(
        dsts_.data(), sizes_.data(), srcs_.data(), sizes_.data(), count, &ends, &first, 1, &failed, handle_));
  }
  if (count == 1 || !has_batches_) {
    for (size_t i = 0; i < count; ++i)
      check(library().aclrtMemcpyAsync(dsts_[i], sizes_[i], srcs_[i], sizes_[i], kind_, handle_), "a copy");
  }
  dsts_.clear(), srcs_.clear(), sizes_.clear();
}

void CopyStream::make_room(size_t tasks) {
  if ((queued_ += tasks) <= kMaxTasks) return;
  drain_();
  queued_ = tasks;
}

}  // namespace kvflow::acl
