#include "processes.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <string>

namespace standin {
namespace {

// A test that puts a process in a container says where the host's /proc is.
std::string in_proc(const std::string& path) {
  const char* host = getenv("STANDIN_HOST_PROC");
  return std::string(host ? host : "/proc") + "/" + path;
}

}  // namespace

bool replace_one(Pids& pids, int32_t from, int32_t to) {
  return std::any_of(pids, pids + 64, [&](auto& pid) {
    int32_t expected = from;
    return pid.compare_exchange_strong(expected, to);
  });
}

// A dying process closes its sockets before it is a zombie, but after the kernel flags it as exiting.
bool alive(int pid) {
  constexpr unsigned kExiting = 4;
  FILE* stat = fopen(in_proc(std::to_string(pid) + "/stat").c_str(), "re");
  if (!stat) return false;
  unsigned flags = kExiting;
  int found = fscanf(stat, "%*d (%*[^)]) %*c %*d %*d %*d %*d %*d %u", &flags);
  fclose(stat);
  return found == 1 && !(flags & kExiting);
}

bool any_alive(const Pids& pids) {
  return std::any_of(pids, pids + 64, [](int pid) { return pid && alive(pid); });
}

int host_pid() {
  char target[16] = {};
  return readlink(in_proc("self").c_str(), target, sizeof target - 1) < 0 ? -1 : atoi(target);
}

int open_theirs(int pid, int file) {
  std::string path = in_proc(std::to_string(pid) + "/fd/" + std::to_string(file));
  // The number may have gone to another file since.
  char target[16] = {};
  if (readlink(path.c_str(), target, sizeof target) < 0 || strncmp(target, "/memfd:device-", 14)) return -1;
  return open(path.c_str(), O_RDWR | O_CLOEXEC);
}

}  // namespace standin
