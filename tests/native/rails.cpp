// Which NIC is nearest to some memory, and which of a peer's it should talk to.
#include "backends/rdma/rails.h"

#include "rig.h"

namespace kvflow::testing {
namespace {

PortAddress roce(uint8_t subnet, uint8_t host, uint8_t prefix_nbits = 24) {
  PortAddress port;
  port.gid = {{0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff, 192, 0, subnet, host}};
  port.ethernet = 1;
  port.prefix_nbits = 96 + prefix_nbits;
  return port;
}

// The peer's ports, in the order in which port 1 would try them.
std::vector<size_t> order(const PortAddress& own, std::vector<Addresses> theirs) {
  std::vector<size_t> nics;
  for (const Path& path : likely_paths(1, {own}, {std::move(theirs)})) nics.push_back(path.their_nic);
  return nics;
}

void only_gids_of_one_type_reach_each_other() {
  PortAddress own = roce(2, 1), theirs = roce(2, 2);
  for (own.gid_type = 0; own.gid_type <= verbs::kRoceV2; ++own.gid_type) {
    for (theirs.gid_type = 0; theirs.gid_type <= verbs::kRoceV2; ++theirs.gid_type)
      CHECK((own.affinity(theirs) >= 0) == (own.gid_type == theirs.gid_type));
  }
}

void a_failed_path_is_tried_last_only_for_a_while() {
  const Paths paths{{roce(2, 1), roce(2, 2), 0}, {roce(2, 1), roce(2, 3), 1}};
  PathHistory history;
  for (const Seconds when : {10.0, 5000.0}) {
    history.failed(paths[0], when);
    CHECK((history.in_order(paths, when + PathHistory::kLifetime - 1) == Paths{paths[1], paths[0]}));
    CHECK(history.in_order(paths, when + PathHistory::kLifetime) == paths);
  }
}

}  // namespace

void test_rails() {
  a_failed_path_is_tried_last_only_for_a_while();
  only_gids_of_one_type_reach_each_other();
  CHECK(Rails::numa_distance(0, 0, 1, 1) < Rails::numa_distance(0, 0, 0, 1));
  CHECK(Rails::numa_distance(0, 0, 0, 1) < Rails::numa_distance(1, 0, 1, 1));
  CHECK(Rails::numa_distance(-1, 0, 1, -1) == 0);
  CHECK(roce(2, 1).affinity(roce(2, 200)) == roce(2, 1).affinity(roce(2, 1)));
  CHECK(roce(2, 1).affinity(roce(2, 200)) > roce(2, 1).affinity(roce(3, 1)));
  CHECK(roce(2, 1).affinity(PortAddress{}) < 0);
  // The interface's own mask decides. Within a wide subnet, near numbers are chance.
  CHECK((order(roce(2, 1, 26), {{roce(2, 2)}, {roce(2, 66)}}) == std::vector<size_t>{0, 1}));
  CHECK((order(roce(2, 1, 16), {{roce(2, 2)}, {roce(9, 2)}}) == std::vector<size_t>{1, 0}));
  CHECK((order(roce(2, 1), {{roce(2, 2)}, {}, {roce(2, 3)}}) == std::vector<size_t>{2, 0}));
}

}  // namespace kvflow::testing
