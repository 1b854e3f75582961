// Joins two network namespaces by a link that delays every packet, until its input ends.
// Usage: forwarder DEVICE MICROSECONDS NAMESPACE NAMESPACE
// The devices offload segmentation and checksums, so TCP crosses in packets of up to 64 KiB.
#include <errno.h>
#include <fcntl.h>
#include <linux/if_tun.h>
#include <net/if.h>
#include <poll.h>
#include <sys/ioctl.h>

#include "../limits/support.h"

enum { BURST = 16 };

typedef struct Packet {
  struct Packet* next;
  double due;
  int to;
  ssize_t size;
  char bytes[65 * KIB];
} Packet;

// One delay for all, so one queue holds both directions in order. Spares are a stack, to stay in the cache.
static Packet *first, *last, *spare;

static int open_device(const char* name, const char* namespace) {
  enter(namespace);
  struct ifreq request = {.ifr_flags = IFF_TUN | IFF_NO_PI | IFF_VNET_HDR};
  snprintf(request.ifr_name, IFNAMSIZ, "%s", name);
  int fd = open("/dev/net/tun", O_RDWR | O_NONBLOCK);
  CHECK(fd >= 0 && !ioctl(fd, TUNSETIFF, &request) && !ioctl(fd, TUNSETOFFLOAD, TUN_F_CSUM | TUN_F_TSO4));
  return fd;
}

static void take(int from, int to, double delay) {
  for (int i = 0; i < BURST; i++) {
    if (!spare) CHECK(spare = calloc(1, sizeof *spare));
    Packet* packet = spare;
    if ((packet->size = read(from, packet->bytes, sizeof packet->bytes)) < 0) {
      CHECK(errno == EAGAIN);
      return;
    }
    spare = packet->next;
    packet->next = NULL, packet->due = seconds(CLOCK_MONOTONIC) + delay, packet->to = to;
    *(first ? &last->next : &first) = packet;
    last = packet;
  }
}

static void deliver(void) {
  for (int i = 0; i < BURST && first && first->due <= seconds(CLOCK_MONOTONIC); i++) {
    Packet* packet = first;
    CHECK(write(packet->to, packet->bytes, packet->size) >= 0 || errno == EIO);  // EIO: not up yet
    first = packet->next, packet->next = spare, spare = packet;
  }
}

int main(int argc, char** argv) {
  CHECK(argc == 5 && !prctl(PR_SET_TIMERSLACK, 1));
  // So that a process that spins cannot hold up packets. It needs rights, and is skipped without them.
  sched_setscheduler(0, SCHED_FIFO, &(struct sched_param){.sched_priority = 1});
  double delay = atoi(argv[2]) / 1e6;
  struct pollfd watched[] = {{open_device(argv[1], argv[3]), POLLIN, 0},
                             {open_device(argv[1], argv[4]), POLLIN, 0},
                             {STDIN_FILENO, POLLIN, 0}};
  puts("ready"), fflush(stdout);
  while (!watched[2].revents) {
    double wait = first ? first->due - seconds(CLOCK_MONOTONIC) : 0;
    struct timespec timeout = {0, wait > 0 ? wait * 1e9 : 0};
    CHECK(ppoll(watched, 3, first ? &timeout : NULL, NULL) >= 0);
    for (int side = 0; side < 2; side++)
      if (watched[side].revents & POLLIN) take(watched[side].fd, watched[!side].fd, delay);
    deliver();
  }
}
