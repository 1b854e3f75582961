// A send queue and its progress thread, over a fake NIC: when a read is posted, and when it is reported.
#include "backends/rdma/send_queue.h"

#include <cmath>
#include <list>
#include <random>

#include "backends/rdma/find_nics.h"
#include "fake_verbs.h"

namespace kvflow::testing {
namespace {

using Result = Read::Result;
constexpr int kLong = 10 * FakeVerbs::kDepth;

// Each byte of a read takes one request.
FakePort slow_port() {
  FakePort port{"fake0"};
  port.max_read_nbytes = 1;
  return port;
}

// A read and its memory. Once it is done its destination is reused, which a late write would spoil.
struct Transfer {
  explicit Transfer(uint64_t nbytes) : src(nbytes, 's'), dst(nbytes, 0), plan(first(nbytes)) {
    read->src = KeyedCursor{Cursor(plan, src_bases, 0), &keys, 0};
    read->dst = KeyedCursor{Cursor(plan, dst_bases, 0), &keys, 0};
    read->left = nbytes;
    read->done = [this](Result reported) {
      CHECK(reported != Result::kLanded || dst == src);
      std::fill(dst.begin(), dst.end(), 'r');
      result = reported;
      CHECK(!done.exchange(true));
    };
  }
  ~Transfer() { CHECK(done && dst == std::string(dst.size(), 'r')); }

  std::string src, dst;
  const Plan plan;
  const Bases src_bases{src.data()}, dst_bases{dst.data()};
  const Keys keys{{{0, UINT64_MAX}}, {1}};  // The first that the fake gives out, which is the rig's.
  const std::shared_ptr<Read> read = std::make_shared<Read>();
  Result result{};
  std::atomic<bool> done{false};
};

struct Rig {
  explicit Rig(int queue_count = 1) {
    const PortAddress address = fabric.ports().addresses().ports[0][0];
    while (queue_count-- > 0) {
      auto queue_pair = fabric.make<QueuePair>(*fabric.nics()[0], QueuePair::Role::kReader, address);
      QueuePair& source = sources.emplace_back(*fabric.nics()[0], QueuePair::Role::kSource, address);
      queue_pair->open();
      source.open();
      queue_pair->connect(source.conn_info());
      source.connect(queue_pair->conn_info());
      Monitor::Lock lock(runtime.monitor);
      queues.push_back(std::make_shared<SendQueue>(fabric, fabric.progress_thread(0), std::move(queue_pair),
                                                   [this](const std::string&, bool) { ++breaks; }));
      queues.back()->open();
    }
  }

  // As an engine stops.
  ~Rig() {
    locked([&] {
      for (const auto& queue : queues) queue->close();
    });
    run_until([&] { return locked([&] { return !runtime.monitor.work_pending(); }); });
    runtime.reactor.stop();
    sources.clear();
    nic.lib.ibv_dereg_mr(all_memory);
    fabric.stop();
    CHECK(!nic.step());
  }

  template <class Work>
  auto locked(Work work) -> decltype(work()) {
    Monitor::Lock lock(runtime.monitor);
    return work();
  }

  template <class Condition>
  void run_until(Condition holds) {
    until([&] { return nic.step(), holds(); });
  }

  Transfer& start(uint64_t nbytes, size_t queue = 0) {
    Transfer& transfer = transfers.emplace_back(nbytes);
    locked([&] { queues[queue]->start(transfer.read); });
    return transfer;
  }

  Result finish(Transfer& transfer) {
    run_until([&] { return transfer.done.load(); });
    return transfer.result;
  }

  // Waits until the thread has done all that it was given, and has delivered the reports.
  void settle() {
    std::atomic<bool> settled{false};
    ProgressThread& thread = fabric.progress_thread(0);
    thread.submit([&] { thread.report([&] { settled = true; }); });
    until([&] { return settled.load(); });
  }

  FakeVerbs nic{{slow_port()}};
  std::list<Transfer> transfers;
  Runtime runtime{1};
  Grants grants;
  Fabric fabric{runtime, grants, find_nics(nic.lib, {})};
  verbs::Mr* const all_memory =
      nic.lib.ibv_reg_mr_iova2(fabric.nics()[0]->domain.get(), nullptr, SIZE_MAX, 0, 0);
  std::list<QueuePair> sources;
  std::vector<std::shared_ptr<SendQueue>> queues;
  std::atomic<int> breaks{0};
};

void posts_and_polls_while_the_lock_is_held_elsewhere() {
  Rig rig;
  Transfer& transfer = rig.transfers.emplace_back(kLong);
  rig.locked([&] {
    rig.queues[0]->start(transfer.read);
    rig.run_until([&] { return rig.nic.posted == kLong; });
    CHECK(!transfer.done);
  });
  CHECK(rig.finish(transfer) == Result::kLanded);
}

void a_stop_posts_no_more_and_waits_only_for_its_own_chains() {
  Rig rig;
  Transfer &begun = rig.start(kLong), &waiting = rig.start(kLong), &other = rig.start(1);
  rig.settle();
  const int posted = rig.nic.posted;
  rig.locked([&] { rig.queues[0]->stop(waiting.read), rig.queues[0]->stop(begun.read); });
  rig.settle();
  CHECK(waiting.done && !begun.done);
  CHECK(rig.finish(begun) == Result::kInterrupted && rig.finish(other) == Result::kLanded);
  CHECK(rig.nic.posted == posted + 1 && rig.breaks == 0);
}

// After a pause, reading the link is overdue, and finds that the push was aborted.
void work_that_is_due_on_entry_runs_before_the_next_chain() {
  Rig rig;
  Transfer& transfer = rig.start(kLong);
  rig.settle();
  const int posted = rig.nic.posted;
  rig.locked([&] { rig.runtime.monitor.on_entry(0, [&] { rig.queues[0]->stop(transfer.read); }); });
  CHECK(rig.finish(transfer) == Result::kInterrupted && rig.nic.posted == posted);
}

void an_error_is_blamed_on_one_read_and_the_rest_are_given_back() {
  Rig rig;
  Transfer &bad = rig.start(2), &other = rig.start(kLong);
  rig.settle();
  rig.nic.step(verbs::kAccessRefused);
  until([&] { return rig.breaks == 1; });
  Transfer& late = rig.start(1);
  rig.settle();
  CHECK(!bad.done && !other.done && late.done && late.result == Result::kInterrupted);
  CHECK(rig.finish(bad) == Result::kRefused && rig.finish(other) == Result::kInterrupted);
}

void a_read_that_is_never_flushed_ends_with_its_queue_pair() {
  Rig rig;
  Transfer& transfer = rig.start(kLong);
  rig.settle();
  rig.nic.change("fake0", verbs::kPortDown, [](FakePort& port) { port.up = false; });
  until([&] { return rig.nic.failed_queue_pairs() == 1; });
  until([&] { return transfer.done.load(); });
  CHECK(rig.breaks == 1 && transfer.result == Result::kInterrupted && !rig.nic.step());
}

void stops_and_closing_race_with_the_nic(unsigned seed) {
  std::mt19937 random(seed);
  Rig rig(FakeVerbs::kVectors);
  CHECK(rig.nic.vectors.size() == FakeVerbs::kVectors);
  std::atomic<bool> running{true};
  std::thread nic([&] { rig.run_until([&] { return !running; }); });
  for (int i = 0; i < 50; ++i) {
    const size_t queue = random() % rig.queues.size();
    Transfer& transfer = rig.start(1 + random() % 40, queue);
    if (random() % 2) std::this_thread::yield();
    if (random() % 2) rig.locked([&] { rig.queues[queue]->stop(transfer.read); });
    if (i == 40 && seed % 2) rig.nic.step(verbs::kFlushed);
  }
  running = false;
  nic.join();
}

void a_queue_pair_takes_the_options() {
  FakePort port{"fake0"};
  port.pkeys = {0xffff, 0, 0, 0x8003};
  port.subnet = 1;
  port.floating_lid = 7;
  FakeVerbs fake({port});
  RdmaOptions options{{}, {{"", 3}, {"fake0", 2}, {"fake0:1", 1}}, 3, 4096, 106, 5, 2, 30};
  const auto nics = find_nics(fake.lib, options);
  QueuePair queue_pair(*nics[0], QueuePair::Role::kReader, query_port_state(*nics[0]).own.at(0));
  queue_pair.open();
  queue_pair.connect(queue_pair.conn_info());
  const verbs::QpAttr& ready = fake.entered[verbs::kReadyToReceive];
  CHECK(fake.entered[verbs::kInit].pkey_index == 3 && ready.ah_attr.sl == 5);
  CHECK(ready.ah_attr.grh.sgid_index == 1 && ready.ah_attr.grh.traffic_class == 106);
  CHECK(ready.path_mtu == verbs::kMtu256 + 2);  // The port's, which is lower.
  const verbs::QpAttr& sending = fake.entered[verbs::kReadyToSend];
  CHECK(std::lround(4.096e-6 * (1 << sending.timeout) * (sending.retry_cnt + 1)) == 30);
  options.pkey_index = 4;
  CHECK(!attempt([&] { find_nics(fake.lib, options); }).ok());
}

}  // namespace

void test_send_queue() {
  a_queue_pair_takes_the_options();
  posts_and_polls_while_the_lock_is_held_elsewhere();
  a_stop_posts_no_more_and_waits_only_for_its_own_chains();
  work_that_is_due_on_entry_runs_before_the_next_chain();
  an_error_is_blamed_on_one_read_and_the_rest_are_given_back();
  a_read_that_is_never_flushed_ends_with_its_queue_pair();
  for (unsigned seed = 0; seed < 20; ++seed) stops_and_closing_race_with_the_nic(seed);
}

}  // namespace kvflow::testing
