// A table of verbs for InfiniBand ports that live in this process. It lets the sanitizers see the RDMA
// threads, and has what Soft-RoCE lacks: LIDs, partitions and routers. Its READs are carried out only when a
// test says so, and one that reaches nobody never times out.
#pragma once

#include <sys/eventfd.h>

#include <list>
#include <map>
#include <set>

#include "backends/rdma/verbs.h"
#include "rig.h"

namespace kvflow::testing {

template <class Condition>
void until(Condition holds) {
  for (const Seconds deadline = now() + 60; !holds(); std::this_thread::yield()) CHECK(now() < deadline);
}

// A device with one port, as its subnet manager has set it up.
struct FakePort {
  std::string name;
  int rail = 0;  // Packets never pass from one rail to another.
  uint16_t lid = 1;
  uint8_t subnet = 0;         // Packets leave it only through a router.
  uint16_t floating_lid = 0;  // By which routers know the port, if they do.
  std::vector<uint16_t> pkeys{0xffff};
  bool up = true;
  uint32_t max_read_nbytes = 1 << 30;
  uint64_t max_region_nbytes = UINT64_MAX;
  uint32_t largest_passing = UINT32_MAX;  // A READ of more bytes from this port is lost.
  bool finds_routes = true;               // If not, connecting fails, as on RoCE with no such neighbour.
  bool pins_memory = true;
};

class FakeVerbs {
 public:
  static constexpr int kDepth = 16, kVectors = 3;

  explicit FakeVerbs(const std::vector<FakePort>& ports);
  ~FakeVerbs();

  // Carries out the oldest request of each queue pair that reaches its peer, or flushes it if that has
  // failed. With an error for `status`, the request fails instead, and its queue pair with it. False if there
  // was none.
  bool step(int status = verbs::kSuccess);
  // Changes a port, and sends its contexts that event, unless it is 0.
  void change(const std::string& name, int event, const std::function<void(FakePort&)>& edit);

  size_t failed_queue_pairs();
  size_t queue_pairs();
  size_t registrations(const std::string& name);
  // By port, how many queue pairs have been made for a peer to read.
  std::map<std::string, int> dialed();

  verbs::Library lib{};
  std::atomic<int> posted{0};
  std::atomic<int> registrations_begun{0};
  std::atomic<bool> registrations_block{false};
  std::atomic<Seconds> busy_until{0};  // Making a queue blocks until then.
  int fork_state = verbs::kForkUnsafe + 2, fork_error = 0;
  std::map<int, verbs::QpAttr> entered;  // By state, what the last queue pair entered it with.
  std::set<int> vectors;                 // Those that completion queues were given.

 private:
  using Lock = std::lock_guard<std::mutex>;
  struct Queue;

  // A context, which is also its one protection domain.
  struct Opened : verbs::Context {
    FakePort* port;
    EventFd command, async{EFD_SEMAPHORE}, completions{EFD_SEMAPHORE};
    verbs::CompChannel channel;
    std::deque<int> port_events;
    std::deque<Queue*> queue_events;
  };

  struct Region : verbs::Mr {
    Opened* domain;
    uint64_t begin, end;
  };

  struct Request {
    verbs::SendWr read;
    std::vector<verbs::Sge> into;
  };

  // A queue pair and its completion queue.
  struct Queue : verbs::Qp {
    Opened* opened;
    void* cq_context;
    verbs::QpAttr init, receive, send;
    int state;
    std::deque<Request> requests;
    std::deque<verbs::Completion> completions;
    bool armed, exists;
  };

  static Opened& opened(void* handle) { return *static_cast<Opened*>(handle); }
  static Queue& queue(void* handle) { return *static_cast<Queue*>(handle); }

  void declare_devices();
  void declare_queues();
  static verbs::Context* open_device(verbs::Device* device);
  static int query_gid(verbs::Context*, uint32_t, uint32_t index, verbs::GidEntry* entry, uint32_t, size_t);
  static int modify_qp(verbs::Qp* qp, verbs::QpAttr* attr, int mask);
  static int post_send(verbs::Qp* qp, verbs::SendWr* request, verbs::SendWr**);
  static int poll_cq(verbs::Cq* cq, int limit, verbs::Completion* into);
  static bool delivers(const Queue& from, const Queue& to);
  Queue* peer_of(const Queue& reader);
  bool covers(const Opened* domain, uint32_t key, uint64_t address, uint64_t nbytes) const;
  int carry_out(const Request& request, const Queue& reader, Queue& source);

  static inline FakeVerbs* self;

  std::mutex mutex_;
  std::vector<FakePort> ports_;
  std::vector<verbs::Device*> devices_;
  std::list<Opened> contexts_;
  std::map<uint32_t, Region> regions_;  // By key.
  uint32_t last_key_ = 0;
  std::map<std::string, int> dialed_;
  std::deque<Queue> queues_;  // By number.
};

}  // namespace kvflow::testing
