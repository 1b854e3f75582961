// Which NIC is nearest to some memory, and which of a peer's it should talk to.
#include "backends/rdma/rails.h"

#include "rig.h"

namespace kvflow::testing {

void test_rails() {
  CHECK(Rails::numa_distance(0, 0, 1, 1) < Rails::numa_distance(0, 0, 0, 1));
  CHECK(Rails::numa_distance(0, 0, 0, 1) < Rails::numa_distance(1, 0, 1, 1));
  CHECK(Rails::numa_distance(-1, 0, 1, -1) == 0);
  const auto roce = [](uint8_t subnet, uint8_t host) {
    PortAddress port;
    port.gid = {{0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff, 192, 0, subnet, host}};
    port.ethernet = 1;
    return port;
  };
  CHECK(roce(2, 1).affinity(roce(2, 200)) == roce(2, 1).affinity(roce(2, 1)));
  CHECK(roce(2, 1).affinity(roce(2, 200)) > roce(2, 1).affinity(roce(3, 1)));
  CHECK(roce(2, 1).affinity(PortAddress{}) < 0);
}

}  // namespace kvflow::testing
