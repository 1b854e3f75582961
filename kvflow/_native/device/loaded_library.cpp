#include "device/loaded_library.h"

#include <dlfcn.h>
#include <link.h>

namespace kvflow {
namespace {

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

bool LoadedLibrary::is_loaded() {
  if (present_) return true;
  const unsigned long long count = loads();
  if (count == absent_after_) return false;
  // The handle is kept, so the library stays.
  if (dlopen(name_, RTLD_LAZY | RTLD_NOLOAD)) return present_ = true;
  absent_after_ = count;
  return false;
}

}  // namespace kvflow
