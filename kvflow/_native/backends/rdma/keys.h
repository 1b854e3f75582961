// The keys of some registered memory, by address and by NIC.
#pragma once

#include "core/wire.h"

namespace kvflow {

struct Keys {
  struct Range {
    uint64_t begin, end;
  };

  std::vector<Range> ranges;   // In order, and never touching, so that any run of bytes lies in one.
  std::vector<uint32_t> keys;  // For each NIC in turn, one for each range.
  int32_t numa_node = -1;

  // `last` is where to look first. An address that no range holds gets some key, which the NIC refuses.
  uint32_t find(uint64_t address, size_t nic, size_t& last) const {
    if (address < ranges[last].begin || address >= ranges[last].end) {
      last = std::partition_point(ranges.begin(), ranges.end() - 1,
                                  [&](Range range) { return range.end <= address; }) -
             ranges.begin();
    }
    return keys[nic * ranges.size() + last];
  }

  void encode(Buffer& out) const { out.put_array(ranges).put_array(keys).put(numa_node); }

  static Keys decode(Reader& in, size_t nics) {
    Keys decoded{in.get_array<Range>(), in.get_array<uint32_t>(), in.get<int32_t>()};
    if (decoded.ranges.empty() || decoded.keys.size() != decoded.ranges.size() * nics) {
      throw malformed("keys that do not match its memory");
    }
    return decoded;
  }
};

}  // namespace kvflow
