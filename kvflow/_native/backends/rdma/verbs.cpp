#include "backends/rdma/verbs.h"

#include <dlfcn.h>

#include "core/status.h"

namespace kvflow::verbs {
namespace {

Library load() {
  void* const handle = dlopen("libibverbs.so.1", RTLD_NOW | RTLD_LOCAL);
  if (!handle) {
    throw Failure(Code::kDevice, std::string("libibverbs is missing (") + dlerror() +
                                     "); install rdma-core, which Debian calls ibverbs-providers");
  }
  const auto find = [&](const char* name) {
    if (void* const function = dlsym(handle, name)) return function;
    throw Failure(Code::kDevice, std::string("libibverbs lacks ") + name + "; install rdma-core 35 or later");
  };
  Library found;
#define KVFLOW_LOAD(name, signature) \
  found.name = reinterpret_cast<std::add_pointer_t<signature>>(find(#name));
  KVFLOW_VERBS(KVFLOW_LOAD)
  return found;
}

}  // namespace

const Library& library() {
  static const Library loaded = load();
  return loaded;
}

}  // namespace kvflow::verbs
