#include "host/wide_copy.h"

#if defined(__x86_64__)
#include <immintrin.h>
#endif

namespace kvflow {
namespace {

constexpr size_t kLine = 64;
constexpr uint64_t kStreamFromNbytes = 4 << 20;

// Copies whole cache lines to an aligned destination.
using CopyLines = void (*)(char* dst, const char* src, size_t nbytes);

void plain_lines(char* dst, const char* src, size_t nbytes) { std::memcpy(dst, src, nbytes); }

#if defined(__x86_64__)

__attribute__((target("avx512f"))) void avx512_lines(char* dst, const char* src, size_t nbytes) {
  for (size_t at = 0; at < nbytes; at += kLine) {
    _mm512_stream_si512(reinterpret_cast<__m512i*>(dst + at), _mm512_loadu_si512(src + at));
  }
}

__attribute__((target("avx"))) void avx_lines(char* dst, const char* src, size_t nbytes) {
  for (size_t at = 0; at < nbytes; at += sizeof(__m256i)) {
    const __m256i half = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(src + at));
    _mm256_stream_si256(reinterpret_cast<__m256i*>(dst + at), half);
  }
}

CopyLines streaming_lines() {
  static const CopyLines best = __builtin_cpu_supports("avx512f") ? avx512_lines
                                : __builtin_cpu_supports("avx")   ? avx_lines
                                                                  : plain_lines;
  return best;
}

void finish_streaming() { _mm_sfence(); }

#else

// Arm cores detect a stream of whole-line writes by themselves.
CopyLines streaming_lines() { return plain_lines; }

void finish_streaming() {}

#endif

void stream(CopyLines lines, char* dst, const char* src, size_t nbytes) {
  const size_t head = std::min(-reinterpret_cast<size_t>(dst) % kLine, nbytes);
  const size_t tail = (nbytes - head) % kLine;
  if (head) std::memcpy(dst, src, head);
  lines(dst + head, src + head, nbytes - head - tail);
  if (tail) std::memcpy(dst + nbytes - tail, src + nbytes - tail, tail);
}

void spread(CopyLines lines, Cursor& dst, Run from) {
  while (from.nbytes > 0) {
    const Run to = dst.next(from.nbytes);
    stream(lines, to.at, from.at, to.nbytes);
    from = {from.at + to.nbytes, from.nbytes - to.nbytes};
  }
}

}  // namespace

void copy_runs(Cursor& dst, Cursor& src, size_t nbytes, uint64_t total) {
  const CopyLines lines = total >= kStreamFromNbytes ? streaming_lines() : plain_lines;
  for (Run next = src.next(nbytes); next.nbytes > 0;) {
    const Run from = next;
    nbytes -= from.nbytes;
    next = nbytes > 0 ? src.next(nbytes) : Run{};
    // The hardware prefetches within a run, but cannot know where the next one begins.
    for (size_t at = 0; at < std::min(next.nbytes, 4 * kLine); at += kLine) __builtin_prefetch(next.at + at);
    spread(lines, dst, from);
  }
  finish_streaming();
}

void stream_runs(Cursor& dst, const Run* runs, int count) {
  const CopyLines lines = streaming_lines();
  for (int i = 0; i < count; ++i) spread(lines, dst, runs[i]);
  finish_streaming();
}

}  // namespace kvflow
