// A table of verbs for one device that lives in this process, so that the sanitizers see the RDMA threads.
// Its READs are carried out only when a test says so.
#pragma once

#include <sys/eventfd.h>

#include <cstring>
#include <map>
#include <set>

#include "backends/rdma/verbs.h"
#include "rig.h"

namespace kvflow::testing {

class FakeVerbs {
 public:
  static constexpr int kDepth = 16, kVectors = 3;

  FakeVerbs() {
    using namespace verbs;
    self = this;
    context_.cmd_fd = command_.fd();
    context_.async_fd = async_.fd();
    context_.num_comp_vectors = kVectors;
    context_.poll_cq = poll_cq;
    context_.post_send = post_send;
    context_.req_notify_cq = [](Cq* cq, int) { return Lock(self->mutex_), queue(cq).armed = true, 0; };
    channel_.fd = completions_.fd();

    lib.ibv_get_device_list = [](int* count) { return *count = 1, &self->device_; };
    lib.ibv_free_device_list = [](verbs::Device**) {};
    lib.ibv_get_device_name = [](verbs::Device*) { return "fake0"; };
    lib.ibv_open_device = [](verbs::Device*) { return &self->context_; };
    lib.ibv_close_device = [](Context*) { return 0; };
    lib.ibv_query_device = [](Context*, DeviceAttr* attr) {
      attr->max_qp_wr = attr->max_cqe = kDepth;
      attr->max_qp_rd_atom = attr->max_qp_init_rd_atom = attr->phys_port_cnt = 1;
      return 0;
    };
    lib.ibv_query_port = [](Context*, uint8_t, PortAttr* attr) {
      attr->state = kPortActive;
      attr->active_mtu = kMtu256 + 2;
      attr->pkey_tbl_len = 4;
      attr->max_msg_sz = 1;  // So each byte of a read takes one request.
      return 0;
    };
    lib._ibv_query_gid_ex = [](Context*, uint32_t, uint32_t index, GidEntry* entry, uint32_t, size_t) {
      return *entry = {}, entry->gid_index = index, 0;
    };
    lib.ibv_get_async_event = [](Context*, AsyncEvent* event) {
      *event = {1, 0, kPortDown, 0};
      return self->async_.clear() ? 0 : -1;
    };
    lib.ibv_ack_async_event = [](AsyncEvent*) {};
    lib.ibv_alloc_pd = [](Context*) { return reinterpret_cast<Pd*>(self); };
    lib.ibv_dealloc_pd = [](Pd*) { return 0; };
    lib.ibv_create_comp_channel = [](Context*) { return &self->channel_; };
    lib.ibv_destroy_comp_channel = [](CompChannel*) { return 0; };
    lib.ibv_create_cq = create_cq;
    lib.ibv_destroy_cq = [](Cq*) { return 0; };
    lib.ibv_get_cq_event = get_cq_event;
    lib.ibv_ack_cq_events = [](Cq*, unsigned) {};
    lib.ibv_create_qp = [](Pd*, QpInitAttr* attr) -> Qp* { return &queue(attr->send_cq); };
    lib.ibv_modify_qp = [](Qp* qp, QpAttr* attr, int) {
      const Lock lock(self->mutex_);
      queue(qp).failed |= attr->qp_state == kError;
      self->entered[attr->qp_state] = *attr;
      return 0;
    };
    lib.ibv_destroy_qp = [](Qp* qp) { return Lock(self->mutex_), queue(qp).requests.clear(), 0; };
    lib.ibv_wc_status_str = [](int) { return "a fake error"; };
  }

  // Carries out the oldest request of each queue pair, or flushes it if that has failed. With an error for
  // `status`, the request fails instead, and its queue pair with it. False if there was none.
  bool step(int status = verbs::kSuccess) {
    const Lock lock(mutex_);
    bool any = false;
    for (Queue& queue : queues_) {
      if (queue.requests.empty()) continue;
      const auto [request, to] = queue.requests.front();
      queue.requests.pop_front();
      const int outcome = queue.failed ? verbs::kFlushed : status;
      queue.failed = outcome != verbs::kSuccess;
      if (!queue.failed) *reinterpret_cast<char*>(to) = *reinterpret_cast<char*>(request.remote_addr);
      if (queue.failed || request.send_flags) queue.completions.push_back({request.wr_id, outcome, {}});
      if (!queue.completions.empty() && std::exchange(queue.armed, false)) {
        events_.push_back(&queue);
        completions_.signal();
      }
      any = true;
    }
    return any;
  }

  void port_down() { async_.signal(); }

  bool all_failed() {
    const Lock lock(mutex_);
    return std::all_of(queues_.begin(), queues_.end(), [](const Queue& queue) { return queue.failed; });
  }

  verbs::Library lib{};
  std::atomic<int> posted{0};
  std::map<int, verbs::QpAttr> entered;  // By state, what the last queue pair entered it with.
  std::set<int> vectors;                 // Those that completion queues were given.

 private:
  using Lock = std::lock_guard<std::mutex>;

  // A queue pair and its completion queue.
  struct Queue : verbs::Qp {
    void* cq_context;
    std::deque<std::pair<verbs::SendWr, uint64_t>> requests;  // Each with its destination.
    std::deque<verbs::Completion> completions;
    bool armed, failed;
  };

  static Queue& queue(void* handle) { return *static_cast<Queue*>(handle); }

  static verbs::Cq* create_cq(verbs::Context*, int, void* context, verbs::CompChannel*, int vector) {
    const Lock lock(self->mutex_);
    self->vectors.insert(vector);
    self->queues_.emplace_back().cq_context = context;
    return reinterpret_cast<verbs::Cq*>(&self->queues_.back());
  }

  static int get_cq_event(verbs::CompChannel*, verbs::Cq** cq, void** context) {
    const Lock lock(self->mutex_);
    if (!self->completions_.clear()) return -1;
    *cq = reinterpret_cast<verbs::Cq*>(self->events_.front());
    *context = self->events_.front()->cq_context;
    self->events_.pop_front();
    return 0;
  }

  static int poll_cq(verbs::Cq* cq, int limit, verbs::Completion* into) {
    const Lock lock(self->mutex_);
    auto& completions = queue(cq).completions;
    const int count = std::min<int>(limit, completions.size());
    std::copy_n(completions.begin(), count, into);
    completions.erase(completions.begin(), completions.begin() + count);
    return count;
  }

  static int post_send(verbs::Qp* qp, verbs::SendWr* request, verbs::SendWr**) {
    const Lock lock(self->mutex_);
    for (; request; request = request->next, ++self->posted)
      queue(qp).requests.emplace_back(*request, request->sg_list->addr);
    CHECK(queue(qp).requests.size() <= kDepth);
    return 0;
  }

  static inline FakeVerbs* self;

  std::mutex mutex_;
  EventFd command_, async_, completions_{EFD_SEMAPHORE};
  verbs::Device* device_ = nullptr;
  verbs::Context context_{};
  verbs::CompChannel channel_{};
  std::deque<Queue> queues_;
  std::deque<Queue*> events_;
};

}  // namespace kvflow::testing
