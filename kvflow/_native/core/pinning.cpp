#include "core/pinning.h"

#include <sys/uio.h>
#include <unistd.h>

#include <unordered_set>

namespace kvflow {
namespace {

// A sample costs half a microsecond, and a call may bring thousands of small buffers. A driver's mapping lies
// in a vast range of its own, so one sample speaks for this much around it.
constexpr uint64_t kNeighbourhoodNbytes = 2 << 20;

}  // namespace

bool is_pinnable(const std::vector<Tensor>& tensors, Device device) {
  if (!device.on_host()) return false;
  std::unordered_set<uint64_t> sampled;
  std::vector<iovec> bytes;
  const auto sample = [&](uint64_t address) {
    if (sampled.insert(address / kNeighbourhoodNbytes).second)
      bytes.push_back({reinterpret_cast<void*>(address), 1});
  };
  for (const Tensor& tensor : tensors) {
    if (tensor.low < tensor.high)
      sample(tensor.address + tensor.low), sample(tensor.address + tensor.high - 1);
  }
  char unused[UIO_MAXIOV];
  for (size_t done = 0; done < bytes.size(); done += sizeof unused) {
    const iovec into{unused, std::min(bytes.size() - done, sizeof unused)};
    const ssize_t read = process_vm_readv(getpid(), &into, 1, &bytes[done], into.iov_len, 0);
    // Where the call is forbidden, go by who allocated the memory.
    if (read < 0 && errno != EFAULT) return device.kind().empty();
    if (read != static_cast<ssize_t>(into.iov_len)) return false;
  }
  return true;
}

}  // namespace kvflow
