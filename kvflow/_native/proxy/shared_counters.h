// Counters in memory that a proxy's processes share. Each process writes a row of its own, so what a dead
// process had counted can be taken away.
#pragma once

#include <cstddef>
#include <cstdint>

namespace kvflow::proxy {

class SharedCounters {
 public:
  SharedCounters() = default;
  SharedCounters(int64_t* memory, size_t rows, size_t columns, size_t row)
      : memory_(memory), own_(memory + row * columns), rows_(rows), columns_(columns) {}

  // Gives the total. Of two processes that add at once, at least one sees what both have added.
  int64_t add(size_t column, int64_t amount) {
    __atomic_fetch_add(own_ + column, amount, __ATOMIC_SEQ_CST);
    return total(column);
  }

  int64_t total(size_t column) const {
    int64_t sum = 0;
    for (size_t row = 0; row < rows_; ++row) {
      sum += __atomic_load_n(memory_ + row * columns_ + column, __ATOMIC_SEQ_CST);
    }
    return sum;
  }

 private:
  int64_t *memory_ = nullptr, *own_ = nullptr;
  size_t rows_ = 0, columns_ = 0;
};

}  // namespace kvflow::proxy
