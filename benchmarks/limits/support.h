// Clocks, percentiles, sockets and the partner process.
#pragma once

#include <arpa/inet.h>
#include <netinet/tcp.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define CHECK(ok)                                                  \
  do {                                                             \
    if (!(ok)) {                                                   \
      fprintf(stderr, "%s:%d: %s: %m\n", __FILE__, __LINE__, #ok); \
      exit(1);                                                     \
    }                                                              \
  } while (0)
#define MIN(a, b) ((a) < (b) ? (a) : (b))

enum { KIB = 1024 };

static pid_t partner;

static double seconds(clockid_t clock) {
  struct timespec t;
  CHECK(clock_gettime(clock, &t) == 0);
  return t.tv_sec + t.tv_nsec / 1e9;
}

static int ascending(const void* a, const void* b) {
  return (*(double*)a > *(double*)b) - (*(double*)a < *(double*)b);
}

// Sorts `values`, and interpolates as NumPy does.
static double percentile(double* values, int count, int percent) {
  qsort(values, count, sizeof *values, ascending);
  double rank = (count - 1) * percent / 100.0;
  int below = (int)rank, above = MIN(below + 1, count - 1);
  return values[below] + (rank - below) * (values[above] - values[below]);
}

static void tcp_pair(int pair[2]) {
  struct sockaddr_in at = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
  socklen_t size = sizeof at;
  int listener = socket(AF_INET, SOCK_STREAM, 0), on = 1;
  CHECK(!bind(listener, (void*)&at, size) && !listen(listener, 1) &&
        !getsockname(listener, (void*)&at, &size));
  CHECK(!connect(pair[0] = socket(AF_INET, SOCK_STREAM, 0), (void*)&at, size));
  CHECK((pair[1] = accept(listener, NULL, NULL)) >= 0);
  for (int i = 0; i < 2; i++) {
    CHECK(!setsockopt(pair[i], IPPROTO_TCP, TCP_NODELAY, &on, sizeof on));
    CHECK(!setsockopt(pair[i], SOL_SOCKET, SO_ZEROCOPY, &on, sizeof on));
  }
  close(listener);
}

// Forks; true in the child.
static int in_partner(void) {
  CHECK((partner = fork()) >= 0);
  if (!partner) prctl(PR_SET_PDEATHSIG, SIGKILL);
  return !partner;
}

static void end_partner(void) {
  kill(partner, SIGKILL);
  waitpid(partner, NULL, 0);
}
