// Moves the paged or the small workload by each means that the kernel offers. One JSON line for each.
// Usage: throughput paged|small ROUNDS
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <stdint.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/uio.h>
#ifdef __AVX2__
#include <immintrin.h>
#endif

#include "support.h"

enum { MAX_PIECES = 16384, MAX_BLOCKS = 4096 };

typedef struct {
  const char* name;
  int tensors;
  size_t sizes[2];
  int blocks, picked;
} Layout;

// The same shapes as FULL in sizes.py.
static const Layout LAYOUTS[] = {{"paged", 122, {128 * KIB, 16 * KIB}, 128, 32},
                                 {"small", 64, {4 * KIB, 4 * KIB}, 4096, 256}};

// MEMCPY and STREAM copy between two pools of one process: what a shared mapping would allow.
typedef enum { MEMCPY, STREAM, VM_READ, VM_WRITE, TCP, TCP_ZEROCOPY, TCP_SPLICE } Method;
static const char* METHODS[] = {"memcpy",     "non-temporal", "vm_readv",    "vm_writev",
                                "tcp writev", "tcp zerocopy", "tcp vmsplice"};

typedef struct {
  enum { FILL, VERIFY, SEND } what;
  Method method;
  int threads;
  unsigned blocks, seed;
} Order;

typedef struct {
  Method method;
  int sending, fd, count;
  struct iovec *ours, *theirs;
} Share;

static int rounds, pieces, control, links[2];
static struct iovec ours[MAX_PIECES], theirs[MAX_PIECES];

static double cpu_seconds(void) {
  clockid_t clock;
  CHECK(clock_getcpuclockid(partner, &clock) == 0);
  return seconds(CLOCK_PROCESS_CPUTIME_ID) + seconds(clock);
}

// Lists the same random blocks of every tensor; `seed` decides which.
static void scatter(struct iovec* list, const Layout* layout, char* pool, unsigned seed) {
  int ids[MAX_BLOCKS];
  for (int i = 0; i < layout->blocks; i++) ids[i] = i;
  for (int i = 0; i < layout->picked; i++) {
    int j = i + rand_r(&seed) % (layout->blocks - i), id = ids[j];
    ids[j] = ids[i], ids[i] = id;
  }
  for (int t = 0; t < layout->tensors; t++) {
    size_t size = layout->sizes[t % 2];
    for (int i = 0; i < layout->picked; i++) *list++ = (struct iovec){pool + ids[i] * size, size};
    pool += layout->blocks * size;
  }
}

static void fill_or_verify(struct iovec* list, unsigned seed, int verify) {
  uint64_t next = (uint64_t)seed << 32, wrong = 0;
  for (int p = 0; p < pieces; p++) {
    uint64_t *word = list[p].iov_base, *end = word + list[p].iov_len / 8;
    if (verify)
      while (word < end) wrong |= *word++ ^ next++;
    else
      while (word < end) *word++ = next++;
  }
  CHECK(!wrong);
}

static void stream_copy(char* to, const char* from, size_t size) {
#ifdef __AVX2__
  for (size_t i = 0; i < size; i += 32)
    _mm256_stream_si256((void*)(to + i), _mm256_load_si256((void*)(from + i)));
  _mm_sfence();
#else
  memcpy(to, from, size);
#endif
}

// Returns how many pieces are used up.
static int advance(struct iovec* list, size_t bytes) {
  int done = 0;
  while (bytes && bytes >= list[done].iov_len) bytes -= list[done++].iov_len;
  if (bytes) list[done].iov_base += bytes, list[done].iov_len -= bytes;
  return done;
}

static void* move_share(void* argument) {
  Share s = *(Share*)argument;
  int pipes[2], splicing = s.sending && s.method == TCP_SPLICE;
  if (splicing) CHECK(!pipe(pipes) && fcntl(pipes[1], F_SETPIPE_SZ, 1024 * KIB) > 0);
  for (int at = 0; at < s.count;) {
    struct iovec* list = s.ours + at;
    int count = MIN(s.count - at, s.method >= TCP ? 256 : IOV_MAX);
    ssize_t moved = list->iov_len;
    if (s.method == MEMCPY)
      memcpy(list->iov_base, s.theirs[at].iov_base, moved);
    else if (s.method == STREAM)
      stream_copy(list->iov_base, s.theirs[at].iov_base, moved);
    else if (s.method == VM_READ)
      moved = process_vm_readv(partner, list, count, s.theirs + at, count, 0);
    else if (s.method == VM_WRITE)
      moved = process_vm_writev(partner, list, count, s.theirs + at, count, 0);
    else if (!s.sending)
      moved = readv(s.fd, list, count);
    else if (s.method == TCP)
      moved = writev(s.fd, list, count);
    else if (splicing) {
      moved = vmsplice(pipes[1], list, count, 0);
      for (ssize_t left = moved, n; left > 0; left -= n)
        CHECK((n = splice(pipes[0], NULL, s.fd, NULL, left, 0)) > 0);
    } else {
      moved = sendmsg(s.fd, &(struct msghdr){.msg_iov = list, .msg_iovlen = count}, MSG_ZEROCOPY);
      int full = moved < 0 && errno == ENOBUFS;
      while (recvmsg(s.fd, &(struct msghdr){0}, MSG_ERRQUEUE) >= 0) {
      }
      if (full) continue;
    }
    CHECK(moved > 0);
    at += advance(list, moved);
  }
  if (splicing) close(pipes[0]), close(pipes[1]);
  return NULL;
}

// Moves `ours`, and uses that list up. The second thread takes the second half of the tensors.
static void move(Method method, int threads, int sending) {
  int count = pieces / threads, rest = pieces - count;
  Share first = {method, sending, links[0], count, ours, theirs};
  Share second = {method, sending, links[1], rest, ours + count, theirs + count};
  pthread_t thread;
  if (rest) CHECK(!pthread_create(&thread, NULL, move_share, &second));
  move_share(&first);
  if (rest) pthread_join(thread, NULL);
}

static void obey(const Layout* layout, char* pool) {
  for (Order order; read(control, &order, sizeof order) == sizeof order;) {
    scatter(ours, layout, pool, order.blocks);
    if (order.what == SEND)
      move(order.method, order.threads, 1);
    else
      fill_or_verify(ours, order.seed, order.what == VERIFY);
    CHECK(write(control, "", 1) == 1);
  }
  _exit(0);
}

static void tell(Order order) { CHECK(write(control, &order, sizeof order) == sizeof order); }
static void hear(void) { CHECK(read(control, &(char){0}, 1) == 1); }

static void throughput(const Layout* layout, char* pool, char* far_pool, Method method, int threads,
                       int huge) {
  double gb = (layout->sizes[0] + layout->sizes[1]) / 2e9 * pieces, speed[rounds + 1], cpu[rounds + 1];
  for (int round = 0; round <= rounds; round++) {  // round 0 warms up
    unsigned near = rand(), far = rand(), seed = rand();
    scatter(ours, layout, method <= STREAM ? far_pool : pool, method <= STREAM ? far : near);
    if (method <= STREAM || method == VM_WRITE)
      fill_or_verify(ours, seed, 0);
    else
      tell((Order){FILL, method, threads, far, seed}), hear();

    double cpu_start = cpu_seconds(), start = seconds(CLOCK_MONOTONIC);
    if (method >= TCP)
      tell((Order){SEND, method, threads, far, seed});
    else
      scatter(theirs, layout, far_pool, far);
    scatter(ours, layout, pool, near);
    move(method, threads, 0);
    speed[round] = gb / (seconds(CLOCK_MONOTONIC) - start);
    if (method >= TCP) hear();
    cpu[round] = (cpu_seconds() - cpu_start) / gb;

    scatter(ours, layout, pool, near);
    if (method == VM_WRITE)
      tell((Order){VERIFY, method, threads, far, seed}), hear();
    else
      fill_or_verify(ours, seed, 1);
  }
  double middle = percentile(speed + 1, rounds, 50);
  printf(
      "{\"case\": \"%s x%d%s\", \"gb_s\": %f, \"min\": %f, \"max\": %f, "
      "\"cpu_s_per_gb\": %f}\n",
      METHODS[method], threads, huge ? "" : " no THP", middle, speed[1], speed[rounds],
      percentile(cpu + 1, rounds, 50));
}

static void scattered(const Layout* layout, int huge) {
  size_t size = (layout->sizes[0] + layout->sizes[1]) * layout->tensors / 2 * layout->blocks;
  char* pool = mmap(NULL, 2 * size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  CHECK(pool != MAP_FAILED && !madvise(pool, 2 * size, huge ? MADV_HUGEPAGE : MADV_NOHUGEPAGE));
  pieces = layout->tensors * layout->picked;

  int pairs[3][2];
  for (int i = 0; i < 3; i++) tcp_pair(pairs[i]);
  int side = in_partner();
  for (int i = 0; i < 3; i++) close(pairs[i][!side]);
  control = pairs[2][side], links[0] = pairs[0][side], links[1] = pairs[1][side];
  memset(pool, 0, side ? size : 2 * size);  // after the fork: one address, but each process its own pages
  if (side) obey(layout, pool);

  for (Method method = MEMCPY; method <= (huge ? TCP_SPLICE : VM_WRITE); method++)
    for (int threads = 1; threads <= 2; threads++)
      throughput(layout, pool, method <= STREAM ? pool + size : pool, method, threads, huge);
  end_partner();
  for (int i = 0; i < 3; i++) close(pairs[i][side]);
  munmap(pool, 2 * size);
}

int main(int argc, char** argv) {
  CHECK(argc == 3 && (rounds = atoi(argv[2])) > 0);
  setlinebuf(stdout);
  for (size_t i = 0; i < sizeof LAYOUTS / sizeof *LAYOUTS; i++) {
    if (strcmp(argv[1], LAYOUTS[i].name)) continue;
    scattered(&LAYOUTS[i], 1);
    scattered(&LAYOUTS[i], 0);
  }
}
