#include "npu/lifeline.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "core/status.h"

namespace kvflow {

Lifeline::Lifeline() {
  const char* const doing = "creating a pipe";
  int ends[2] = {-1, -1};
  if (pipe2(ends, O_CLOEXEC) < 0) throw system_failure(Code::kCapacity, doing);
  ::close(ends[0]);
  end_ = Descriptor(ends[1], doing);
  struct stat facts{};
  fstat(end_.get(), &facts);
  name_ = {getpid(), end_.get(), facts.st_ino};
}

Descriptor Lifeline::follow(const Name& name) {
  const char* const doing = "opening an importer's pipe";
  // Pids and descriptors are reused, and opening a stranger's file can have effects: look first.
  const std::string theirs = "/proc/" + std::to_string(name.pid) + "/fd/" + std::to_string(name.fd);
  const Descriptor handle(open(theirs.c_str(), O_PATH | O_CLOEXEC), doing);
  const std::string ours = "/proc/self/fd/" + std::to_string(handle.get());
  char target[64] = {};
  if (readlink(ours.c_str(), target, sizeof target - 1) < 0 ||
      target != "pipe:[" + std::to_string(name.inode) + "]") {
    throw Failure(Code::kNotFound, "the importer is gone");
  }
  return {open(ours.c_str(), O_RDONLY | O_NONBLOCK | O_CLOEXEC), doing};
}

}  // namespace kvflow
