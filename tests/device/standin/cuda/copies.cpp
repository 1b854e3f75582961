// Plain copies. The driver checks their addresses, and takes one that it does not know for the host's.
#include <algorithm>

#include "cuda.h"

namespace standin::cuda {
namespace {

// Gives the end, and shortens `nbytes` to its mapping.
End find_end(uint64_t address, size_t& nbytes, unsigned wanted) {
  const auto memory = allocation(address);
  if (!memory) {
    insist(!reservation_at(address).second, "copy of a range that is not mapped");
    return {nullptr, pointer(address), 0};
  }
  const size_t offset = pointer(address) - memory->address;
  if (memory->kind == Allocation::kMapped) nbytes = std::min(nbytes, memory->nbytes - offset);
  if (nbytes > memory->nbytes - offset) throw Failure{kInvalidValue, "copy beyond an allocation"};
  const unsigned allowed = *std::max_element(std::begin(memory->access), std::end(memory->access));
  if (memory->kind != Allocation::kPlain && allowed < wanted) throw Failure{kInvalidValue, "no access"};
  return {memory, memory->bytes + offset, 0};
}

std::vector<Copy> resolve(uint64_t dst, uint64_t src, size_t nbytes) {
  std::vector<Copy> copies;
  for (size_t done = 0; done < nbytes; done += copies.back().width) {
    size_t part = nbytes - done;
    const End to = find_end(dst + done, part, kReadWrite), from = find_end(src + done, part, kRead);
    copies.push_back({to, from, part, 1});
  }
  return copies;
}

void queue(Lock& lock, void* handle, std::vector<Copy> copies) {
  const auto pageable = [](const Copy& copy) { return !copy.dst.memory || !copy.src.memory; };
  const bool waits = std::any_of(copies.begin(), copies.end(), pageable);
  Task task = new_task(std::move(copies));
  for (const Copy& copy : task.copies) task.fails |= copy.src.memory && orphaned(*copy.src.memory);
  submit(handle, std::move(task));
  if (waits) state().changed.wait(lock, [stream = find_stream(handle)] { return stream->tasks.empty(); });
}

struct BatchAttributes {
  int source_order, src_hint[2], dst_hint[2];
  unsigned flags;
};

int copy_batch(uint64_t* dsts, uint64_t* srcs, size_t* sizes, size_t count, BatchAttributes* attributes,
               size_t* starts, size_t attribute_count, void* stream) {
  return context_call("cuMemcpyBatchAsync", [&](Lock& lock) {
    insist(reinterpret_cast<uintptr_t>(stream) > 1, "batch on the legacy stream");
    insist(count && attribute_count && attribute_count <= count && starts[0] == 0,
           "batch with no attributes");
    insist(attributes->source_order >= 1 && attributes->source_order <= 3, "batch with no source order");
    std::vector<Copy> copies;
    for (size_t i = count; i-- > 0;) {
      for (const Copy& copy : resolve(dsts[i], srcs[i], sizes[i])) copies.push_back(copy);
    }
    queue(lock, stream, std::move(copies));
  });
}

struct Side2D {
  size_t x, y;
  int type;
  uint64_t host, device, array;
  size_t pitch;

  uint64_t row(size_t number) const { return (type == 1 ? host : device) + (y + number) * pitch + x; }
};

struct Copy2D {
  Side2D src, dst;
  size_t width, height;
};

}  // namespace

// These two wait for no stream.
EXPORT int cuMemcpy(uint64_t dst, uint64_t src, size_t nbytes) {
  return unsafe_call(__func__, [&](Lock& lock) {
    const auto copies = resolve(dst, src, nbytes);
    lock.unlock();
    for (const Copy& copy : copies) copy.run();
  });
}

EXPORT int cuMemcpy2DUnaligned_v2(const Copy2D* what) {
  return unsafe_call("cuMemcpy2DUnaligned", [&](Lock&) {
    for (size_t row = 0; row < what->height; ++row) {
      for (const Copy& copy : resolve(what->dst.row(row), what->src.row(row), what->width)) copy.run();
    }
  });
}

EXPORT int cuMemcpyAsync(uint64_t dst, uint64_t src, size_t nbytes, void* stream) {
  return context_call(__func__, [&](Lock& lock) { queue(lock, stream, resolve(dst, src, nbytes)); });
}

// CUDA 13 dropped an argument.
EXPORT int cuMemcpyBatchAsync(uint64_t* dsts, uint64_t* srcs, size_t* sizes, size_t count,
                              BatchAttributes* attributes, size_t* starts, size_t attribute_count,
                              size_t* blamed, void* stream) {
  *blamed = SIZE_MAX;
  return copy_batch(dsts, srcs, sizes, count, attributes, starts, attribute_count, stream);
}

EXPORT int cuMemcpyBatchAsync_v2(uint64_t* dsts, uint64_t* srcs, size_t* sizes, size_t count,
                                 BatchAttributes* attributes, size_t* starts, size_t attribute_count,
                                 void* stream) {
  return copy_batch(dsts, srcs, sizes, count, attributes, starts, attribute_count, stream);
}

}  // namespace standin::cuda
