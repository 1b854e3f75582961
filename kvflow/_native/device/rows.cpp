#include "device/rows.h"

namespace kvflow {
namespace {

// One end of a slice, as it is cut into rows.
class Side {
 public:
  Side(const End& end, uint64_t offset) : cursor_(end.cursor(offset)) {}

  // What is left of the current run.
  const Run& run(size_t limit) {
    if (run_.nbytes == 0) run_ = cursor_.next_in_tensor(limit);
    return run_;
  }
  size_t tensor() const { return cursor_.last_tensor(); }
  void take(size_t nbytes) { run_ = {run_.at + nbytes, run_.nbytes - nbytes}; }

  // How many more rows are known to follow at `next`, with no need to walk them.
  size_t rows_ahead(const char* next, size_t width, size_t pitch) const {
    if (run_.nbytes == 0) return cursor_.evenly_spaced(next, width, pitch);
    return pitch == width ? run_.nbytes / width : 0;
  }
  void skip_rows(size_t count, size_t width) { run_.nbytes ? take(count * width) : cursor_.skip_runs(count); }

 private:
  Cursor cursor_;
  Run run_{nullptr, 0};
};

// Adds a row, if it is evenly spaced with the others.
bool extend(Rows& rows, char* dst, char* src) {
  if (rows.height == 1) {
    if (dst < rows.dst + rows.width || src < rows.src + rows.width) return false;
    rows.dst_pitch = dst - rows.dst;
    rows.src_pitch = src - rows.src;
  }
  if (dst != rows.next_dst() || src != rows.next_src()) return false;
  return ++rows.height;
}

}  // namespace

void for_each_rows(const Slice& slice, size_t max_width, size_t max_height,
                   const std::function<void(const Rows&)>& visit) {
  Side dst(slice.move->dst, slice.offset), src(slice.move->src, slice.offset);
  std::optional<Rows> rows;
  std::pair<size_t, size_t> tensors;
  for (size_t left = slice.nbytes; left > 0;) {
    const Run to = dst.run(left), from = src.run(left);
    const size_t nbytes = std::min(to.nbytes, from.nbytes);
    dst.take(nbytes), src.take(nbytes);
    left -= nbytes;
    // Tensors that happen to be neighbours may be different allocations, which one copy cannot span.
    const std::pair these(dst.tensor(), src.tensor());
    const bool fits =
        rows && tensors == these && nbytes == rows->width && nbytes <= max_width && rows->height < max_height;
    if (!fits || !extend(*rows, to.at, from.at)) {
      if (rows) visit(*rows);
      rows = Rows{to.at, from.at, nbytes};
      tensors = these;
      continue;
    }
    // Resharding makes a row of each token, and walking them one by one would be slower than the device.
    const size_t ahead = std::min({dst.rows_ahead(rows->next_dst(), nbytes, rows->dst_pitch),
                                   src.rows_ahead(rows->next_src(), nbytes, rows->src_pitch), left / nbytes,
                                   max_height - rows->height});
    if (ahead == 0) continue;
    dst.skip_rows(ahead, nbytes), src.skip_rows(ahead, nbytes);
    rows->height += ahead;
    left -= ahead * nbytes;
  }
  visit(*rows);
}

}  // namespace kvflow
