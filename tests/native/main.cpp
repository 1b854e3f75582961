#include "rig.h"

int main() {
  using namespace kvflow::testing;
  test_disk();  // First, since it forks, and a sanitizer cannot follow once other threads exist.
  test_credit();
  test_cursor();
  test_numa();
  test_chain();
  test_rails();
  test_awkward_backend();
  test_send_queue();
  test_rotation();
  test_tls();
  test_races();
  test_pauses();
  test_second_runtime();
  CHECK(kvflow::Counted::alive() == 0);
  std::puts("passed");
}
