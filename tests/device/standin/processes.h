// Other processes, as a driver sees them: all of them, even from inside a container.
#pragma once

#include <atomic>
#include <cstdint>

#pragma GCC visibility push(default)
namespace standin {

// In shared memory. 0 is a free place.
using Pids = std::atomic<int32_t>[64];

bool replace_one(Pids& pids, int32_t from, int32_t to);
bool alive(int pid);
bool any_alive(const Pids& pids);
// As the host numbers this process.
int host_pid();
// Opens a file of the stand-in's in another process, by its `host_pid`. Gives -1 if it is gone.
int open_theirs(int pid, int file);

}  // namespace standin
#pragma GCC visibility pop
