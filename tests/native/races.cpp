// Cancels and revokes at random moments, and touches the memory at once. The sanitizers see any late access.
#include <algorithm>
#include <random>

#include "rig.h"

namespace kvflow::testing {
namespace {

void race(const std::vector<std::string>& backends, int rounds, bool encrypted = false) {
  constexpr size_t kNbytes = 5 << 20;
  Node a(kNbytes), b(kNbytes);
  a.fill(1);
  link(a, b, backends, encrypted);
  const auto pattern = a.bytes;

  std::mt19937 random(1);
  int succeeded = 0, failed = 0;
  for (int round = 0; round < rounds; ++round) {
    const uint64_t nbytes = 1 + random() % (round % 4 ? kNbytes : kSmallNbytes);
    const bool pulling = random() % 2;
    Node& caller = pulling ? b : a;
    const Event transfer = pulling ? b.pull(a, nbytes) : a.push(b, nbytes);
    std::this_thread::sleep_for(std::chrono::microseconds(random() % 1000));
    const auto strike = random() % 4;
    if (strike == 0) caller.core.cancel(transfer.id);
    if (strike == 1) {
      CHECK(a.finish(a.core.revoke(a.grant.grant)).ok());
      std::fill(a.bytes.begin(), a.bytes.end(), 0);
    }
    if (strike == 2) CHECK(b.finish(b.core.revoke(b.grant.grant)).ok());
    const bool ok = caller.finish(transfer).ok();
    CHECK(ok || strike != 3);
    ++(ok ? succeeded : failed);
    if (strike != 2) CHECK(b.finish(b.core.revoke(b.grant.grant)).ok());
    if (ok) CHECK(std::equal(pattern.begin(), pattern.begin() + nbytes, b.bytes.begin()));
    std::fill(b.bytes.begin(), b.bytes.end(), 0);
    b.register_bytes();
    if (strike == 1) {
      std::copy(pattern.begin(), pattern.end(), a.bytes.begin());
      a.register_bytes();
    }
  }
  CHECK(succeeded > 0 && failed > 0);
}

}  // namespace

void test_races() {
  race({"tcp"}, 200);
  if (kHasOpenSsl) race({"tcp"}, 100, true);
  // qemu-user has no process_vm_readv, so there `local` carries only the frames.
  race({"local", "tcp"}, 60);
}

}  // namespace kvflow::testing
