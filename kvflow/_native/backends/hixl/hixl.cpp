#include "backends/hixl/hixl.h"

#include <dlfcn.h>

#include "core/status.h"

namespace kvflow::hixl {
namespace {

Failure unavailable() {
  return Failure(Code::kDevice, std::string("it needs libcann_hixl.so (") + dlerror() +
                                    "); install CANN 9.1 or later, and source its set_env.sh");
}

Library load() {
  // HIXL looks for the string class among the process's global symbols.
  void* const strings = dlopen("libmetadef.so", RTLD_NOW | RTLD_GLOBAL);
  void* const handle = dlopen("libcann_hixl.so", RTLD_NOW | RTLD_LOCAL);
  if (!handle) throw unavailable();
  const auto find = [&](const char* symbol) {
    void* found = dlsym(handle, symbol);
    if (!found && strings) found = dlsym(strings, symbol);
    if (!found) throw unavailable();
    return found;
  };
  Library found;
#define KVFLOW_FIND(name, symbol, signature) \
  found.name = reinterpret_cast<decltype(found.name)>(find(symbol));
  KVFLOW_HIXL(KVFLOW_FIND)
  return found;
}

}  // namespace

const Library& library() {
  static const Library loaded = load();
  return loaded;
}

String::String(const std::string& text) { library().make_string(this, text.c_str()); }

bool String::operator<(const String& other) const { return library().is_less(this, other); }

}  // namespace kvflow::hixl
