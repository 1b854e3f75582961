// The CPU time that turns plans into RDMA work requests. No device is involved.
// Arguments: blocks in the pool, blocks moved, then each tensor's bytes in a block. Prints nanoseconds a
// piece.
#include <numeric>
#include <random>

#include "backends/rdma/chain.h"
#include "core/clock.h"

using namespace kvflow;

int main(int count, char** arguments) {
  const uint32_t blocks = std::stoul(arguments[1]), moved = std::stoul(arguments[2]);
  std::vector<Piece> pieces;
  Bases bases;
  Keys keys;
  // Each tensor has a registration of its own, the harder case. No byte of them is touched.
  for (uint64_t address = 1 << 20; pieces.size() + 3 < static_cast<size_t>(count);) {
    const int64_t nbytes = std::stol(arguments[3 + pieces.size()]);
    pieces.push_back({static_cast<uint32_t>(pieces.size()), 0, 0, nbytes, nbytes, 0, {}});
    bases.push_back(reinterpret_cast<char*>(address));
    keys.ranges.push_back({address, address + nbytes * blocks});
    keys.keys.push_back(static_cast<uint32_t>(keys.keys.size()));
    address += nbytes * blocks + 4096;
  }
  const auto pattern = std::make_shared<Pattern>(pieces, 1);
  const auto chain = std::make_unique<Chain>();
  std::vector<uint32_t> ids(blocks);
  std::iota(ids.begin(), ids.end(), 0);
  std::mt19937 random(0);
  std::vector<double> times;
  for (int round = 0; round < 201; ++round) {
    Plan plans[2];
    for (Plan& plan : plans) {
      std::shuffle(ids.begin(), ids.end(), random);
      plan.add(pattern, {ids.begin(), ids.begin() + moved});
    }
    const Seconds start = now();
    for (uint64_t offset = 0; offset < plans[0].nbytes(); offset += 1 << 20) {
      KeyedCursor src{Cursor(plans[0], bases, offset), &keys, 0},
          dst{Cursor(plans[1], bases, offset), &keys, 0};
      uint64_t left = std::min<uint64_t>(1 << 20, plans[0].nbytes() - offset);
      while (left > 0) chain->build(&src, &dst, left, {Chain::kMaxRequests, 30, 1 << 30});
    }
    times.push_back((now() - start) * 1e9 / pieces.size() / moved);
  }
  std::sort(times.begin(), times.end());
  std::printf("%f\n", times[times.size() / 2]);
}
