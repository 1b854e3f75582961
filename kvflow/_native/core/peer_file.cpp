#include "core/peer_file.h"

#include <fcntl.h>
#include <unistd.h>

namespace kvflow {

Fd open_peer_file(pid_t pid, int64_t fd, const std::string& name, int flags, const char* doing) {
  // Pids and descriptors are reused, and opening the wrong file can have side effects, so check its name
  // first.
  const std::string theirs = "/proc/" + std::to_string(pid) + "/fd/" + std::to_string(fd);
  const Fd handle(open(theirs.c_str(), O_PATH | O_CLOEXEC), doing);
  const std::string ours = "/proc/self/fd/" + std::to_string(handle.get());
  char target[64] = {};
  if (readlink(ours.c_str(), target, sizeof target - 1) < 0 || target != name) return {};
  return {open(ours.c_str(), flags | O_CLOEXEC), doing};
}

}  // namespace kvflow
