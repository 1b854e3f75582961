#include "device/cuda/copy_kernel.h"

#include <map>

#include "core/fd.h"
#include "device/cuda/driver.h"

namespace kvflow::cuda {
namespace {

constexpr char kPtx[] =
#include "device/cuda/kernel.ptx.inc"
    ;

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

void CopyKernel::launch(const Tile* tiles, unsigned count, bool alone, void* stream) const {
  // It takes two SMs to fill the bus. With four streams, the model then loses at most five.
  const unsigned blocks = alone && count > kBlockThreads / kWarpThreads ? 2 : 1;
  void* arguments[] = {&tiles, &count};
  check(library().cuLaunchKernel(function_, blocks, 1, 1, kBlockThreads, 1, 1, 0, stream, arguments, nullptr),
        "a copy");
}

}  // namespace kvflow::cuda
