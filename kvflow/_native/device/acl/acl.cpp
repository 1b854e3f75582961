#include "device/acl/acl.h"

#include <dlfcn.h>

#include "core/status.h"
#include "device/loaded_library.h"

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
#define KVFLOW_FIND(name, signature) \
  found.name = reinterpret_cast<std::add_pointer_t<signature>>(dlsym(handle, #name));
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

}  // namespace

const Library& library() {
  static const Library loaded = load();
  return loaded;
}

bool in_use() {
  static LoadedLibrary acl(kName);
  return acl.is_loaded();
}

void check(int code, const char* doing) {
  if (code == kSuccess) return;
  const char* const text = library().aclGetRecentErrMsg();
  throw Failure(Code::kDevice, std::string(doing) + " failed with ACL error " + std::to_string(code) +
                                   (text && *text ? std::string(": ") + text : ""));
}

}  // namespace kvflow::acl
