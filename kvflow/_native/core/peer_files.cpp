#include "core/peer_files.h"

#include <fcntl.h>
#include <unistd.h>

namespace kvflow {
namespace {

std::string path_of(const Fd& file) { return "/proc/self/fd/" + std::to_string(file.get()); }

}  // namespace

std::string name_of(const Fd& file) {
  char target[64] = {};
  return readlink(path_of(file).c_str(), target, sizeof target - 1) < 0 ? "" : target;
}

Fd ProcFiles::take(int64_t fd, const std::string& name, int flags, const char* doing) {
  // Pids and descriptors are reused, and opening the wrong file can have side effects, so check its name
  // first.
  const std::string theirs = "/proc/" + std::to_string(pid_) + "/fd/" + std::to_string(fd);
  const Fd handle(open(theirs.c_str(), O_PATH | O_CLOEXEC), doing);
  if (name_of(handle) != name) return {};
  return {open(path_of(handle).c_str(), flags | O_CLOEXEC), doing};
}

bool ProcFiles::is_this_process() const { return pid_ == getpid(); }

}  // namespace kvflow
