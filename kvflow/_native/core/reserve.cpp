#include "core/reserve.h"

#include <sys/mman.h>

#include <algorithm>
#include <new>

#include "core/counted.h"
#include "core/status.h"

namespace kvflow::reserve {
namespace {

// Below this, and what the live objects need in order to end, new work is refused.
constexpr int64_t kLeastNbytes = 32 << 20, kObjectNbytes = 1 << 10;
// What can be spent before that.
constexpr int64_t kSpareNbytes = 32 << 20;
constexpr int64_t kPieceNbytes = 1 << 20, kMostPieces = 4096;

// No lock: `spend` runs inside any `new`, whatever its caller holds, and also after a fork.
std::atomic<void*> pieces[kMostPieces];
std::atomic<int64_t> held_nbytes{0};
std::new_handler earlier_handler = nullptr;

void out_of_memory() {
  if ((held_nbytes > kLeastNbytes / 2 || bookkeeping) && spend()) return;
  if (!earlier_handler) throw std::bad_alloc();
  earlier_handler();
}

bool add_piece() {
  // It takes nothing unless this much is left over: the interpreter has yet to report the shortage.
  constexpr int64_t kLeftNbytes = 3 * kPieceNbytes;
  // Writable, so that it also counts against RLIMIT_DATA and strict overcommit.
  void* const piece =
      mmap(nullptr, kPieceNbytes + kLeftNbytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (piece == MAP_FAILED) return false;
  munmap(static_cast<char*>(piece) + kPieceNbytes, kLeftNbytes);
  for (auto& slot : pieces) {
    if (void* empty = nullptr; !slot && slot.compare_exchange_strong(empty, piece)) {
      held_nbytes += kPieceNbytes;
      return true;
    }
  }
  munmap(piece, kPieceNbytes);
  return false;
}

}  // namespace

void check() {
  const int64_t full =
      std::min(kLeastNbytes + kSpareNbytes + Counted::alive() * kObjectNbytes, kMostPieces * kPieceNbytes);
  if (const int64_t held = held_nbytes; full <= held && held <= full + kSpareNbytes) return;
  [[maybe_unused]] static const bool installed = (earlier_handler = std::set_new_handler(out_of_memory));
  while (held_nbytes > full + kSpareNbytes && spend()) continue;
  while (held_nbytes < full && add_piece()) continue;
  if (held_nbytes < full - kSpareNbytes) throw Failure(Code::kCapacity, "out of memory");
}

bool spend() {
  for (auto& slot : pieces) {
    if (void* const piece = slot ? slot.exchange(nullptr) : nullptr) {
      held_nbytes -= kPieceNbytes;
      munmap(piece, kPieceNbytes);
      return true;
    }
  }
  return false;
}

void prepare_thread() {
  // This makes room for the rest, from the reserve if need be.
  operator delete(operator new(64 << 10, std::nothrow));
  // One use each of this library's variables, and of those that throwing needs.
  [[maybe_unused]] thread_local volatile int used;
  used = std::uncaught_exceptions();
}

}  // namespace kvflow::reserve
