#include "fake_verbs.h"

#include <endian.h>

#include <cstring>

namespace kvflow::testing {

using namespace verbs;

namespace {

constexpr int kPkeyTableLength = 8, kGidTableLength = 4;
constexpr int kLocalKeyRefused = 4, kRetriesExceeded = 12;

// Entry 0 has the subnet's prefix. Entry 1, if there is one, has the floating LID inside that.
std::optional<Gid> gid_at(const FakePort& port, uint32_t index) {
  if (index > (port.floating_lid ? 1 : 0)) return {};
  Gid gid{{0xfe, 0x80}};
  if (port.subnet) gid = {{0xfe, 0xc0, 0, 0, 0, 0, 0, port.subnet}};
  if (index == 1) gid.raw[4] = port.floating_lid >> 8, gid.raw[5] = port.floating_lid & 0xff;
  port.name.copy(reinterpret_cast<char*>(gid.raw + 8), 8);
  return gid;
}

bool has_gid(const FakePort& port, const Gid& wanted) {
  const auto is = [&](std::optional<Gid> gid) { return gid && !std::memcmp(&*gid, &wanted, sizeof wanted); };
  return is(gid_at(port, 0)) || is(gid_at(port, 1));
}

uint16_t pkey_at(const FakePort& port, size_t index) {
  return index < port.pkeys.size() ? port.pkeys[index] : 0;
}

FakePort& port_of(verbs::Device* device) { return *reinterpret_cast<FakePort*>(device); }

}  // namespace

FakeVerbs::FakeVerbs(const std::vector<FakePort>& ports) : ports_(ports) {
  self = this;
  // The kernel lists devices in no set order.
  for (FakePort& port : ports_) devices_.insert(devices_.begin(), reinterpret_cast<verbs::Device*>(&port));
  declare_devices();
  declare_queues();
}

FakeVerbs::~FakeVerbs() { CHECK(contexts_.empty() && regions_.empty() && queue_pairs() == 0); }

void FakeVerbs::declare_devices() {
  lib.ibv_is_fork_initialized = [] { return self->fork_state; };
  lib.ibv_fork_init = [] { return self->fork_error; };
  lib.ibv_get_device_list = [](int* count) { return *count = self->devices_.size(), self->devices_.data(); };
  lib.ibv_free_device_list = [](verbs::Device**) {};
  lib.ibv_get_device_name = [](verbs::Device* device) { return port_of(device).name.c_str(); };
  lib.ibv_open_device = open_device;
  lib.ibv_close_device = [](Context* context) {
    const Lock lock(self->mutex_);
    self->contexts_.remove_if([&](const Opened& other) { return &other == context; });
    return 0;
  };
  lib.ibv_query_device = [](Context* context, DeviceAttr* attr) {
    const Lock lock(self->mutex_);
    attr->max_mr_size = opened(context).port->max_region_nbytes;
    attr->max_qp_wr = attr->max_cqe = kDepth;
    attr->max_qp_rd_atom = attr->max_qp_init_rd_atom = attr->phys_port_cnt = 1;
    return 0;
  };
  lib.ibv_query_port = [](Context* context, uint8_t, PortAttr* attr) {
    const Lock lock(self->mutex_);
    const FakePort& port = *opened(context).port;
    attr->state = port.up ? kPortActive : 1;
    attr->lid = port.up ? port.lid : 0xffff;
    attr->active_mtu = kMtu256 + 2;
    attr->pkey_tbl_len = kPkeyTableLength;
    attr->gid_tbl_len = kGidTableLength;
    attr->max_msg_sz = port.max_read_nbytes;
    return 0;
  };
  lib._ibv_query_gid_ex = query_gid;
  lib.ibv_query_pkey = [](Context* context, uint8_t, int index, uint16_t* pkey) {
    const Lock lock(self->mutex_);
    return index < kPkeyTableLength ? *pkey = htobe16(pkey_at(*opened(context).port, index)), 0 : -1;
  };
  lib.ibv_get_async_event = [](Context* context, AsyncEvent* event) {
    const Lock lock(self->mutex_);
    if (!opened(context).async.clear()) return -1;
    *event = {1, 0, opened(context).port_events.front(), 0};
    opened(context).port_events.pop_front();
    return 0;
  };
  lib.ibv_ack_async_event = [](AsyncEvent*) {};
  lib.ibv_alloc_pd = [](Context* context) { return reinterpret_cast<Pd*>(context); };
  lib.ibv_dealloc_pd = [](Pd*) { return 0; };
  lib.ibv_reg_mr_iova2 = [](Pd* domain, void*, size_t nbytes, uint64_t address, unsigned) -> Mr* {
    ++self->registrations_begun;
    until([] { return !self->registrations_block; });
    const Lock lock(self->mutex_);
    if (!opened(domain).port->pins_memory) return errno = ENOMEM, nullptr;
    const uint32_t key = ++self->last_key_;
    return &(self->regions_[key] = {{{}, 0, key, key}, &opened(domain), address, address + nbytes});
  };
  lib.ibv_dereg_mr = [](Mr* region) {
    const Lock lock(self->mutex_);
    self->regions_.erase(uint32_t{region->lkey});
    return 0;
  };
}

void FakeVerbs::declare_queues() {
  lib.ibv_create_comp_channel = [](Context* context) { return &opened(context).channel; };
  lib.ibv_destroy_comp_channel = [](CompChannel*) { return 0; };
  lib.ibv_create_cq = [](Context* context, int depth, void* cq_context, CompChannel*, int vector) {
    until([] { return now() >= self->busy_until; });
    const Lock lock(self->mutex_);
    self->dialed_[opened(context).port->name] += depth == 1;  // A source posts nothing.
    self->vectors.insert(vector);
    Queue& made = self->queues_.emplace_back();
    made.qp_num = self->queues_.size() - 1;
    made.opened = &opened(context);
    made.cq_context = cq_context;
    return reinterpret_cast<Cq*>(&made);
  };
  lib.ibv_destroy_cq = [](Cq*) { return 0; };
  lib.ibv_get_cq_event = [](CompChannel* channel, Cq** cq, void** cq_context) {
    const Lock lock(self->mutex_);
    Opened& owner = opened(channel->context);
    if (!owner.completions.clear()) return -1;
    *cq = reinterpret_cast<Cq*>(owner.queue_events.front());
    *cq_context = owner.queue_events.front()->cq_context;
    owner.queue_events.pop_front();
    return 0;
  };
  lib.ibv_ack_cq_events = [](Cq*, unsigned) {};
  lib.ibv_create_qp = [](Pd*, QpInitAttr* attr) -> Qp* {
    const Lock lock(self->mutex_);
    queue(attr->send_cq).exists = true;
    return &queue(attr->send_cq);
  };
  lib.ibv_modify_qp = modify_qp;
  lib.ibv_destroy_qp = [](Qp* qp) {
    const Lock lock(self->mutex_);
    queue(qp).requests.clear();
    queue(qp).exists = false;
    return 0;
  };
  lib.ibv_wc_status_str = [](int) { return "a fake error"; };
}

Context* FakeVerbs::open_device(verbs::Device* device) {
  const Lock lock(self->mutex_);
  Opened& made = self->contexts_.emplace_back();
  made.port = &port_of(device);
  made.cmd_fd = made.command.fd();
  made.async_fd = made.async.fd();
  made.channel = {&made, made.completions.fd()};
  made.num_comp_vectors = kVectors;
  made.poll_cq = poll_cq;
  made.post_send = post_send;
  made.req_notify_cq = [](Cq* cq, int) { return Lock(self->mutex_), queue(cq).armed = true, 0; };
  return &made;
}

int FakeVerbs::query_gid(Context* context, uint32_t, uint32_t index, GidEntry* entry, uint32_t, size_t) {
  const Lock lock(self->mutex_);
  const auto gid = gid_at(*opened(context).port, index);
  if (gid) *entry = {*gid, index, 1, 0, 0};
  return gid ? 0 : ENODATA;
}

int FakeVerbs::modify_qp(Qp* qp, QpAttr* attr, int) {
  const Lock lock(self->mutex_);
  Queue& changed = queue(qp);
  const int state = attr->qp_state;
  if (state != kError && state != changed.state + 1) return EINVAL;
  if (state == kInit && attr->pkey_index >= kPkeyTableLength) return EINVAL;
  if (state == kReadyToReceive && !changed.opened->port->finds_routes) return ETIMEDOUT;
  if (attr->ah_attr.is_global && !gid_at(*changed.opened->port, attr->ah_attr.grh.sgid_index)) return EINVAL;
  if (state != kError)
    (state == kInit ? changed.init : state == kReadyToReceive ? changed.receive : changed.send) = *attr;
  changed.state = state;
  self->entered[state] = *attr;
  return 0;
}

int FakeVerbs::post_send(Qp* qp, SendWr* request, SendWr**) {
  const Lock lock(self->mutex_);
  CHECK(queue(qp).state >= kReadyToSend);
  for (; request; request = request->next, ++self->posted)
    queue(qp).requests.push_back({*request, {request->sg_list, request->sg_list + request->num_sge}});
  CHECK(queue(qp).requests.size() <= kDepth);
  return 0;
}

int FakeVerbs::poll_cq(Cq* cq, int limit, verbs::Completion* into) {
  const Lock lock(self->mutex_);
  auto& completions = queue(cq).completions;
  const int count = std::min<int>(limit, completions.size());
  std::copy_n(completions.begin(), count, into);
  completions.erase(completions.begin(), completions.begin() + count);
  return count;
}

bool FakeVerbs::delivers(const Queue& from, const Queue& to) {
  const FakePort &here = *from.opened->port, &there = *to.opened->port;
  const AhAttr& route = from.receive.ah_attr;
  if (!here.up || !there.up || here.rail != there.rail || from.receive.dest_qp_num != to.qp_num) return false;
  if (route.is_global && !has_gid(there, route.grh.dgid)) return false;
  const bool routed =
      route.is_global && route.grh.hop_limit > 1 && route.dlid && route.dlid == there.floating_lid;
  if (here.subnet == there.subnet ? route.dlid != there.lid : !routed) return false;
  const uint16_t sent = pkey_at(here, from.init.pkey_index), held = pkey_at(there, to.init.pkey_index);
  return (sent & 0x7fff) && (sent & 0x7fff) == (held & 0x7fff) && ((sent | held) & 0x8000);
}

FakeVerbs::Queue* FakeVerbs::peer_of(const Queue& reader) {
  Queue& source = queues_.at(reader.receive.dest_qp_num);
  const bool listens = source.exists && (source.state == kReadyToReceive || source.state == kReadyToSend);
  const bool in_step = source.receive.rq_psn == reader.send.sq_psn;
  return listens && in_step && delivers(reader, source) && delivers(source, reader) ? &source : nullptr;
}

bool FakeVerbs::covers(const Opened* domain, uint32_t key, uint64_t address, uint64_t nbytes) const {
  const auto found = regions_.find(key);
  return found != regions_.end() && found->second.domain == domain && found->second.begin <= address &&
         address + nbytes <= found->second.end;
}

int FakeVerbs::carry_out(const Request& request, const Queue& reader, Queue& source) {
  uint64_t from = request.read.remote_addr;
  for (const Sge& piece : request.into) {
    if (piece.length > source.opened->port->largest_passing) return kRetriesExceeded;
    if (!(source.init.qp_access_flags & kRemoteRead) ||
        !covers(source.opened, request.read.rkey, from, piece.length)) {
      source.state = kError;
      return kAccessRefused;
    }
    if (!covers(reader.opened, piece.lkey, piece.addr, piece.length)) return kLocalKeyRefused;
    std::memcpy(reinterpret_cast<void*>(piece.addr), reinterpret_cast<void*>(from), piece.length);
    from += piece.length;
  }
  return kSuccess;
}

bool FakeVerbs::step(int status) {
  const Lock lock(mutex_);
  bool any = false;
  for (Queue& reader : queues_) {
    if (reader.requests.empty()) continue;
    int outcome = reader.state == kError ? kFlushed : status;
    if (outcome == kSuccess) {
      Queue* const source = peer_of(reader);
      if (!source) continue;
      outcome = carry_out(reader.requests.front(), reader, *source);
    }
    const SendWr read = reader.requests.front().read;
    reader.requests.pop_front();
    if (outcome != kSuccess) reader.state = kError;
    if (outcome != kSuccess || read.send_flags) reader.completions.push_back({read.wr_id, outcome, {}});
    if (!reader.completions.empty() && std::exchange(reader.armed, false)) {
      reader.opened->queue_events.push_back(&reader);
      reader.opened->completions.signal();
    }
    any = true;
  }
  return any;
}

void FakeVerbs::change(const std::string& name, int event, const std::function<void(FakePort&)>& edit) {
  const Lock lock(mutex_);
  edit(*std::find_if(ports_.begin(), ports_.end(), [&](const FakePort& port) { return port.name == name; }));
  for (Opened& context : contexts_) {
    if (!event || context.port->name != name) continue;
    context.port_events.push_back(event);
    context.async.signal();
  }
}

size_t FakeVerbs::failed_queue_pairs() {
  const Lock lock(mutex_);
  return std::count_if(queues_.begin(), queues_.end(),
                       [](const Queue& queue) { return queue.state == kError; });
}

size_t FakeVerbs::queue_pairs() {
  const Lock lock(mutex_);
  return std::count_if(queues_.begin(), queues_.end(), [](const Queue& queue) { return queue.exists; });
}

std::map<std::string, int> FakeVerbs::dialed() {
  const Lock lock(mutex_);
  return dialed_;
}

size_t FakeVerbs::registrations(const std::string& name) {
  const Lock lock(mutex_);
  return std::count_if(regions_.begin(), regions_.end(),
                       [&](const auto& entry) { return entry.second.domain->port->name == name; });
}

}  // namespace kvflow::testing
