#include "device/acl/acl.h"

#include <dlfcn.h>
#include <link.h>

#include <atomic>

#include "core/status.h"

namespace kvflow::acl {
namespace {

constexpr const char* kName = "libascendcl.so";

Library load() {
  void* const handle = dlopen(kName, RTLD_NOW | RTLD_LOCAL);
  if (!handle) {
    throw Failure(Code::kDevice, std::string("NPU memory needs libascendcl (") + dlerror() +
                                     "); install CANN, and source its set_env.sh");
  }
  Library found;
#define KVFLOW_FIND(name, signature) found.name = reinterpret_cast<Function<signature>>(dlsym(handle, #name));
#define KVFLOW_NEED(name, signature) \
  KVFLOW_FIND(name, signature)       \
  if (!found.name) throw Failure(Code::kDevice, "libascendcl lacks " #name "; install CANN 8.5 or later");
  KVFLOW_ACL(KVFLOW_NEED)
  KVFLOW_ACL_OPTIONAL(KVFLOW_FIND)
  // It is never finalised: torch and others share it.
  if (const int code = found.aclInit(nullptr); code != kSuccess && code != kRepeatedInit) {
    throw Failure(Code::kDevice, "initialising ACL failed with error " + std::to_string(code));
  }
  found.aclGetRecentErrMsg();
  return found;
}

// How many libraries this process has loaded so far.
unsigned long long loads() {
  unsigned long long count = 0;
  dl_iterate_phdr(
      [](dl_phdr_info* info, size_t, void* found) {
        *static_cast<unsigned long long*>(found) = info->dlpi_adds;
        return 1;
      },
      &count);
  return count;
}

}  // namespace

const Library& library() {
  static const Library loaded = load();
  return loaded;
}

bool in_use() {
  // Every batch of host buffers asks, and a dlopen that fails has searched the whole library path.
  static std::atomic<unsigned long long> absent_after{0};
  const unsigned long long count = loads();
  if (count == absent_after) return false;
  void* const handle = dlopen(kName, RTLD_LAZY | RTLD_NOLOAD);
  if (handle) {
    dlclose(handle);
  } else {
    absent_after = count;
  }
  return handle != nullptr;
}

void check(int code, const char* doing) {
  if (code == kSuccess) return;
  const char* const text = library().aclGetRecentErrMsg();
  throw Failure(Code::kDevice, std::string(doing) + " failed with ACL error " + std::to_string(code) +
                                   (text && *text ? std::string(": ") + text : ""));
}

}  // namespace kvflow::acl
