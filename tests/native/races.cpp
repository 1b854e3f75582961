// Cancels and revokes at random moments, and touches the memory at once. The sanitizers see any late access.
#include <algorithm>
#include <random>

#include "rig.h"

namespace kvflow::testing {

void test_races() {
  constexpr size_t kNbytes = 5 << 20;
  Node a(kNbytes), b(kNbytes);
  a.fill(1);
  SocketPair control, lanes[2];
  a.link =
      wire_link(a.core, kDialer, control.near.get(), {lanes[0].near.get(), lanes[1].near.get()}, nullptr);
  b.link = wire_link(b.core, kListener, control.far.get(), {lanes[0].far.get(), lanes[1].far.get()}, nullptr);
  const auto pattern = a.bytes;

  std::mt19937 random(1);
  int succeeded = 0, failed = 0;
  for (int round = 0; round < 200; ++round) {
    const uint64_t nbytes = 1 + random() % (round % 4 ? kNbytes : kSmallNbytes);
    const bool pulling = random() % 2;
    Node& caller = pulling ? b : a;
    const Event transfer = pulling ? b.pull(a, nbytes) : a.push(b, nbytes);
    std::this_thread::sleep_for(std::chrono::microseconds(random() % 1000));
    const auto blow = random() % 4;
    if (blow == 0) caller.core.cancel(transfer.id);
    if (blow == 1) {
      CHECK(a.finish(a.core.revoke(a.grant.grant)).ok());
      std::fill(a.bytes.begin(), a.bytes.end(), 0);
    }
    if (blow == 2) CHECK(b.finish(b.core.revoke(b.grant.grant)).ok());
    const bool ok = caller.finish(transfer).ok();
    CHECK(ok || blow != 3);
    ++(ok ? succeeded : failed);
    // A failed push may land until the destination is unregistered.
    if (blow != 2) CHECK(b.finish(b.core.revoke(b.grant.grant)).ok());
    if (ok) CHECK(std::equal(pattern.begin(), pattern.begin() + nbytes, b.bytes.begin()));
    std::fill(b.bytes.begin(), b.bytes.end(), 0);
    b.register_bytes();
    if (blow == 1) {
      std::copy(pattern.begin(), pattern.end(), a.bytes.begin());
      a.register_bytes();
    }
  }
  CHECK(succeeded > 0 && failed > 0);
}

}  // namespace kvflow::testing
