// The Castagnoli checksum, as iSCSI and ext4 use it.
#pragma once

#include <cstdint>
#include <string_view>

namespace kvflow::store::disk {

// `crc` is the checksum of the bytes that came before these.
uint32_t crc32c(std::string_view bytes, uint32_t crc = 0);
// The same, without the processor's instruction.
uint32_t portable_crc32c(std::string_view bytes, uint32_t crc = 0);

// A part's share in the checksum of a whole that goes on for `nbytes_after`. The shares of all parts are
// combined by XOR, so they can be made in any order.
uint32_t crc32c_share(uint32_t crc, uint64_t nbytes_after);

}  // namespace kvflow::store::disk
