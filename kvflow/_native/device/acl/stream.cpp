#include "device/acl/stream.h"

#include "device/acl/acl.h"

namespace kvflow::acl {
namespace {

constexpr size_t kMaxWidth = 5'000'000;
constexpr size_t kMaxTasks = 1024;  // Half of a stream's queue.
// Between device and host, a 2D copy is one task. So is a batch, but only the blocking call's: the
// asynchronous one is a loop of plain copies. A blocking copy cannot be aborted, so it is used only for what
// would otherwise be many short tasks. Between devices there are no batches, and each row is a task.
constexpr size_t kMinBatch = 8, kMaxBatch = 4096, kMaxBatchedNbytes = 1 << 20, kMin2dRows = 64;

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

CopyStream::CopyStream(int index, OwnContext& context, std::atomic<uint64_t>& tasks)
    : index_(index), context_(context), tasks_(tasks), has_batches_(library().aclrtMemcpyBatch) {
  has_2d_[0] = has_2d_[1] = library().aclrtMemcpy2dAsync;
  context_.enter();
  check(library().aclrtCreateStream(&handle_), "making a stream");
}

CopyStream::~CopyStream() {
  attempt([&] { context_.enter(); });
  library().aclrtDestroyStream(handle_);
  library().aclGetRecentErrMsg();
}

void CopyStream::copy(const Slice& slice, const std::function<void()>& drain) {
  context_.enter();
  const Move& move = *slice.move;
  kind_ = move.src.device().on_host()   ? kHostToDevice
          : move.dst.device().on_host() ? kDeviceToHost
                                        : kDeviceToDevice;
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
  const bool on_device = kind_ == kDeviceToDevice;
  const bool batched = has_batches_ && !on_device && rows.width < kMaxBatchedNbytes;
  if (bool& has_2d = has_2d_[on_device]; has_2d && rows.height >= (batched ? kMin2dRows : 2)) {
    make_room(on_device ? rows.height : 1);
    has_2d = supported(library().aclrtMemcpy2dAsync(rows.dst, rows.dst_pitch, rows.src, rows.src_pitch,
                                                    rows.width, rows.height, kind_, handle_));
    if (has_2d) return;
  }
  for (size_t row = 0; row < rows.height; ++row) {
    char *const dst = rows.dst + row * rows.dst_pitch, *const src = rows.src + row * rows.src_pitch;
    if (!batched) {
      queue(dst, src, rows.width);
      continue;
    }
    dsts_.push_back(dst), srcs_.push_back(src), sizes_.push_back(rows.width);
    if (sizes_.size() == kMaxBatch) flush();
  }
}

void CopyStream::queue(void* dst, void* src, size_t nbytes) {
  make_room(1);
  check(library().aclrtMemcpyAsync(dst, nbytes, src, nbytes, kind_, handle_), "a copy");
}

void CopyStream::flush() {
  const Location host{0, kOnHost}, device{static_cast<uint32_t>(index_), kOnDevice};
  BatchAttributes ends{kind_ == kHostToDevice ? device : host, kind_ == kHostToDevice ? host : device, {}};
  const size_t count = sizes_.size();
  size_t first = 0, failed = 0;
  if (has_batches_ && count >= kMinBatch) {
    has_batches_ = supported(library().aclrtMemcpyBatch(dsts_.data(), sizes_.data(), srcs_.data(),
                                                        sizes_.data(), count, &ends, &first, 1, &failed));
    tasks_ += has_batches_;
  }
  if (!has_batches_ || count < kMinBatch) {
    for (size_t i = 0; i < count; ++i) queue(dsts_[i], srcs_[i], sizes_[i]);
  }
  dsts_.clear(), srcs_.clear(), sizes_.clear();
}

void CopyStream::make_room(size_t tasks) {
  tasks_ += tasks;
  if ((queued_ += tasks) <= kMaxTasks) return;
  drain_();
  queued_ = tasks;
}

}  // namespace kvflow::acl
