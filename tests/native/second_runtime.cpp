// The device layer needs nothing of a vendor but the runtime's table, and never calls that under the lock.
#include <future>
#include <set>

#include "device/ipc_handles.h"
#include "device/rows.h"
#include "rig.h"

namespace kvflow::testing {
namespace {

constexpr size_t kNbytes = 1 << 20;
constexpr uint64_t kStagingNbytes = 64 << 20;

// What the fake runtimes share with the test.
struct {
  std::mutex mutex;
  Core* core = nullptr;
  std::set<std::string> called;
  std::atomic<bool> stream_ready{true}, fail_copy{false};
} fake;

// Every call of the table waits until another thread has been in and out of the engine's lock.
void vendor_call(const char* name) {
  if (Core* const core = fake.core) {
    auto entered = std::async(std::launch::async, [core] { core->running(0); });
    if (entered.wait_for(std::chrono::seconds(20)) != std::future_status::ready)
      fail(name, 0, "called under the lock");
  }
  std::lock_guard lock(fake.mutex);
  fake.called.insert(name);
}

// It copies only when it is waited for, which is as late as a real one may.
class FakeStream : public DeviceStream {
 public:
  ~FakeStream() override { vendor_call("~stream"); }

  void copy(const Slice& slice, const std::function<void()>&) override {
    vendor_call("copy");
    for_each_rows(slice, 4096, 8, [this](const Rows& rows) { queued_.push_back(rows); });
  }

  Status wait(Seconds) override {
    vendor_call("wait");
    if (fake.fail_copy.exchange(false)) return {Code::kDevice, "a fault"};
    for (const Rows& rows : std::exchange(queued_, {})) {
      for (size_t row = 0; row < rows.height; ++row)
        std::memcpy(rows.dst + row * rows.dst_pitch, rows.src + row * rows.src_pitch, rows.width);
    }
    return {};
  }

  bool abort() override {
    vendor_call("abort");
    queued_.clear();
    return true;
  }

 private:
  std::vector<Rows> queued_;
};

// Its handles begin with a zero byte and are longer than ACL's, so they survive only as opaque bytes.
class FakeContext : public DeviceContext {
 public:
  using DeviceContext::DeviceContext;
  ~FakeContext() override { vendor_call("~context"); }

  std::unique_ptr<DeviceStream> create_stream() override {
    vendor_call("create_stream");
    return std::make_unique<FakeStream>();
  }

  std::shared_ptr<char> allocate_pinned(size_t nbytes) override {
    vendor_call("allocate_pinned");
    return {new char[nbytes], [](char* bytes) { vendor_call("~pinned"), delete[] bytes; }};
  }

  IpcHandle range_around(const Tensor& tensor) override {
    vendor_call("range_around");
    return {tensor.address, uint64_t(tensor.high), {}};
  }

  std::string export_memory(const IpcHandle& range) override {
    vendor_call("export_memory");
    return std::string(Buffer().put_raw(padding_).put(range.address).view());
  }

  std::string importer_id() override { return vendor_call("importer_id"), padding_; }

  void allow_import(const IpcHandle&, std::string_view importer_id) override {
    vendor_call("allow_import");
    CHECK(importer_id == padding_);
  }

  uint64_t import_memory(const IpcHandle& handle) override {
    vendor_call("import_memory");
    Reader in(handle.bytes);
    CHECK(in.skip_if(padding_));
    return in.get<uint64_t>();
  }

  void close_handle(const IpcHandle&, bool) override { vendor_call("close_handle"); }

 private:
  const std::string padding_ = std::string(100, '\0');
};

// Its devices' memory is the host's. Devices 0 and 1 reach each other, and no other does.
class FakeRuntime final : public DeviceRuntime {
 public:
  explicit FakeRuntime(const char* kind) : kind_(kind) {}

  const char* kind() const override { return kind_; }
  Device locate(uint64_t) override { return {}; }

  std::unique_ptr<DeviceContext> open(int index) override {
    vendor_call("open");
    return std::make_unique<FakeContext>(Device(kind_, index));
  }

  bool enable_peer_access(int index, int peer) override {
    return vendor_call("enable_peer_access"), index + peer == 1;
  }

  std::shared_ptr<void> record_event(int, uint64_t) override {
    vendor_call("record_event");
    return {nullptr, [](void*) { vendor_call("~event"); }};
  }

  void wait_for_event(int, void*) override {
    vendor_call("wait_for_event");
    while (!fake.stream_ready) std::this_thread::yield();
  }

 private:
  const char* const kind_;
};

FakeRuntime first_runtime("fake"), second_runtime("another");
const DeviceRuntime::Registration registrations[] = {DeviceRuntime::Registration(first_runtime),
                                                     DeviceRuntime::Registration(second_runtime)};
const Device kFake0("fake", 0), kFake1("fake", 1), kFake2("fake", 2), kAnother0("another", 0);

// A node whose lock is watched.
struct Watched : Node {
  Watched() : Node(2 * kNbytes) { fake.core = &core; }
  ~Watched() {
    core.stop();
    fake.core = nullptr;
  }

  MemoryDescriptor half(int which, Device device) {
    if (!device.on_host()) core.devices().open(device, kStagingNbytes, kTimeout);
    return core.grant(0, {{uint64_t(&bytes[which * kNbytes]), 0, kNbytes, {}}}, kRead, {}, device);
  }

  // From the first half of its bytes to the second.
  Status copy(Device from, Device to) {
    fill(1);
    const Status status = finish(
        core.copy({half(0, from).grant, first(kNbytes)}, {half(1, to).grant, first(kNbytes)}, kTimeout));
    CHECK(status.ok() == std::equal(&bytes[0], &bytes[kNbytes], &bytes[kNbytes]));
    return status;
  }
};

void check_copy(Device from, Device to, bool staged) {
  Watched node;
  CHECK(node.copy(from, to).ok());
  CHECK((node.core.stats().at("fake_pinned_nbytes") > 0) == staged);
}

void check_copies() {
  check_copy(kFake0, kFake0, false);
  check_copy(kFake0, kFake1, false);
  check_copy(kFake1, kFake0, false);
  check_copy(kFake0, kFake2, true);
  check_copy(kFake0, {}, true);
  check_copy({}, kFake0, true);
  check_copy({"fake", Device::kHost}, kFake0, false);
  check_copy({"another", Device::kHost}, kFake0, true);

  Watched node;
  CHECK(node.copy(kAnother0, kAnother0).ok());
  // Neither vendor can copy the other's memory, pinned or not.
  CHECK(!node.copy(kAnother0, kFake0).ok());
  fake.fail_copy = true;
  CHECK(node.copy(kFake0, kFake0).text == "on fake:0, a fault");
  CHECK(node.copy(kFake0, kFake0).ok());
}

// Small copies pass the window, so any number may wait for the device.
void check_revoking_a_backlog(Device to) {
  Watched node;
  const MemoryDescriptor src = node.half(0, kFake0), dst = node.half(1, to);
  std::vector<Event> copies;
  std::unique_lock busy(fake.mutex);
  // The streams run side by side, so no two copies may write the same bytes.
  for (int i = 0; i < 1000; ++i)
    copies.push_back(node.core.copy({src.grant, first(64)}, {dst.grant, bytes_at(i * 64, 64)}, kTimeout));
  const Event revocation = node.core.revoke(dst.grant);
  CHECK(node.core.stats().at("operations") <= 5);  // The revocation, and a copy on each stream.
  busy.unlock();
  CHECK(node.finish(revocation).ok());
  for (const Event& copy : copies) CHECK(node.finish(copy).code == Code::kNotFound);
}

void check_events() {
  Watched node;
  node.half(0, kFake0);
  fake.stream_ready = false;
  // The engine is left with the last reference to the event.
  const Event wait = node.core.wait_for_streams({std::make_shared<StreamEvent>(kFake0, 0)}, kTimeout);
  CHECK(node.core.running(wait.id));
  fake.stream_ready = true;
  CHECK(node.finish(wait).ok());
}

void check_ipc_handles() {
  FakeContext context(kFake0);
  const Memory memory(1, 0, {{4096, 0, 64, {}}, {8192, 0, 64, {}}}, kFake0);
  IpcHandles exported(context), imported(context);
  Buffer reply;
  exported.export_to(context.importer_id(), memory, reply);
  exported.close();  // Or this process's own handles would be reused, and not imported.
  Reader in(reply.view());
  auto tensors = memory.tensors;
  imported.import(IpcHandles::decode(in), tensors);
  CHECK(tensors[0].address == 4096 && tensors[1].address == 8192);
  imported.close();
}

// A back end that moves nothing. It shows the test the last link that was made, to send frames on.
struct Tap : Backend, Endpoint {
  struct Idle : Mover {
    using Mover::Mover;
    bool supports(Device, Device) const override { return false; }
    void post(const Slice&) override {}
  };

  explicit Tap(const Context& context) : context(context) {}

  std::unique_ptr<Endpoint> endpoint() override { return std::make_unique<Tap>(context); }
  std::string conn_info() const override { return {}; }
  Coverage probe(Reader) override { return Coverage::kSome; }
  std::shared_ptr<Mover> connect(Link& link, LinkSockets&) override {
    last_link = &link;
    return std::make_shared<Idle>(context.runtime, Mover::Traits{"tap", "local", {}, 1, 1});
  }

  const Context context;
  static inline Link* last_link = nullptr;
};

const BackendType kTap{"tap", "local", 0, BackendType::make<Tap>};

// A reader that has imported its source's device memory.
struct Imported {
  Imported() {
    link(reader, source, {"tap", "ipc", "local"});
    source.fill(1);
    CHECK(reader.finish(pull({from, first(kNbytes)})).ok());
    CHECK(std::equal(&source.bytes[0], &source.bytes[kNbytes], &reader.bytes[0]));
    CHECK(reader.core.stats().at("fake_pinned_nbytes") == 0);
  }
  ~Imported() { reader.core.stop(), source.core.stop(); }

  Event pull(End src) {
    return reader.core.pull(reader.link, std::move(src), {to.grant, first(kNbytes)}, "", kTimeout);
  }

  Watched source, reader;
  const MemoryDescriptor from = MemoryDescriptor::parse(source.half(0, kFake0).encoded());
  const MemoryDescriptor to = reader.half(0, kFake0);
};

void check_forgetting_the_highest_id() {
  Imported pair;
  {
    Monitor::Lock lock(pair.source.core.monitor());
    Tap::last_link->send(Frame::kForget, UINT64_MAX);
  }
  CHECK(pair.reader.finish(pair.pull({pair.from, first(kNbytes)})).ok());
}

void check_a_descriptor_that_outgrows_its_import() {
  Imported pair;
  MemoryDescriptor grown = pair.from;
  auto tensors = grown.memory->tensors;
  tensors[0].high *= 2;
  grown.memory = std::make_shared<Memory>(grown.memory->id, 0, tensors, kFake0);
  const Event pull = pair.pull({grown, bytes_at(kNbytes, kNbytes)});
  CHECK(pull.kind == Event::Kind::kEnded && pull.status.code == Code::kInvalid);
}

void check_stopping_during_a_pull(bool at_source) {
  Imported pair;
  const Event pull = pair.pull({pair.from, first(kNbytes)});
  (at_source ? pair.source : pair.reader).core.stop();
  const Status status = pair.reader.finish(pull);
  CHECK(status.ok() || status.code == Code::kPeerLost || status.code == Code::kNotFound);
}

}  // namespace

void test_second_runtime() {
  check_copies();
  for (const Device to : {kFake0, Device()}) check_revoking_a_backlog(to);
  check_events();
  check_ipc_handles();
  check_forgetting_the_highest_id();
  check_a_descriptor_that_outgrows_its_import();
  for (const bool at_source : {false, true}) check_stopping_during_a_pull(at_source);
  CHECK(fake.called.size() == 19);  // All but `kind` and `locate`, and four destructors.
}

}  // namespace kvflow::testing
