// Moves scattered blocks by each means that the kernel offers, and checks every byte.
// Usage: throughput POOL_BYTES HUGE_PAGES LANES [HOST NAMESPACE NAMESPACE]
// Each line of input is a round: METHOD THREADS PINNED BLOCKS MOVED TENSORS BLOCK_BYTES...
// Each line of output is its seconds, and the CPU seconds of both processes.
#include <errno.h>
#include <limits.h>
#include <openssl/evp.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdint.h>
#include <sys/mman.h>
#include <sys/uio.h>
#ifdef __AVX2__
#include <immintrin.h>
#endif

#include "support.h"

enum { MAX_TENSORS = 256, MAX_PIECES = 1 << 16, BATCH_BYTES = 1024 * KIB, RECORD_BYTES = 256 * KIB };

// As in __init__.py. MEMCPY and STREAM copy between two pools of one process, as a shared mapping allows.
typedef enum { MEMCPY, STREAM, VM_READ, VM_WRITE, TCP, TCP_ZEROCOPY, TCP_SPLICE, GCM, GCM_STREAM } Method;

typedef struct {
  int method, threads, pinned, blocks, moved, tensors, sizes[MAX_TENSORS];
  unsigned near, far, seed;  // which blocks each side uses, and their pattern
} Round;

typedef enum { FILL, VERIFY, SEND } Order;

static Round now;
// No round has more threads than there are cores.
static int sending, pieces, batch, control, lanes, links[CPU_SETSIZE], pipes[CPU_SETSIZE][2];
static struct iovec ours[MAX_PIECES], theirs[MAX_PIECES];
static atomic_int next_piece;
static pthread_barrier_t gate;
static cpu_set_t allowed;

static double cpu_seconds(void) {
  clockid_t clock;
  CHECK(clock_getcpuclockid(partner, &clock) == 0);
  return seconds(CLOCK_PROCESS_CPUTIME_ID) + seconds(clock);
}

// Lists the same random blocks of every tensor; `seed` decides which.
static void scatter(struct iovec* list, char* pool, unsigned seed) {
  int ids[now.blocks];
  for (int i = 0; i < now.blocks; i++) ids[i] = i;
  for (int i = 0; i < now.moved; i++) {
    int j = i + rand_r(&seed) % (now.blocks - i), id = ids[j];
    ids[j] = ids[i], ids[i] = id;
  }
  for (int t = 0; t < now.tensors; t++) {
    size_t size = now.sizes[t];
    for (int i = 0; i < now.moved; i++) *list++ = (struct iovec){pool + ids[i] * size, size};
    pool += now.blocks * size;
  }
  pieces = now.tensors * now.moved;
}

static void fill_or_verify(Order order, char* pool, unsigned blocks) {
  scatter(ours, pool, blocks);
  uint64_t next = (uint64_t)now.seed << 32, wrong = 0;
  for (int p = 0; p < pieces; p++) {
    uint64_t *word = ours[p].iov_base, *end = word + ours[p].iov_len / 8;
    if (order == VERIFY)
      while (word < end) wrong |= *word++ ^ next++;
    else
      while (word < end) *word++ = next++;
  }
  CHECK(!wrong);
}

// `ahead` is the source of the next piece, which the processor cannot foresee.
static void stream_copy(char* to, const char* from, size_t size, const char* ahead) {
#ifdef __AVX2__
  enum { LINE = 64, DISTANCE = 1024 };
  for (size_t i = 0; i < size; i += LINE) {
    __builtin_prefetch(i + DISTANCE < size ? from + i + DISTANCE : ahead + (i + DISTANCE - size));
    __m256i low = _mm256_load_si256((void*)(from + i)), high = _mm256_load_si256((void*)(from + i + 32));
    _mm256_stream_si256((void*)(to + i), low), _mm256_stream_si256((void*)(to + i + 32), high);
  }
#else
  (void)ahead, memcpy(to, from, size);
#endif
}

// Threads take batches as they come free, so that none is left with a long tail.
static void copy(void) {
  for (int at; (at = atomic_fetch_add(&next_piece, batch)) < pieces;) {
    int count = MIN(batch, pieces - at);
    if (now.method == VM_READ)
      CHECK(process_vm_readv(partner, ours + at, count, theirs + at, count, 0) > 0);
    else if (now.method == VM_WRITE)
      CHECK(process_vm_writev(partner, ours + at, count, theirs + at, count, 0) > 0);
    else
      for (int p = at; p < at + count; p++)
        if (now.method == MEMCPY)
          memcpy(ours[p].iov_base, theirs[p].iov_base, ours[p].iov_len);
        else
          stream_copy(ours[p].iov_base, theirs[p].iov_base, ours[p].iov_len,
                      theirs[MIN(p + 1, pieces - 1)].iov_base);
  }
  atomic_thread_fence(memory_order_seq_cst);
}

// Returns how many pieces are used up.
static int advance(struct iovec* list, size_t bytes) {
  int done = 0;
  while (bytes && bytes >= list[done].iov_len) bytes -= list[done++].iov_len;
  if (bytes) list[done].iov_base += bytes, list[done].iov_len -= bytes;
  return done;
}

static ssize_t send_some(int lane, struct iovec* list, int count) {
  if (now.method == TCP) return writev(links[lane], list, count);
  if (now.method == TCP_SPLICE) {
    ssize_t lent = vmsplice(pipes[lane][1], list, count, 0);
    for (ssize_t left = lent, n; left > 0; left -= n)
      CHECK((n = splice(pipes[lane][0], NULL, links[lane], NULL, left, 0)) > 0);
    return lent;
  }
  for (;;) {
    ssize_t sent = sendmsg(links[lane], &(struct msghdr){.msg_iov = list, .msg_iovlen = count}, MSG_ZEROCOPY);
    int full = sent < 0 && errno == ENOBUFS;
    while (recvmsg(links[lane], &(struct msghdr){0}, MSG_ERRQUEUE) >= 0) {
    }
    if (!full) return sent;
  }
}

// Each connection carries an equal share of the pieces, and uses up its part of `ours`.
static void stream_lane(int lane) {
  for (int at = pieces * lane / now.threads, end = pieces * (lane + 1) / now.threads; at < end;) {
    int count = MIN(end - at, 256);
    ssize_t moved = sending ? send_some(lane, ours + at, count) : readv(links[lane], ours + at, count);
    CHECK(moved > 0);
    at += advance(ours + at, moved);
  }
}

// The same with AES-128-GCM, through a buffer that stays in the cache. GCM opens straight into the blocks.
// GCM_STREAM opens in place, and then writes past the cache.
static void seal_lane(int lane) {
  static _Thread_local _Alignas(64) unsigned char record[RECORD_BYTES];
  unsigned char key[16] = {lane}, nonce[12] = {0}, tag[16];
  memcpy(nonce, &now.seed, sizeof now.seed);
  EVP_CIPHER_CTX* cipher = EVP_CIPHER_CTX_new();
  CHECK(EVP_CipherInit_ex(cipher, EVP_aes_128_gcm(), NULL, key, nonce, sending));
  int taken;
  for (int at = pieces * lane / now.threads, end = pieces * (lane + 1) / now.threads; at < end;) {
    ssize_t size = 0;
    for (int p = at; p < end && size < RECORD_BYTES; p++) size = MIN(size + ours[p].iov_len, RECORD_BYTES);
    if (!sending) CHECK(recv(links[lane], record, size, MSG_WAITALL) == size);
    int streaming = !sending && now.method == GCM_STREAM;
    if (streaming) CHECK(EVP_CipherUpdate(cipher, record, &taken, record, size));
    for (unsigned char* next = record; next < record + size;) {
      size_t run = MIN(ours[at].iov_len, (size_t)(record + size - next));
      void* block = ours[at].iov_base;
      if (streaming)
        stream_copy(block, (char*)next, run, (char*)record);
      else
        CHECK(EVP_CipherUpdate(cipher, sending ? next : block, &taken, sending ? block : next, run));
      next += run, at += advance(ours + at, run);
    }
    if (sending) CHECK(write(links[lane], record, size) == size);
  }
  if (!sending) {
    CHECK(recv(links[lane], tag, sizeof tag, MSG_WAITALL) == sizeof tag);
    CHECK(EVP_CIPHER_CTX_ctrl(cipher, EVP_CTRL_AEAD_SET_TAG, sizeof tag, tag));
  }
  CHECK(EVP_CipherFinal_ex(cipher, tag, &taken) > 0);
  if (sending) {
    CHECK(EVP_CIPHER_CTX_ctrl(cipher, EVP_CTRL_AEAD_GET_TAG, sizeof tag, tag));
    CHECK(write(links[lane], tag, sizeof tag) == sizeof tag);
  }
  EVP_CIPHER_CTX_free(cipher);
  atomic_thread_fence(memory_order_seq_cst);
}

// Pinned, the two ends of a connection share a core and its cache, and no core runs two lanes.
static void place(int lane) {
  cpu_set_t chosen = allowed;
  for (int cpu = 0, rank = 0; now.pinned && cpu < CPU_SETSIZE; cpu++)
    if (CPU_ISSET(cpu, &allowed) && rank++ != lane) CPU_CLR(cpu, &chosen);
  CHECK(!sched_setaffinity(0, sizeof chosen, &chosen));
}

static void* work(void* argument) {
  int lane = (intptr_t)argument;
  place(lane);
  pthread_barrier_wait(&gate);  // ready
  pthread_barrier_wait(&gate);  // go
  now.method >= GCM ? seal_lane(lane) : now.method >= TCP ? stream_lane(lane) : copy();
  pthread_barrier_wait(&gate);  // done
  return NULL;
}

// Threads start and end off the clock, as a library's would.
static pthread_t threads[CPU_SETSIZE];

static void start_threads(void) {
  CHECK(!pthread_barrier_init(&gate, NULL, now.threads + 1));
  for (intptr_t lane = 0; lane < now.threads; lane++)
    CHECK(!pthread_create(&threads[lane], NULL, work, (void*)lane));
  pthread_barrier_wait(&gate);
}

static void move(void) { pthread_barrier_wait(&gate), pthread_barrier_wait(&gate); }

static void end_threads(void) {
  for (int lane = 0; lane < now.threads; lane++) pthread_join(threads[lane], NULL);
  pthread_barrier_destroy(&gate);
}

static void nudge(void) { CHECK(write(control, "", 1) == 1); }
static void hear(void) { CHECK(read(control, &(char){0}, 1) == 1); }

static void obey(char* pool) {
  sending = 1;
  for (int lane = 0; lane < lanes; lane++)
    CHECK(!pipe(pipes[lane]) && fcntl(pipes[lane][1], F_SETPIPE_SZ, 1024 * KIB) > 0);
  for (Order order; recv(control, &order, sizeof order, MSG_WAITALL) == sizeof order; nudge()) {
    CHECK(recv(control, &now, sizeof now, MSG_WAITALL) == sizeof now);
    if (order == SEND) {
      start_threads(), nudge();
      hear();  // the request, under the clock
      scatter(ours, pool, now.far), move(), end_threads();
    } else {
      fill_or_verify(order, pool, now.far);
    }
  }
  _exit(0);
}

static void tell(Order order) {
  CHECK(write(control, &order, sizeof order) == sizeof order &&
        write(control, &now, sizeof now) == sizeof now);
  hear();
}

static void time_round(char* pool, char* second_pool) {
  char* far_pool = now.method <= STREAM ? second_pool : pool;
  if (now.method <= STREAM)
    fill_or_verify(FILL, far_pool, now.far);
  else if (now.method == VM_WRITE)
    fill_or_verify(FILL, pool, now.near);
  else
    tell(FILL);
  if (now.method >= TCP) tell(SEND);
  start_threads();

  double cpu = cpu_seconds(), start = seconds(CLOCK_MONOTONIC);
  if (now.method >= TCP)
    nudge();
  else
    scatter(theirs, far_pool, now.far);
  scatter(ours, pool, now.near);
  next_piece = 0;
  batch = MIN(IOV_MAX, (BATCH_BYTES + now.sizes[0] - 1) / now.sizes[0]);
  move();
  double elapsed = seconds(CLOCK_MONOTONIC) - start;
  end_threads();
  if (now.method >= TCP) hear();
  cpu = cpu_seconds() - cpu;

  if (now.method == VM_WRITE)
    tell(VERIFY);
  else
    fill_or_verify(VERIFY, pool, now.near);
  printf("%.9f %.9f\n", elapsed, cpu);
}

static int read_round(size_t pool_size) {
  if (scanf("%d %d %d %d %d %d", &now.method, &now.threads, &now.pinned, &now.blocks, &now.moved,
            &now.tensors) != 6)
    return 0;
  CHECK(now.threads <= (now.method >= TCP ? lanes : CPU_SETSIZE));
  CHECK(now.tensors <= MAX_TENSORS && now.tensors * now.moved <= MAX_PIECES);
  size_t size = 0;
  for (int t = 0; t < now.tensors; t++) {
    CHECK(scanf("%d", &now.sizes[t]) == 1);
    size += (size_t)now.sizes[t] * now.blocks;
  }
  CHECK(size <= pool_size);
  now.near = rand(), now.far = rand(), now.seed = rand();
  return 1;
}

int main(int argc, char** argv) {
  CHECK(argc == 4 || argc == 7);
  setlinebuf(stdout);
  CHECK(!sched_getaffinity(0, sizeof allowed, &allowed));
  size_t size = atol(argv[1]);
  char* pool = mmap(NULL, 2 * size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  CHECK(pool != MAP_FAILED);
  madvise(pool, 2 * size, atoi(argv[2]) ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);

  lanes = atoi(argv[3]);
  CHECK(lanes > 0 && lanes <= CPU_SETSIZE);
  int pairs[lanes + 1][2];
  for (int i = 0; i <= lanes; i++) tcp_pair(pairs[i], argv + 4);
  int side = in_partner();
  for (int i = 0; i <= lanes; i++) {
    close(pairs[i][!side]);
    *(i < lanes ? &links[i] : &control) = pairs[i][side];
  }
  // After the fork: one address, but each process its own pages. Between networks only TCP is measured.
  memset(pool, 0, side || argc == 7 ? size : 2 * size);
  if (side) obey(pool);
  while (read_round(size)) time_round(pool, pool + size);
  end_partner();
}
