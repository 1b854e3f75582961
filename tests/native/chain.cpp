// A chain of READs, played by hand, moves what its plans say and keeps within a NIC's limits.
#include "backends/rdma/chain.h"

#include <random>

#include "rig.h"

namespace kvflow::testing {
namespace {

std::mt19937 random(4);

struct Side {
  explicit Side(uint64_t nbytes) : bytes(4 * nbytes + 4), bases{bytes.data()} {
    const uint64_t longest = 1 + random() % 300, begin = reinterpret_cast<uint64_t>(bytes.data());
    for (uint64_t at = 0; plan.nbytes() < nbytes;) {
      const uint64_t run = std::min(1 + random() % longest, nbytes - plan.nbytes());
      plan.add(Span{at, run});
      keys.ranges.push_back({begin + at, begin + at + run});
      at += run + 1 + random() % 2;
    }
    // Two NICs, each with a key of its own for every range.
    for (uint32_t key = 0; key < 2 * keys.ranges.size(); ++key) keys.keys.push_back(key);
  }

  void check(uint64_t address, uint64_t nbytes, uint32_t key, size_t nic) const {
    const Keys::Range& range = keys.ranges.at(key - nic * keys.ranges.size());
    CHECK(range.begin <= address && address + nbytes <= range.end);
  }

  std::string gathered() const {
    std::string all(plan.nbytes(), 0);
    Cursor(plan, bases, 0).gather(all.data(), all.size());
    return all;
  }

  std::vector<char> bytes;
  Bases bases;
  Plan plan;
  Keys keys;
};

void play(Chain& chain) {
  uint64_t left = 1 + random() % 50000;
  Side src(left), dst(left);
  for (char& byte : src.bytes) byte = static_cast<char>(random());
  const Chain::Limits limits{1 + uint32_t(random() % 400), 1 + uint32_t(random() % 30), 1 + random() % 400};
  KeyedCursor from{Cursor(src.plan, src.bases, 0), &src.keys, 1},
      to{Cursor(dst.plan, dst.bases, 0), &dst.keys, 0};
  while (left > 0) {
    uint32_t count = chain.build(&from, &to, left, limits);
    CHECK(count <= limits.requests);
    for (const verbs::SendWr* request = chain.first(); request; request = request->next, --count) {
      CHECK((request->send_flags == verbs::kSignalled) == (count == 1) && request->wr_id == (count == 1));
      CHECK(request->num_sge <= static_cast<int>(limits.scatter));
      uint64_t at = request->remote_addr;
      for (const verbs::Sge* entry = request->sg_list; entry < request->sg_list + request->num_sge; ++entry) {
        dst.check(entry->addr, entry->length, entry->lkey, 0);
        std::memcpy(reinterpret_cast<void*>(entry->addr), reinterpret_cast<void*>(at), entry->length);
        at += entry->length;
      }
      src.check(request->remote_addr, at - request->remote_addr, request->rkey, 1);
      CHECK(at - request->remote_addr <= limits.read_nbytes);
    }
    CHECK(count == 0);
  }
  CHECK(src.gathered() == dst.gathered());
}

}  // namespace

void test_chain() {
  const auto chain = std::make_unique<Chain>();
  for (int round = 0; round < 100; ++round) play(*chain);
}

}  // namespace kvflow::testing
