// Opens what another process on this host has open, by its pid and descriptor.
#pragma once

#include <sys/types.h>

#include <string>

#include "core/fd.h"

namespace kvflow {

// Gives no descriptor unless /proc still calls the file `name`. Throws if the kernel refuses.
Fd open_peer_file(pid_t pid, int64_t fd, const std::string& name, int flags, const char* doing);

}  // namespace kvflow
