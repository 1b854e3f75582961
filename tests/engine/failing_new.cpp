// Preloaded into a test's process, to make one chosen allocation fail.
#include <cstdlib>
#include <new>

static thread_local long countdown = 0;

// The calling thread's `nth` allocation from now fails, or none if it is 0. Gives what was left of the last
// count.
extern "C" long fail_allocation(long nth) {
  const long left = countdown;
  countdown = nth;
  return left;
}

void* operator new(std::size_t nbytes) {
  void* const bytes = countdown > 0 && --countdown == 0 ? nullptr : std::malloc(nbytes ? nbytes : 1);
  if (!bytes) throw std::bad_alloc();
  return bytes;
}
