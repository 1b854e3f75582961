#include "device/cuda/copy_kernel.h"

#include <map>

#include "core/fd.h"
#include "device/cuda/driver.h"

namespace kvflow::cuda {
namespace {

constexpr char kPtx[] =
#include "device/cuda/kernel.ptx.inc"
    ;

// Each of a device's four streams may have a launch running, so the model loses at most eight SMs.
constexpr unsigned kMaxBlocks = 2;

}  // namespace

CopyKernel::CopyKernel(int index) {
  // Never unloaded, since that waits for the whole device.
  static auto& loaded = *new std::map<int, void*>;
  {
    std::lock_guard lock(process_mutex());
    if ((function_ = loaded[index])) return;
  }
  void* module = nullptr;
  check(library().cuModuleLoadData(&module, kPtx), "loading the copy kernel");
  check(library().cuModuleGetFunction(&function_, module, "kvflow_copy_tiles"), "loading the copy kernel");
  std::lock_guard lock(process_mutex());
  loaded[index] = function_;
}

void CopyKernel::launch(const Tile* tiles, unsigned count, void* stream) const {
  constexpr unsigned kBlockWarps = kBlockThreads / kWarpThreads;
  const unsigned blocks = std::min((count + kBlockWarps - 1) / kBlockWarps, kMaxBlocks);
  void* arguments[] = {&tiles, &count};
  check(library().cuLaunchKernel(function_, blocks, 1, 1, kBlockThreads, 1, 1, 0, stream, arguments, nullptr),
        "a copy");
}

}  // namespace kvflow::cuda
