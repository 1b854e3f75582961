// The stand-in for libcann_hixl: its calls, and the rules on them.
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <utility>

#include "../processes.h"
#include "interface.h"
#include "nic.h"

using namespace standin;
using namespace standin::fabric;

namespace {

struct Link {
  int socket;
  Regions ours, theirs;  // As they were when it was made.
  bool failed = false;
};

struct Request {
  std::string peer;
  std::vector<std::shared_ptr<Read>> reads;
  bool fails;
};

bool all_zero(const uint8_t (&bytes)[128]) { return std::count(bytes, bytes + 128, 0) == 128; }

const Region& holder(const Regions& regions, uintptr_t address, size_t nbytes) {
  const auto found =
      std::find_if(regions.begin(), regions.end(), [&](auto& each) { return each.holds(address, nbytes); });
  insist(nbytes && found != regions.end(), "READ outside what was registered before Connect", kBadArgument);
  return *found;
}

std::shared_ptr<Allocation> memory_at(uintptr_t address) {
  return allocation_at(Vendor::kAcl, reinterpret_cast<void*>(address));
}

}  // namespace

struct hixl::Hixl::Engine {
  // As `call`, for a method that needs `Initialize` to have worked.
  uint32_t run(const char* name, const std::function<void(Lock&)>& body) {
    const int code = call(name, [&](Lock& lock) {
      insist(listener != nullptr, "HIXL call before Initialize", kFailed);
      insist(current_context() == context, "HIXL call outside its initialiser's context", kFailed);
      body(lock);
    });
    return code == 0 || code / 100 == kBadArgument / 100 ? code : kFailed;
  }

  Regions regions() const {
    Regions all;
    for (const auto& [handle, region] : registered) all.push_back(region);
    return all;
  }

  Link& link(const ge::AscendString& peer) {
    insist(links.count(peer.GetString()), "not connected", kNotConnected);
    return links.at(peer.GetString());
  }

  // No fence: the READs go on.
  void give_up(void* handle) {
    for (const auto& read : requests.at(handle).reads) abandon(read);
    requests.erase(handle);
  }

  void* context = nullptr;
  std::unique_ptr<Listener> listener;
  std::map<void*, Region> registered;
  std::map<std::string, Link> links;
  std::map<void*, Request> requests;
  int connecting = 0;
};

namespace hixl {

Hixl::Hixl() : engine_(new Engine) {}

Hixl::~Hixl() {
  if (engine_->listener) call("~Hixl", [](Lock&) { violate("destroyed with no Finalize"); });
  delete engine_;
}

uint32_t Hixl::Initialize(const ge::AscendString& name,
                          const std::map<ge::AscendString, ge::AscendString>& options) {
  const int code = call(__func__, [&](Lock&) {
    const auto links = options.find("LocalCommRes");
    insist(!engine_->listener, "initialised twice");
    insist(links != options.end() && links->second.GetString() == std::string(R"({"version":"1.3"})"),
           "the default links are slow and capped");
    insist(options.count("GlobalResourceConfig"), "the NIC's default port is another user's");
    insist(!options.count("AutoConnect"), "AutoConnect tears links down by itself");
    engine_->context = current_context();
    engine_->listener = std::make_unique<Listener>(name.GetString(), [this] { return engine_->regions(); });
    ++state().gauges["hixl_engines"];
  });
  return code ? kFailed : 0;
}

void Hixl::Finalize() {
  if (!engine_->listener) return;
  engine_->run(__func__, [&](Lock& lock) {
    if (engine_->connecting) violate("Finalize beside another call");
    if (!engine_->links.empty() || !engine_->registered.empty())
      violate("Finalize with links or regions left");
    --state().gauges["hixl_engines"];
    lock.unlock();
    engine_->listener.reset();
  });
}

uint32_t Hixl::RegisterMem(const MemDesc& wanted, MemType type, void*& handle) {
  return engine_->run(__func__, [&](Lock&) {
    const auto memory = memory_at(wanted.address);
    insist(type == kDeviceMemory && all_zero(wanted.zeros), "registering with wrong arguments", kBadArgument);
    // Which also shows that no cache of a test's is ever open to remote writes.
    insist(memory && memory->kind == Allocation::kHuge && wanted.nbytes % kHugePageNbytes == 0,
           "registering what is not whole huge pages", kBadArgument);
    insist(memory->device == current_device(), "memory of another context", kBadArgument);
    const size_t offset = wanted.address - reinterpret_cast<uintptr_t>(memory->address);
    insist(offset + wanted.nbytes <= memory->nbytes, "registering beyond an allocation", kBadArgument);
    insist(engine_->registered.size() < 4096, "more than 4096 regions", kBadArgument);
    for (const Region& other : engine_->regions()) {
      insist(
          other.address >= wanted.address + wanted.nbytes || wanted.address >= other.address + other.nbytes,
          "regions that overlap", kBadArgument);
    }
    struct stat facts{};
    fstat(memory->file, &facts);
    engine_->registered[handle = new_handle()] = {wanted.address, wanted.nbytes, offset,
                                                  host_pid(),     memory->file,  facts.st_ino};
    ++memory->registrations;
  });
}

uint32_t Hixl::DeregisterMem(void* handle) {
  return engine_->run(__func__, [&](Lock&) {
    insist(engine_->registered.count(handle), "unknown region", kBadArgument);
    insist(engine_->links.empty(), "deregistering while connected", kFailed);
    if (const auto memory = memory_at(engine_->registered.at(handle).address)) --memory->registrations;
    engine_->registered.erase(handle);
  });
}

uint32_t Hixl::Connect(const ge::AscendString& peer, int32_t milliseconds) {
  return engine_->run(__func__, [&](Lock& lock) {
    insist(milliseconds >= 200, "too little time to connect", kTimeout);
    insist(!engine_->links.count(peer.GetString()), "already connected", kAlreadyConnected);
    Link made{-1, engine_->regions(), {}};
    {
      ++engine_->connecting;
      lock.unlock();
      const std::shared_ptr<void> afterwards(nullptr, [&](void*) { lock.lock(), --engine_->connecting; });
      made.socket = dial(peer.GetString(), milliseconds, made.theirs);
    }
    if (!engine_->links.emplace(peer.GetString(), made).second) violate("already connected");
    ++state().gauges["hixl_links"];
  });
}

uint32_t Hixl::Disconnect(const ge::AscendString& peer, int32_t) {
  return engine_->run(__func__, [&](Lock&) {
    close(engine_->link(peer).socket);
    engine_->links.erase(peer.GetString());
    --state().gauges["hixl_links"];
    for (const auto& [handle, request] : std::map(engine_->requests))
      if (request.peer == peer.GetString()) engine_->give_up(handle);
  });
}

uint32_t Hixl::TransferAsync(const ge::AscendString& peer, TransferOp op,
                             const std::vector<TransferOpDesc>& descs, const TransferArgs& args,
                             void*& handle) {
  return engine_->run(__func__, [&](Lock&) {
    Link& link = engine_->link(peer);
    insist(op == kRead, "a WRITE", kBadArgument);
    insist(!descs.empty() && all_zero(args.zeros), "a transfer with wrong arguments", kBadArgument);
    Request request{peer.GetString(), {}, spend("reads_to_fail")};
    const bool stuck = spend("reads_to_hang") || has_hung_up(link.socket);
    for (const auto& [local, remote, nbytes] : descs) {
      holder(link.ours, local, nbytes);
      const Region& from = holder(link.theirs, remote, nbytes);
      const auto into = memory_at(local);
      if (into->queued_copies) violate("READ under a queued copy");
      const size_t offset = local - reinterpret_cast<uintptr_t>(into->address);
      request.reads.emplace_back(new Read{into, offset, nbytes, from, remote - from.address, stuck});
    }
    for (const auto& read : request.reads) post(read);
    engine_->requests.emplace(handle = new_handle(), request);
    // A call that fails may have launched its READs all the same.
    if (!(link.failed |= spend("submits_to_fail"))) return;
    engine_->give_up(handle);
    throw Failure{kFailed, "the link refuses all work"};
  });
}

uint32_t Hixl::GetTransferStatus(void* const& handle, TransferStatus& status) {
  return engine_->run(__func__, [&](Lock&) {
    insist(engine_->requests.count(handle), "a request that was already freed", kBadArgument);
    const Request& request = engine_->requests.at(handle);
    const auto& reads = request.reads;
    status = TransferStatus::kWaiting;
    if (engine_->links.at(request.peer).failed |= request.fails) {
      status = TransferStatus::kFailed;
      engine_->give_up(handle);
    } else if (std::all_of(reads.begin(), reads.end(), [](auto& read) { return read->landed; })) {
      status = TransferStatus::kCompleted;
      for (const auto& read : reads) finish(*read);
      engine_->requests.erase(handle);
    }
  });
}

}  // namespace hixl
