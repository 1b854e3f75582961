#include "backends/ipc/liveness_pipe.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "core/peer_file.h"
#include "core/status.h"

namespace kvflow {

LivenessPipe::LivenessPipe() {
  const char* const doing = "creating a pipe";
  int ends[2] = {-1, -1};
  if (pipe2(ends, O_CLOEXEC) < 0) throw system_failure(Code::kCapacity, doing);
  ::close(ends[0]);
  end_ = Fd(ends[1], doing);
  struct stat facts{};
  fstat(end_.get(), &facts);
  name_ = {getpid(), end_.get(), facts.st_ino};
}

Fd LivenessPipe::follow(const Name& name) {
  Fd end = open_peer_file(name.pid, name.fd, "pipe:[" + std::to_string(name.inode) + "]",
                          O_RDONLY | O_NONBLOCK, "opening an importer's pipe");
  if (!end) throw Failure(Code::kNotFound, "the importer is gone");
  return end;
}

}  // namespace kvflow
