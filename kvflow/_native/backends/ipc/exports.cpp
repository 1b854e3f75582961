#include "backends/ipc/exports.h"

#include <poll.h>

namespace kvflow {
namespace {

constexpr Seconds kImporterTimeout = 3;

}  // namespace

std::shared_ptr<Exports::Export> Exports::export_of(const std::shared_ptr<Grant>& grant) {
  const uint64_t memory = grant->memory().id;
  if (const auto known = exports_.find(memory); known != exports_.end()) return known->second;
  DeviceMover& device = devices_[grant->memory().device];
  const std::shared_ptr<Export> made(new Export{IpcHandles(device.context()), {}}, [&device](Export* last) {
    device.offload([last] { last->handles.close(); }, [last](const Status&) { delete last; });
  });
  made->hold.take(grant, [this, memory](const Status&) { exports_.erase(memory); });
  return exports_[memory] = made;
}

void Exports::serve(Link& link, PeerFiles& files, uint64_t id, Reader& body) {
  if (devices_.empty()) throw malformed("a request to export host memory");
  if (closing_) throw Failure(Code::kPeerLost, "the engine is closing");
  const auto memory = body.get<uint64_t>();
  const std::string importer_id(body.get_text());
  importers_.try_emplace(link.id(), reactor_, files, body.get<LivenessPipe::Name>());
  const auto grant = grants_.find(memory);
  const auto whole = grant->descriptor().memory;
  if (whole->id != memory || whole->device.on_host()) throw malformed("a request to export host memory");
  const auto exported = export_of(grant);
  const auto claim = std::make_shared<Claim>(link.shared_from_this());
  link.adopt(claim, id);
  recalls_[claim.get()] = [&link, memory] { link.send(Frame::kForget, memory); };
  claim->on_settled = [this, &link, exported](Claim& settled) {
    recalls_.erase(&settled);
    if (!settled.outcome.status.ok() && link.hung_up()) importers_.at(link.id()).unclosed.push_back(exported);
    report_if_recalled();
  };
  const auto reply = std::make_shared<Buffer>();
  devices_[whole->device].offload(
      [exported, reply, importer_id, whole] { exported->handles.export_to(importer_id, *whole, *reply); },
      [claim, reply](const Status& status) {
        if (!status.ok()) claim->conclude(status);
        if (!claim->concluded()) claim->grant(reply->view());
      });
}

void Exports::link_ended(uint64_t link) {
  const auto found = importers_.find(link);
  if (found == importers_.end()) return;
  Importer& importer = found->second;
  if (importer.unclosed.empty()) return drop_importer(link);
  importer.timeout.set(now() + kImporterTimeout, [this, link] { drop_importer(link); });
  // If it cannot be watched, the timer alone ends the wait.
  attempt([&] {
    reactor_.poller().watch(importer.pipe.get(), EPOLLIN, [this, link, fd = importer.pipe.get()] {
      if (pollfd watched{fd, POLLIN, 0}; ::poll(&watched, 1, 0) > 0) drop_importer(link);
    });
  });
}

void Exports::drop_importer(uint64_t link) {
  reactor_.poller().forget(importers_.at(link).pipe.get());
  importers_.erase(link);
  report_if_recalled();
}

void Exports::abandon() {
  while (!importers_.empty()) drop_importer(importers_.begin()->first);
}

void Exports::report_if_recalled() {
  const auto closed = [](const auto& each) { return each.second.unclosed.empty(); };
  if (recalled_ && recalls_.empty() && std::all_of(importers_.begin(), importers_.end(), closed))
    std::exchange(recalled_, nullptr)();
}

void Exports::recall(std::function<void()> done) {
  closing_ = true;
  recalled_ = std::move(done);
  for (const auto& [claim, ask] : recalls_) ask();
  report_if_recalled();
}

}  // namespace kvflow
