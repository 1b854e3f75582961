// Where a registration's tensors lie.
#pragma once

#include <atomic>
#include <cstdint>
#include <vector>

#include "core/wire.h"

namespace kvflow {

// Names a memfd well enough for another process on this host to map it.
struct SegmentName {
  uint64_t id = 0;  // 0 for ordinary memory.
  uint64_t address = 0;
  uint64_t nbytes = 0;
  int64_t fd = -1;
};

struct Tensor {
  uint64_t address = 0;
  // The bytes that it spans, from `address`. Negative strides make `low` negative.
  int64_t low = 0, high = 0;
  SegmentName segment;

  // Whether pointers can walk it without meeting null or wrapping round. An empty one may lie anywhere.
  bool addressable() const {
    const __int128 at = address;
    return low <= 0 && high >= 0 && (low == high || (at + low > 0 && at + high <= INT64_MAX));
  }
};

// Where memory lies. The default is ordinary host memory. Host memory that has a kind is pinned (page-locked)
// by that kind's runtime. The kind travels as its name, so no list of vendors has to agree between peers.
class Device {
 public:
  static constexpr int32_t kHost = -1;

  Device() = default;
  // `kind` is torch's name for the type of device, of at most eight bytes.
  Device(std::string_view kind, int32_t index) : index_(index) { kind.copy(kind_, sizeof kind_); }

  std::string_view kind() const { return {kind_, strnlen(kind_, sizeof kind_)}; }
  int32_t index() const { return index_; }
  bool on_host() const { return index_ < 0; }
  std::string name() const { return on_host() ? "cpu" : std::string(kind()) + ":" + std::to_string(index_); }

  bool operator==(const Device& other) const { return index_ == other.index_ && kind() == other.kind(); }
  bool operator<(const Device& other) const {
    return std::pair(kind(), index_) < std::pair(other.kind(), other.index_);
  }

 private:
  char kind_[8] = {};
  int32_t index_ = kHost;
};

// The address of each tensor, as one process sees it.
using Bases = std::vector<char*>;

struct Memory {
  Memory(uint64_t id, uint64_t blocks, std::vector<Tensor> tensors, Device device = {}, bool pinnable = true)
      : id(id), blocks(blocks), tensors(std::move(tensors)), device(device), pinnable(pinnable) {
    for (const Tensor& tensor : this->tensors) bases.push_back(reinterpret_cast<char*>(tensor.address));
  }

  uint64_t id;
  uint64_t blocks;
  std::vector<Tensor> tensors;
  Device device;
  // Whether the kernel can lend its pages to a NIC or to another process. See core/pinning.h.
  bool pinnable;
  Bases bases;
  // Whether any peer may have been given its descriptor, other than with a push.
  mutable std::atomic<bool> published{false};
};

// What a peer needs to read a grant's memory with no help from its owner.
struct MemoryDescriptor {
  uint64_t grant = 0;
  uint32_t slot = 0;
  std::shared_ptr<const Memory> memory;

  void encode(Buffer& out) const {
    out.put(grant)
        .put(slot)
        .put(memory->id)
        .put(memory->blocks)
        .put(memory->device)
        .put(uint8_t{memory->pinnable})
        .put_array(memory->tensors);
  }

  static MemoryDescriptor decode(Reader& in) {
    MemoryDescriptor descriptor{in.get<uint64_t>(), in.get<uint32_t>(), nullptr};
    const auto id = in.get<uint64_t>();
    const auto blocks = in.get<uint64_t>();
    const auto device = in.get<Device>();
    const bool pinnable = in.get<uint8_t>();
    auto tensors = in.get_array<Tensor>();
    for (const Tensor& tensor : tensors) {
      if (!tensor.addressable()) throw malformed("a tensor outside the address space");
    }
    descriptor.memory = std::make_shared<Memory>(id, blocks, std::move(tensors), device, pinnable);
    return descriptor;
  }

  // For an answer to a look-up or a claim.
  std::string encoded() const {
    memory->published = true;
    Buffer out;
    encode(out);
    return std::string(out.view());
  }

  static MemoryDescriptor parse(std::string_view bytes) {
    Reader in(bytes);
    return decode(in);
  }
};

}  // namespace kvflow
