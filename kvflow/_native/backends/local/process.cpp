#include "backends/local/process.h"

#include "core/link.h"
#include "host/scratch.h"
#include "host/wide_copy.h"

namespace kvflow {
namespace {

constexpr int kVectors = 256;

// Reading through a gap costs less than another I/O vector. A gap shorter than a page is always mapped.
constexpr ptrdiff_t kMaxGap = 3 << 10;

}  // namespace

void Process::read(iovec* dst, int dst_count, iovec* src, int src_count, size_t nbytes) const {
  // A pid can be reused. One call reads one process, so the peer's random word shows whose bytes these are.
  uint64_t word = 0;
  dst[dst_count] = {&word, sizeof word};
  src[src_count] = {reinterpret_cast<void*>(grant_table.address), sizeof word};
  const ssize_t result = process_vm_readv(pid, dst, dst_count + 1, src, src_count + 1, 0);
  if (result < 0 && errno == ESRCH) throw Failure(Link::lost());
  if (result < 0 && errno != EFAULT) throw system_failure(Code::kDenied, "reading the peer's memory");
  if (result != static_cast<ssize_t>(nbytes + sizeof word)) {
    throw Failure(Code::kInvalid, "part of the source or the destination is not mapped memory");
  }
  if (word != grant_table.id) throw Failure(Link::lost());
}

void Process::read(Cursor& dst, Cursor& src, size_t nbytes) const {
  iovec to[kVectors + 1], from[kVectors + 1];
  while (nbytes > 0) {
    const Cursor dst_start = dst, src_start = src;
    auto written = dst.fill(to, kVectors, nbytes);
    const auto taken = src.fill(from, kVectors, written.nbytes);
    if (short_runs(written, kVectors) || short_runs(taken, kVectors)) {
      for (dst = dst_start, src = src_start; nbytes > 0;) nbytes -= read_through_scratch(dst, src, nbytes);
      return;
    }
    if (taken.nbytes < written.nbytes) written = (dst = dst_start).fill(to, kVectors, taken.nbytes);
    read(to, written.count, from, taken.count, taken.nbytes);
    nbytes -= taken.nbytes;
  }
}

size_t Process::read_through_scratch(Cursor& dst, Cursor& src, size_t limit) const {
  constexpr int kMaxRuns = 1024;
  iovec from[kVectors + 1];
  Run staged[kMaxRuns];
  int vectors = 0, runs = 0;
  size_t filled = 0, nbytes = 0;
  char* end = nullptr;
  while (nbytes < limit && vectors < kVectors && runs < kMaxRuns && filled + 2 * kMaxGap < kScratchNbytes) {
    const Run run = src.next(std::min(limit - nbytes, kScratchNbytes - filled - kMaxGap));
    const bool near = end && run.at >= end && run.at - end <= kMaxGap;
    const size_t gap = near ? run.at - end : 0;
    if (!near) from[vectors++] = {run.at, 0};
    from[vectors - 1].iov_len += gap + run.nbytes;
    staged[runs++] = {scratch() + filled + gap, run.nbytes};
    filled += gap + run.nbytes;
    nbytes += run.nbytes;
    end = run.at + run.nbytes;
  }
  iovec to[2] = {{scratch(), filled}};
  read(to, 1, from, vectors, filled);
  stream_runs(dst, staged, runs);
  return nbytes;
}

}  // namespace kvflow
