#include "npu/exports.h"

namespace kvflow {

std::shared_ptr<Exports::Export> Exports::export_of(uint64_t memory, Npu*& npu) {
  const auto grant = grants_.find(memory);
  if (grant->memory().id != memory || grant->memory().place.on_host())
    throw malformed("a request to export host memory");
  npu = &device_(grant->memory().place.index);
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
  Npu* npu = nullptr;
  const auto exported = export_of(memory, npu);
  const auto claim = std::make_shared<Claim>(link.shared_from_this(), "");
  link.adopt(claim, id);
  recalls_[claim.get()] = [&link, memory] { link.send(Frame::kForget, memory); };
  claim->on_settled = [this, exported](Claim& settled) {
    recalls_.erase(&settled);
    if (recalled_ && recalls_.empty()) recalled_();
  };
  const auto keys = std::make_shared<std::vector<IpcKey>>();
  npu->offload(
      [exported, keys, pid, whole = grants_.find(memory)->exposure().memory] {
        exported->keys.export_all(*whole);
        exported->keys.allow(pid);
        *keys = exported->keys.keys;
      },
      [claim, keys](const Status& status) {
        if (!status.ok()) claim->conclude(status);
        if (!claim->concluded()) claim->grant(Buffer().put_array(*keys).view());
      });
}

void Exports::recall(std::function<void()> done) {
  recalled_ = std::move(done);
  for (const auto& [claim, ask] : recalls_) ask();
  if (recalls_.empty()) recalled_();
}

}  // namespace kvflow
