// Finding a call by its name and version, and the names of errors. These work before the driver is started.
#include <dlfcn.h>

#include "cuda.h"

namespace standin::cuda {
namespace {

// From that version on, the name means the symbol that ends in _v2. An older one is not here.
const std::map<std::string, int> kSecondVersions{
    {"cuCtxPushCurrent", 4000},    {"cuCtxPopCurrent", 4000},      {"cuStreamDestroy", 4000},
    {"cuEventDestroy", 4000},      {"cuMemGetAddressRange", 3020}, {"cuMemHostRegister", 6050},
    {"cuIpcOpenMemHandle", 11000}, {"cuMemcpyBatchAsync", 13000}};

const std::map<int, const char*> kErrorNames{{kInvalidValue, "CUDA_ERROR_INVALID_VALUE"},
                                             {kOutOfMemory, "CUDA_ERROR_OUT_OF_MEMORY"},
                                             {kNotInitialised, "CUDA_ERROR_NOT_INITIALIZED"},
                                             {kNoDevice, "CUDA_ERROR_NO_DEVICE"},
                                             {kInvalidDevice, "CUDA_ERROR_INVALID_DEVICE"},
                                             {kNoPeerAccess, "CUDA_ERROR_PEER_ACCESS_UNSUPPORTED"},
                                             {kNoJit, "CUDA_ERROR_JIT_COMPILER_NOT_FOUND"},
                                             {kInvalidHandle, "CUDA_ERROR_INVALID_HANDLE"},
                                             {kNotFound, "CUDA_ERROR_NOT_FOUND"},
                                             {kIllegalAddress, "CUDA_ERROR_ILLEGAL_ADDRESS"},
                                             {kUnknown, "CUDA_ERROR_UNKNOWN"}};

int driver_version() {
  const int64_t given = state().settings["driver_version"];
  return given ? given : 13000;
}

}  // namespace

EXPORT int cuGetProcAddress_v2(const char* name, void** found, int version, uint64_t flags, int* status) {
  return call("cuGetProcAddress", [&](Lock&) {
    if (version > driver_version()) throw Failure{kInvalidValue, "newer than the driver"};
    insist(flags <= 1, "stream 0 must be the legacy default stream", kInvalidValue);
    const auto second = kSecondVersions.find(name);
    const bool renamed = second != kSecondVersions.end() && version >= second->second;
    Dl_info self{};
    dladdr(&kErrorNames, &self);
    void* const library = dlopen(self.dli_fname, RTLD_NOW | RTLD_NOLOAD);
    *found = dlsym(library, (std::string(name) + (renamed ? "_v2" : "")).c_str());
    if (status) *status = !*found;
  });
}

EXPORT int cuGetErrorName(int code, const char** name) {
  const auto found = kErrorNames.find(code);
  *name = found == kErrorNames.end() ? nullptr : found->second;
  return *name ? 0 : kInvalidValue;
}

EXPORT int cuGetErrorString(int code, const char** text) {
  const int unknown = cuGetErrorName(code, text);
  if (!unknown) *text = "the stand-in's";
  return unknown;
}

}  // namespace standin::cuda
