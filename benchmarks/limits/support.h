// Clocks, percentiles, sockets and the partner process.
#pragma once

#include <arpa/inet.h>
#include <fcntl.h>
#include <netinet/tcp.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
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

static inline double seconds(clockid_t clock) {
  struct timespec t;
  CHECK(clock_gettime(clock, &t) == 0);
  return t.tv_sec + t.tv_nsec / 1e9;
}

static inline int ascending(const void* a, const void* b) {
  return (*(double*)a > *(double*)b) - (*(double*)a < *(double*)b);
}

// Sorts `values`, and interpolates as NumPy does.
static inline double percentile(double* values, int count, int percent) {
  qsort(values, count, sizeof *values, ascending);
  double rank = (count - 1) * percent / 100.0;
  int below = (int)rank, above = MIN(below + 1, count - 1);
  return values[below] + (rank - below) * (values[above] - values[below]);
}

static inline void enter(const char* namespace) {
  int fd = open(namespace, O_RDONLY);
  CHECK(fd >= 0 && !setns(fd, CLONE_NEWNET) && !close(fd));
}

// Switches away from BBR, whose pacing slows bursts down, as kvflow does.
static inline int tcp_socket(void) {
  int fd = socket(AF_INET, SOCK_STREAM, 0), on = 1;
  char current[16] = "";
  CHECK(!setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on));
  CHECK(!getsockopt(fd, IPPROTO_TCP, TCP_CONGESTION, current, &(socklen_t){sizeof current - 1}));
  if (!strncmp(current, "bbr", 3) && setsockopt(fd, IPPROTO_TCP, TCP_CONGESTION, "cubic", 5))
    setsockopt(fd, IPPROTO_TCP, TCP_CONGESTION, "reno", 4);
  return fd;
}

// `network` is empty for loopback, or else the far end's address and the two ends' namespaces.
static inline void tcp_pair(int pair[2], char** network) {
  struct sockaddr_in at = {.sin_family = AF_INET, .sin_addr.s_addr = inet_addr(*network ?: "127.0.0.1")};
  socklen_t size = sizeof at;
  if (*network) enter(network[2]);
  int listener = tcp_socket(), on = 1;
  CHECK(!bind(listener, (void*)&at, size) && !listen(listener, 1) &&
        !getsockname(listener, (void*)&at, &size));
  if (*network) enter(network[1]);
  CHECK(!connect(pair[0] = tcp_socket(), (void*)&at, size));
  CHECK((pair[1] = accept(listener, NULL, NULL)) >= 0);
  CHECK(!setsockopt(pair[1], SOL_SOCKET, SO_ZEROCOPY, &on, sizeof on));
  // As kvflow does: a low-water mark grows the receive buffer, and leaves autotuning on.
  int burst = 4 << 20;
  for (int end = 0; end < 2; end++) {
    CHECK(!setsockopt(pair[end], SOL_SOCKET, SO_RCVLOWAT, &burst, sizeof burst));
    CHECK(!setsockopt(pair[end], SOL_SOCKET, SO_RCVLOWAT, &on, sizeof on));
  }
  close(listener);
}

// Forks; true in the child.
static inline int in_partner(void) {
  CHECK((partner = fork()) >= 0);
  if (!partner) prctl(PR_SET_PDEATHSIG, SIGKILL);
  return !partner;
}

static inline void end_partner(void) {
  kill(partner, SIGKILL);
  waitpid(partner, NULL, 0);
}
