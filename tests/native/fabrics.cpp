// Two cores on a fake InfiniBand fabric: rails, partitions, routers, and ports that change under a link.
#include "backends/rdma/backend.h"
#include "fake_verbs.h"

namespace kvflow::testing {
namespace {

using Options = std::map<std::string, std::string>;

const verbs::Library* library;
const BackendType kFakeRdma{"fake-rdma", "rdma", 0, [](const Backend::Context& context) {
                              return open_rdma_backend(context, *library);
                            }};

// Ports whose names begin with "r" are the reader's, and those with "s" the source's.
struct Rig {
  explicit Rig(const std::vector<FakePort>& ports, Options options = {})
      : fake(ports), nbytes((ports.size() + 1) / 2 << 20) {
    library = &fake.lib;
    source.fill(7);
    for (const auto& [node, letter] : {std::pair(&reader, 'r'), std::pair(&source, 's')}) {
      options["devices"].clear();
      for (const FakePort& port : ports) options["devices"] += port.name[0] == letter ? port.name + "\n" : "";
      CHECK(node->finish(node->core.open_backend("fake-rdma", options)).ok());
    }
  }

  Status connect() {
    link_opened(reader, source, {"fake-rdma"});
    return reader.finish(reader.core.ready(reader.link));
  }

  void disconnect() { CHECK(reader.finish(reader.core.unlink(reader.link, kTimeout)).ok()); }

  // Pulls everything, and gives how many of the reader's ports carried some.
  int pull() {
    const auto before = reader.core.stats();
    std::fill(reader.bytes.begin(), reader.bytes.end(), 0);
    CHECK(reader.finish(reader.pull(source, nbytes)).ok() && reader.bytes == source.bytes);
    int ports = 0;
    for (const auto& [name, count] : reader.core.stats())
      ports += !name.find("rdma_nbytes") && count > before.at(name);
    return ports;
  }

  // The reader's, summed over its ports.
  uint64_t counted(const std::string& what) {
    uint64_t sum = 0;
    for (const auto& [name, count] : reader.core.stats()) sum += name.find("rdma_" + what) ? 0 : count;
    return sum;
  }

  void wait_for_queue_pairs(uint64_t count) {
    until([&] { return counted("queue_pairs") == count; });
  }

  void bring_up(const std::string& name, int event = verbs::kPortUp) {
    fake.change(name, event, [](FakePort& port) { port.up = true; });
  }

  // Carries READs until the cores have stopped.
  struct Wire {
    explicit Wire(FakeVerbs& fake)
        : thread([this, &fake] {
            while (running)
              fake.step() ? void() : std::this_thread::sleep_for(std::chrono::microseconds(200));
          }) {}
    ~Wire() { running = false, thread.join(); }

    std::atomic<bool> running{true};
    std::thread thread;
  };

  FakeVerbs fake;
  Wire wire{fake};
  const size_t nbytes;  // A slice for each rail.
  Node reader{nbytes}, source{nbytes};
};

FakePort port(char host, int number, int rail) {
  FakePort made{host + std::to_string(number), rail};
  made.lid = host == 'r' ? 1 : 2;  // Each rail has a subnet manager of its own, so LIDs repeat.
  return made;
}

// The source's ports come second. Its port `n` is on rail `n + shift`.
std::vector<FakePort> rails(int count, int shift = 0) {
  std::vector<FakePort> ports;
  for (int n = 0; n < count; ++n) ports.push_back(port('r', n, n));
  for (int n = 0; n < count; ++n) ports.push_back(port('s', n, (n + shift) % count));
  return ports;
}

bool says(const Status& status, const char* text) {
  return status.code == Code::kDevice && status.text.find(text) != std::string::npos;
}

void a_port_that_is_down_does_not_shift_the_others() {
  auto ports = rails(8);
  ports[8 + 2].up = false;
  Rig rig(ports);
  CHECK(rig.connect().ok());
  rig.wait_for_queue_pairs(14);
  CHECK(rig.counted("detours") == 0 && rig.pull() == 7);
}

void crossed_rails_are_found_and_remembered() {
  auto ports = rails(8, 3);
  ports[8 + 2].up = false;
  // No wrong path ever fails by itself here, as on a card with a long retry timeout.
  Rig rig(ports);
  const Seconds started = now();
  CHECK(rig.connect().ok());
  rig.wait_for_queue_pairs(14);
  CHECK(now() - started < 10 && rig.counted("detours") == 7 && rig.pull() == 7);
  // Both ends read on 7 rails. Nothing is left of the searches, at either end.
  until([&] { return rig.fake.queue_pairs() == 4 * 14; });
  rig.disconnect();
  CHECK(rig.connect().ok());
  rig.wait_for_queue_pairs(14);
  CHECK(rig.counted("detours") == 7 && rig.pull() == 7);
}

void a_late_port_joins_a_link(const std::string& late) {
  auto ports = rails(2);
  for (FakePort& port : ports) port.up = port.name != late;
  Rig rig(ports);
  CHECK(rig.connect().ok() && rig.pull() == 1 && rig.fake.registrations(late) == 0);
  rig.bring_up(late);
  rig.wait_for_queue_pairs(4);
  CHECK(rig.pull() == 2 && rig.fake.registrations(late) == 1 && rig.counted("connections") == 4);
}

void a_late_port_takes_over_from_the_one_that_stood_in() {
  std::vector ports{port('r', 0, 0), port('s', 0, 0), port('s', 1, 0)};
  ports[1].up = false;
  ports[2].lid = 3;
  Rig rig(ports);
  CHECK(rig.connect().ok());
  rig.wait_for_queue_pairs(2);
  rig.bring_up("s0");
  until([&] { return rig.counted("connections") == 4; });
  rig.fake.change("s1", 0, [](FakePort& port) { port.up = false; });
  CHECK(rig.pull() == 1 && rig.counted("connections") == 4);
}

void a_call_finds_a_port_whose_event_was_lost(const std::string& late) {
  auto ports = rails(1);
  for (FakePort& port : ports) port.up = port.name != late;
  Rig rig(ports, {{"required", ""}});
  CHECK(says(rig.connect(), late == "r0" ? "port r0:1 is down" : "the peer's ports are down"));
  rig.bring_up(late, 0);
  CHECK(rig.pull() == 1);
}

void a_late_port_that_cannot_register_the_memory_stays_out() {
  auto ports = rails(2);
  ports[1].up = false;
  ports[1].max_region_nbytes = 4096;
  Rig rig(ports);
  CHECK(rig.connect().ok() && rig.pull() == 1);
  rig.bring_up("r1");
  // One refresh runs at a time, so the reader has looked at that port once it has seen this.
  rig.fake.change("r0", verbs::kPkeyChanged, [](FakePort& port) { port.pkeys.push_back(0x8001); });
  until([&] { return rig.counted("addresses r0") == 2; });
  CHECK(rig.counted("addresses r1") == 0 && rig.pull() == 1);
}

void a_search_that_failed_is_repeated_on_two_paths_until_an_address_changes() {
  constexpr int kPaths = 8;
  std::vector ports{port('r', 0, 0)};
  for (int n = 0; n < kPaths; ++n) ports.emplace_back(port('s', n, 0)).finds_routes = false;
  Rig rig(ports);
  // Every search dials s0, so this stays level while each dials just one other, however many there are.
  const auto surplus = [&] {
    int sum = 0;
    for (const auto& [name, count] : rig.fake.dialed())
      sum += name == "s0" ? -count : name == "r0" ? 0 : count;
    return sum;
  };
  CHECK(says(rig.connect(), "finding a route"));
  while (rig.fake.dialed()["s0"] < kPaths)
    CHECK(says(rig.reader.finish(rig.reader.pull(rig.source, rig.nbytes)), "finding a route"));
  until([&] { return surplus() == kPaths - 2; });
  for (int n = 1; n < kPaths; ++n) CHECK(rig.fake.dialed()["s" + std::to_string(n)] >= 2);
  rig.fake.change("s3", verbs::kLidChanged, [](FakePort& port) { port.lid = 9; });
  until([&] { return surplus() >= kPaths; });
}

void the_head_start_begins_when_the_queue_pair_is_made() {
  Rig rig({port('r', 0, 0), port('s', 0, 1), port('s', 1, 0)});
  rig.fake.busy_until = now() + 1;
  // Only the second path works. A slow machine can make its dial later, but never earlier.
  CHECK(rig.connect().ok() && now() >= rig.fake.busy_until + 0.5 && rig.counted("detours") == 1);
}

void keys_are_kept_until_the_peers_addresses_change() {
  std::vector ports{port('r', 0, 0), port('s', 0, 0), port('s', 1, 1)};
  ports[2].finds_routes = false;
  Rig rig(ports);
  CHECK(rig.connect().ok() && rig.pull() == 1);
  // Two dials are s0's, and the rest s1's. The source tells its addresses before each new search.
  const int dials = std::max(rig.fake.dialed()["r0"], 3);
  until([&] { return rig.fake.dialed()["r0"] > dials; });
  CHECK(rig.pull() == 1 && rig.counted("key_fetches") == 1);
  rig.fake.change("s0", verbs::kLidChanged, [](FakePort& port) { port.lid = 9; });
  until([&] { return rig.counted("connections") == 4; });
  CHECK(rig.pull() == 1 && rig.counted("key_fetches") == 2);
}

void a_port_that_cannot_register_warns_once_and_backs_off() {
  auto ports = rails(2);
  ports[1].up = ports[1].pins_memory = false;
  Rig rig(ports);
  CHECK(rig.connect().ok() && rig.pull() == 1);
  const int before = rig.fake.registrations_begun;
  const auto tries = [&] { return rig.fake.registrations_begun - before; };
  uint64_t addresses = 1;
  const auto refresh = [&] {
    addresses = 3 - addresses;
    rig.fake.change("r0", verbs::kPkeyChanged, [&](FakePort& port) { port.pkeys.resize(addresses, 0x8001); });
    until([&] { return rig.counted("addresses r0") == addresses; });
  };
  const Seconds started = now();
  rig.bring_up("r1");
  until([&] { return refresh(), tries() >= 2; });
  const int tried = tries();
  CHECK(tried <= 1 + now() - started);  // No backoff is under a second.
  rig.fake.change("r1", 0, [](FakePort& port) { port.pins_memory = true; });
  until([&] { return refresh(), rig.counted("queue_pairs") == 4; });
  CHECK(rig.pull() == 2 && rig.reader.warnings.size() == 1);
  CHECK(says(rig.reader.warnings[0], "port r1:1 is up, but stays unused: registering"));
}

void memory_that_is_granted_while_a_port_joins_takes_it_only_if_it_works(bool works) {
  auto ports = rails(2);
  ports[1].up = false;
  ports[1].pins_memory = works;
  Rig rig(ports);
  CHECK(rig.connect().ok() && rig.pull() == 1);
  const int before = rig.fake.registrations_begun;
  rig.fake.registrations_block = true;
  rig.bring_up("r1");
  until([&] { return rig.fake.registrations_begun > before; });
  rig.reader.register_bytes();
  CHECK(rig.counted("registrations") == 2);
  rig.fake.registrations_block = false;
  rig.wait_for_queue_pairs(works ? 4 : 2);
  // One that failed would have failed the pull, or been made again for it.
  CHECK(rig.pull() == (works ? 2 : 1) && rig.counted("registrations") == 2);
  CHECK(rig.fake.registrations("r1") == (works ? 2 : 0));
}

void a_port_that_gets_the_given_gid_late_joins() {
  auto ports = rails(2);
  for (FakePort& port : ports) {
    port.subnet = 1;
    port.floating_lid = port.name == "r1" ? 0 : 0x4000 + port.lid;  // GID 1 holds it.
  }
  Rig rig(ports, {{"gid_index", "1 "}});
  const auto open = [](const char* gid_index) {
    Node node(1);
    return node.finish(node.core.open_backend("fake-rdma", {{"gid_index", gid_index}}));
  };
  CHECK(open("1 ").ok() && says(open("2 "), "r0:1 has no GID 2") && says(open("1 r1"), "r1:1 has no GID 1"));
  CHECK(rig.connect().ok() && rig.pull() == 1);
  rig.fake.change("r1", verbs::kGidChanged, [](FakePort& port) { port.floating_lid = 0x4001; });
  rig.wait_for_queue_pairs(4);
  CHECK(rig.pull() == 2);
}

void an_end_with_no_address_is_linked_over_rdma_only_if_either_requires_it() {
  auto ports = rails(1);
  ports[0].up = false;
  Rig rig(ports);
  Node down{1}, up{1};
  CHECK(down.finish(down.core.open_backend("fake-rdma", {{"devices", "r0"}, {"required", ""}})).ok());
  CHECK(up.finish(up.core.open_backend("fake-rdma", {{"devices", "s0"}, {"required", ""}})).ok());
  const auto covered = [](Node& one, Node& other) {
    const auto near = one.core.endpoint("fake-rdma"), far = other.core.endpoint("fake-rdma");
    const auto coverage = near->probe(Reader(far->conn_info()));
    CHECK(far->probe(Reader(near->conn_info())) == coverage);
    return coverage != Endpoint::Coverage::kNone;
  };
  CHECK(!covered(rig.reader, rig.source) && covered(down, rig.source) && covered(rig.reader, up));
  rig.bring_up("r0");
  until([&] { return rig.counted("addresses") == 1; });
  CHECK(rig.connect().ok() && rig.pull() == 1);
}

void a_new_lid_is_followed() {
  Rig rig(rails(1));
  CHECK(rig.connect().ok());
  rig.wait_for_queue_pairs(2);
  rig.fake.change("s0", verbs::kLidChanged, [](FakePort& port) { port.lid = 9; });
  until([&] { return rig.counted("connections") == 4; });
  CHECK(rig.pull() == 1);
}

void a_path_that_loses_large_reads_gives_way_to_another() {
  std::vector ports{port('r', 0, 0), port('s', 0, 0), port('s', 1, 0)};
  ports[1].largest_passing = 0;
  ports[2].lid = 3;
  Rig rig(ports);
  CHECK(rig.connect().ok());
  // The first call may end while the rail backs off.
  const Status first = rig.reader.finish(rig.reader.pull(rig.source, rig.nbytes));
  CHECK((first.ok() || says(first, "compare the MTUs")) && rig.pull() == 1);
}

Status connect_in_partitions(std::vector<uint16_t> readers, std::vector<uint16_t> sources,
                             Options options = {}) {
  auto ports = rails(1);
  ports[0].pkeys = std::move(readers);
  ports[1].pkeys = std::move(sources);
  Rig rig(ports, std::move(options));
  const Status status = rig.connect();
  CHECK(!status.ok() || (rig.pull() == 1 && rig.counted("detours") == 0));
  return status;
}

void the_ends_agree_on_a_partition() {
  // As in a cloud: everyone is a limited member of the default partition, and a full one of the tenant's.
  CHECK(connect_in_partitions({0x7fff, 0x8005}, {0x7fff, 0, 0x8009, 0x8005}).ok());
  CHECK(connect_in_partitions({0x8001, 0x0005}, {0x8002, 0x8005}).ok());
  CHECK(says(connect_in_partitions({0x7fff, 0x8001}, {0x7fff, 0x8002}), "share no partition"));
  CHECK(says(connect_in_partitions({0xffff, 0x8001}, {0xffff, 0x8002}, {{"pkey_index", "1"}}),
             "share no partition"));
}

Status connect_in_subnets(uint8_t readers, uint8_t sources, bool routers) {
  auto ports = rails(1);
  ports[0].subnet = readers;
  ports[1].subnet = sources;
  for (FakePort& port : ports) port.floating_lid = routers ? 0x4000 + port.lid : 0;
  Rig rig(ports);
  const Status status = rig.connect();
  CHECK(!status.ok() || rig.pull() == 1);
  return status;
}

void routers_are_used_only_between_subnets() {
  CHECK(connect_in_subnets(1, 2, true).ok() && connect_in_subnets(1, 1, true).ok());
  CHECK(says(connect_in_subnets(1, 2, false), "does not answer"));
}

void the_option_sets_the_number_of_queue_pairs() {
  Rig rig(rails(1), {{"queue_pairs", "5"}});
  CHECK(rig.connect().ok());
  rig.wait_for_queue_pairs(5);
  CHECK(rig.pull() == 1 && rig.counted("connections") == 5);
}

void rdma_is_refused_where_a_fork_could_spoil_it() {
  FakeVerbs fake(rails(1));
  library = &fake.lib;
  const auto open = [](Node node) { return node.finish(node.core.open_backend("fake-rdma", {})); };
  fake.fork_error = EINVAL;
  CHECK(open(Node(1)).ok());  // This kernel needs no guard.
  fake.fork_state = verbs::kForkUnsafe;
  CHECK(says(open(Node(1)), "RDMAV_FORK_SAFE=1"));
  fake.fork_error = 0;
  CHECK(open(Node(1)).ok());
}

}  // namespace

void test_fabrics() {
  a_port_that_is_down_does_not_shift_the_others();
  crossed_rails_are_found_and_remembered();
  for (const char* late : {"r1", "s1"}) a_late_port_joins_a_link(late);
  a_late_port_takes_over_from_the_one_that_stood_in();
  for (const char* late : {"r0", "s0"}) a_call_finds_a_port_whose_event_was_lost(late);
  a_late_port_that_cannot_register_the_memory_stays_out();
  a_search_that_failed_is_repeated_on_two_paths_until_an_address_changes();
  the_head_start_begins_when_the_queue_pair_is_made();
  keys_are_kept_until_the_peers_addresses_change();
  a_port_that_cannot_register_warns_once_and_backs_off();
  for (const bool works : {false, true})
    memory_that_is_granted_while_a_port_joins_takes_it_only_if_it_works(works);
  a_port_that_gets_the_given_gid_late_joins();
  an_end_with_no_address_is_linked_over_rdma_only_if_either_requires_it();
  a_new_lid_is_followed();
  a_path_that_loses_large_reads_gives_way_to_another();
  the_ends_agree_on_a_partition();
  routers_are_used_only_between_subnets();
  the_option_sets_the_number_of_queue_pairs();
  rdma_is_refused_where_a_fork_could_spoil_it();
}

}  // namespace kvflow::testing
