#include "device/rows.h"

namespace kvflow {
namespace {

// Adds a row, if it is evenly spaced with the others.
bool extend(Rows& rows, char* dst, char* src) {
  if (rows.height == 1) {
    if (dst < rows.dst + rows.width || src < rows.src + rows.width) return false;
    rows.dst_pitch = dst - rows.dst;
    rows.src_pitch = src - rows.src;
  }
  if (dst != rows.dst + rows.height * rows.dst_pitch || src != rows.src + rows.height * rows.src_pitch)
    return false;
  return ++rows.height;
}

}  // namespace

void for_each_rows(const Slice& slice, size_t max_width, size_t max_height,
                   const std::function<void(const Rows&)>& visit) {
  Cursor dst = slice.move->dst.cursor(slice.offset), src = slice.move->src.cursor(slice.offset);
  std::optional<Rows> rows;
  std::pair<size_t, size_t> tensors;
  Run to{nullptr, 0}, from{nullptr, 0};
  for (size_t left = slice.nbytes; left > 0;) {
    if (to.nbytes == 0) to = dst.next_in_tensor(left);
    if (from.nbytes == 0) from = src.next_in_tensor(left);
    const size_t nbytes = std::min(to.nbytes, from.nbytes);
    // Tensors that happen to be neighbours may be different allocations, which one copy cannot span.
    const std::pair these(dst.last_tensor(), src.last_tensor());
    const bool fits =
        rows && tensors == these && nbytes == rows->width && nbytes <= max_width && rows->height < max_height;
    if (!fits || !extend(*rows, to.at, from.at)) {
      if (rows) visit(*rows);
      rows = Rows{to.at, from.at, nbytes};
      tensors = these;
    }
    to = {to.at + nbytes, to.nbytes - nbytes};
    from = {from.at + nbytes, from.nbytes - nbytes};
    left -= nbytes;
  }
  visit(*rows);
}

}  // namespace kvflow
