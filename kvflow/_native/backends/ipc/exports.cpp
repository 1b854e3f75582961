#include "backends/ipc/exports.h"

#include <poll.h>

namespace kvflow {
namespace {

constexpr Seconds kMaxOutlasting = 3;

}  // namespace

std::shared_ptr<Exports::Export> Exports::export_of(uint64_t memory, Npu*& npu) {
  const auto grant = grants_.find(memory);
  if (grant->memory().id != memory || grant->memory().device.on_host())
    throw malformed("a request to export host memory");
  npu = &device_(grant->memory().device.index);
  std::shared_ptr<Export>& known = exports_[memory];
  if (known) return known;
  known.reset(new Export, [npu](Export* last) {
    npu->offload([last] { last->keys.close(); }, [last](const Status&) { delete last; });
  });
  known->hold.take(grant, [this, memory](const Status&) { exports_.erase(memory); });
  return known;
}

void Exports::serve(Link& link, uint64_t id, Reader& body) {
  if (recalled_) throw Failure(Code::kDevice, "the engine is closing");
  const auto memory = body.get<uint64_t>();
  const auto pid = body.get<int32_t>();
  importers_.try_emplace(link.id(), reactor_, body.get<LivenessPipe::Name>());
  Npu* npu = nullptr;
  const auto exported = export_of(memory, npu);
  const auto claim = std::make_shared<Claim>(link.shared_from_this(), "");
  link.adopt(claim, id);
  recalls_[claim.get()] = [&link, memory] { link.send(Frame::kForget, memory); };
  claim->on_settled = [this, &link, exported](Claim& settled) {
    recalls_.erase(&settled);
    if (!settled.outcome.status.ok() && link.hung_up()) importers_.at(link.id()).unclosed.push_back(exported);
    report_if_recalled();
  };
  const auto keys = std::make_shared<std::vector<IpcKey>>();
  npu->offload(
      [exported, keys, pid, whole = grants_.find(memory)->descriptor().memory] {
        exported->keys.export_all(*whole);
        exported->keys.allow(pid);
        *keys = exported->keys.keys;
      },
      [claim, keys](const Status& status) {
        if (!status.ok()) claim->conclude(status);
        if (!claim->concluded()) claim->grant(Buffer().put_array(*keys).view());
      });
}

void Exports::outlast(uint64_t link) {
  const auto found = importers_.find(link);
  if (found == importers_.end()) return;
  Importer& importer = found->second;
  if (importer.unclosed.empty()) return let_go(link);
  importer.patience.set(now() + kMaxOutlasting, [this, link] { let_go(link); });
  // If it cannot be watched, the timer alone ends the wait.
  attempt([&] {
    reactor_.poller().watch(importer.lifeline.get(), EPOLLIN, [this, link, fd = importer.lifeline.get()] {
      if (pollfd watched{fd, POLLIN, 0}; ::poll(&watched, 1, 0) > 0) let_go(link);
    });
  });
}

void Exports::let_go(uint64_t link) {
  reactor_.poller().forget(importers_.at(link).lifeline.get());
  importers_.erase(link);
  report_if_recalled();
}

void Exports::abandon() {
  while (!importers_.empty()) let_go(importers_.begin()->first);
}

void Exports::report_if_recalled() {
  const auto closed = [](const auto& each) { return each.second.unclosed.empty(); };
  if (recalled_ && recalls_.empty() && std::all_of(importers_.begin(), importers_.end(), closed)) recalled_();
}

void Exports::recall(std::function<void()> done) {
  recalled_ = std::move(done);
  for (const auto& [claim, ask] : recalls_) ask();
  report_if_recalled();
}

}  // namespace kvflow
