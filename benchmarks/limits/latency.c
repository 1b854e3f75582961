// Round trips between two processes, so two wake-ups each unless the waiter spins. One JSON line for each
// kind. Usage: latency [HOST NAMESPACE NAMESPACE]
#include <errno.h>
#include <stdint.h>
#include <sys/eventfd.h>

#include "support.h"

enum { PINGS = 2000 };

static char** network;

static void put(int fd, size_t size) {
  static const uint64_t message[32 * KIB / 8] = {1};
  CHECK(write(fd, message, size) == (ssize_t)size);
}

static void take(int fd, size_t size, int spin) {
  static uint64_t message[32 * KIB / 8];
  for (size_t at = 0; at < size;) {
    ssize_t n = spin ? recv(fd, (char*)message + at, size - at, MSG_DONTWAIT)
                     : read(fd, (char*)message + at, size - at);
    CHECK(n > 0 || (n < 0 && errno == EAGAIN));
    at += n > 0 ? n : 0;
  }
  CHECK(message[0] == 1);
  message[0] = 0;
}

static void ping_pong(const char* name, int tcp, size_t ask, size_t answer, int spin) {
  static double times[PINGS];
  int fd[2], count = 0;
  if (tcp)
    tcp_pair(fd, network);
  else
    fd[0] = eventfd(0, 0), fd[1] = eventfd(0, 0);
  if (in_partner())
    for (;;) take(fd[1], ask, spin), put(fd[tcp], answer);
  for (double end = seconds(CLOCK_MONOTONIC) + 0.1, start;
       count < PINGS && (start = seconds(CLOCK_MONOTONIC)) < end;) {
    put(fd[!tcp], ask), take(fd[0], answer, spin);
    times[count++] = (seconds(CLOCK_MONOTONIC) - start) * 1e6;
  }
  end_partner(), close(fd[0]), close(fd[1]);
  printf("{\"case\": \"%s%s\", \"p50_us\": %f, \"p99_us\": %f}\n", name, spin ? " spinning" : "",
         percentile(times, count, 50), percentile(times, count, 99));
}

int main(int argc, char** argv) {
  CHECK(argc == 1 || argc == 4);
  network = argv + 1;
  setlinebuf(stdout);
  for (int spin = 0; spin <= 1; spin++) {
    ping_pong("tcp ping-pong", 1, 8, 8, spin);
    ping_pong("tcp write 32 KiB", 1, 32 * KIB, 8, spin);
    ping_pong("tcp read 4 KiB", 1, 8, 4 * KIB, spin);
  }
  ping_pong("eventfd round trip", 0, 8, 8, 0);
}
