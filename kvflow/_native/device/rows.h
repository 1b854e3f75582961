// Cuts a slice into as few sets of evenly spaced rows as it can: 2D copies, or a kernel's tiles.
#pragma once

#include "core/mover.h"

namespace kvflow {

// Rows of one width, evenly spaced on both sides, within one tensor on each.
struct Rows {
  char *dst, *src;
  size_t width, height = 1;
  size_t dst_pitch = 0, src_pitch = 0;

  // Where one more row would lie.
  char* next_dst() const { return dst + height * dst_pitch; }
  char* next_src() const { return src + height * src_pitch; }
};

// A run that is wider than `max_width` comes as a single row.
void for_each_rows(const Slice& slice, size_t max_width, size_t max_height,
                   const std::function<void(const Rows&)>& visit);

}  // namespace kvflow
