#include "device/cuda/driver.h"

#include <dlfcn.h>

#include "core/status.h"
#include "device/loaded_library.h"

namespace kvflow::cuda {
namespace {

constexpr const char* kName = "libcuda.so.1";

Library load() {
  void* const handle = dlopen(kName, RTLD_NOW | RTLD_LOCAL);
  if (!handle) {
    throw Failure(Code::kDevice, std::string("GPU memory needs libcuda.so.1 (") + dlerror() +
                                     "); install NVIDIA's driver, or give this container the GPU");
  }
  const auto get = reinterpret_cast<GetProcAddress*>(dlsym(handle, "cuGetProcAddress_v2"));
  const auto find = [get](const char* name) {
    void* found = nullptr;
    if (get && get(name, &found, kVersion, kLegacyDefaultStream, nullptr) == kSuccess && found) return found;
    throw Failure(Code::kDevice, std::string("libcuda.so.1 lacks ") + name +
                                     " as of CUDA 12; install NVIDIA's driver 525 or later");
  };
#define KVFLOW_FIND(name, signature) reinterpret_cast<std::add_pointer_t<signature>>(find(#name)),
  return {KVFLOW_CUDA(KVFLOW_FIND)};
}

}  // namespace

const Library& library() {
  static const Library loaded = load();
  return loaded;
}

bool in_use() {
  static LoadedLibrary driver(kName);
  return driver.is_loaded();
}

void check(int code, const char* doing) {
  if (code == kSuccess) return;
  const char *name = nullptr, *text = nullptr;
  std::string message = std::string(doing) + " failed with CUDA error " + std::to_string(code);
  if (library().cuGetErrorName(code, &name) == kSuccess &&
      library().cuGetErrorString(code, &text) == kSuccess)
    message = message + " (" + name + "): " + text;
  throw Failure(Code::kDevice, message);
}

}  // namespace kvflow::cuda
