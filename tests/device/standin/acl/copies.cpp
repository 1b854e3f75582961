// Plain copies, and the rules on which memory a device may copy.
#include "acl.h"

namespace standin {
namespace {

End find_end(const void* address, size_t pitch, size_t width, size_t height) {
  auto* at = static_cast<char*>(const_cast<void*>(address));
  auto memory = allocation_at(Vendor::kAcl, at);
  if (!memory) return {nullptr, at, pitch};
  size_t offset = at - memory->address;
  insist(offset + (height - 1) * pitch + width <= memory->nbytes, "copy beyond an allocation");
  if (memory->unfinished_reads) violate("copy under a READ that has not completed");
  return {memory, memory->bytes + offset, pitch};
}

}  // namespace

Copy resolve(void* dst, size_t dst_pitch, const void* src, size_t src_pitch, size_t width, size_t height) {
  int device = current_device();
  insist(dst && src && width && height, "copy of nothing");
  insist(width <= dst_pitch && width <= src_pitch, "copy wider than its pitch or destination");
  Copy copy{find_end(dst, dst_pitch, width, height), find_end(src, src_pitch, width, height), width, height};
  bool with_host = copy.dst.device() == kHost || copy.src.device() == kHost;
  for (auto* end : {&copy.dst, &copy.src}) {
    if (end->device() == kHost || end->device() == device) continue;
    insist(!with_host || end->memory->kind != Allocation::kImported,
           "host copy of memory imported from another device");
    insist(!with_host, "memory of another context", kWrongContext);
    insist(state().reaches[device][end->device()], "copy between devices without peer access");
  }
  return copy;
}

Copy resolve_flat(void* dst, size_t dst_nbytes, const void* src, size_t nbytes) {
  return resolve(dst, dst_nbytes, src, nbytes, nbytes, 1);
}

// Synchronous copies wait for no stream and ignore their kind.
EXPORT int aclrtMemcpy(void* dst, size_t dst_nbytes, const void* src, size_t nbytes, int) {
  return call(__func__, [&](Lock& lock) {
    Copy copy = resolve_flat(dst, dst_nbytes, src, nbytes);
    lock.unlock();
    copy.run();
  });
}

EXPORT int aclrtMemcpy2d(void* dst, size_t dst_pitch, const void* src, size_t src_pitch, size_t width,
                         size_t height, int) {
  return call(__func__, [&](Lock&) { resolve(dst, dst_pitch, src, src_pitch, width, height).run(); });
}

EXPORT int aclrtMemcpyAsync(void* dst, size_t dst_nbytes, const void* src, size_t nbytes, int kind,
                            void* stream) {
  return call(__func__,
              [&](Lock& lock) { submit(lock, stream, resolve_flat(dst, dst_nbytes, src, nbytes), kind); });
}

}  // namespace standin
