// HIXL's port on the host. It tells any caller of every region, and carries no data.
#pragma once

#include <thread>
#include <vector>

#include "../acl/acl.h"

namespace standin::fabric {

enum Code { kBadArgument = 103900, kTimeout, kNotConnected, kAlreadyConnected, kFailed = 503900 };

struct Region {
  uintptr_t address;
  size_t nbytes, offset;  // In its file.
  int pid, file;
  uint64_t inode;

  bool holds(uintptr_t at, size_t length) const { return at >= address && at + length <= address + nbytes; }
};
using Regions = std::vector<Region>;

class Listener {
 public:
  // `regions` is called under the lock.
  Listener(const std::string& name, std::function<Regions()> regions);
  // Call it without the lock.
  ~Listener();

 private:
  void serve();

  const int socket_;
  const std::function<Regions()> regions_;
  std::thread thread_;
};

// Gives the connected socket, and fills `theirs`. Call it without the lock.
int dial(const std::string& name, int milliseconds, Regions& theirs);
bool has_hung_up(int socket);

}  // namespace standin::fabric
