// How two processes on one host come by each other's open files.
#pragma once

#include <sys/types.h>

#include <string>

#include "core/fd.h"

namespace kvflow {

// The owner offers a file, and then names it to its peer, which takes it. The descriptor's number and what
// /proc calls the file say which one is meant.
class PeerFiles {
 public:
  virtual ~PeerFiles() = default;

  // If not, a file can be taken with no help from its owner, and `offer` does nothing.
  virtual bool needs_offers() const = 0;
  virtual void offer(int fd) = 0;
  // Gives no descriptor if the file is gone. Throws if the kernel refuses.
  virtual Fd take(int64_t fd, const std::string& name, int flags, const char* doing) = 0;
  virtual bool is_this_process() const = 0;
};

// For a peer in this pid namespace.
class ProcFiles final : public PeerFiles {
 public:
  explicit ProcFiles(pid_t pid) : pid_(pid) {}

  bool needs_offers() const override { return false; }
  void offer(int) override {}
  Fd take(int64_t fd, const std::string& name, int flags, const char* doing) override;
  bool is_this_process() const override;

 private:
  const pid_t pid_;
};

// What /proc calls a file that this process has open.
std::string name_of(const Fd& file);

}  // namespace kvflow
