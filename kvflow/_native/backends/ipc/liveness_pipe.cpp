#include "backends/ipc/liveness_pipe.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "core/status.h"

namespace kvflow {

LivenessPipe::LivenessPipe(PeerFiles& files) {
  const char* const doing = "creating a pipe";
  int ends[2] = {-1, -1};
  if (pipe2(ends, O_CLOEXEC) < 0) throw system_failure(Code::kCapacity, doing);
  reading_ = Fd(ends[0], doing);
  writing_ = Fd(ends[1], doing);
  struct stat facts{};
  fstat(reading_.get(), &facts);
  name_ = {reading_.get(), facts.st_ino};
  files.offer(reading_.get());
}

Fd LivenessPipe::follow(PeerFiles& files, const Name& name) {
  Fd end = files.take(name.fd, "pipe:[" + std::to_string(name.inode) + "]", O_RDONLY | O_NONBLOCK,
                      "opening an importer's pipe");
  if (!end) throw Failure(Code::kNotFound, "the importer is gone");
  return end;
}

}  // namespace kvflow
