#include "core/grant.h"

#include "core/pinning.h"

namespace kvflow {

void Grant::check(const Plan& plan, Access wanted) const {
  if ((access_ & wanted) != wanted) {
    throw Failure(Code::kDenied, wanted == kWrite ? "its owner must register it with access=\"rw\""
                                                  : "its owner must register it with access=\"r\" or \"rw\"");
  }
  plan.check(memory());
  if (only_blocks_ && !plan.within(*only_blocks_)) {
    throw Failure(Code::kDenied, "the request reaches blocks that its ticket does not open");
  }
}

void Grant::finish_if_drained() {
  if (drained_ && holds_.empty()) std::exchange(drained_, nullptr)();
}

void Hold::take(std::shared_ptr<Grant> grant, Revoked revoked) {
  grant_ = std::move(grant);
  revoked_ = std::move(revoked);
  grant_->holds_.insert(this);
}

void Hold::release() {
  const auto grant = std::move(grant_);
  if (!grant) return;
  grant->holds_.erase(this);
  grant->finish_if_drained();
}

std::shared_ptr<Grant> Grants::open(uint64_t blocks, std::vector<Tensor> tensors, uint8_t access,
                                    Device device, bool pinnable) {
  for (Tensor& tensor : tensors) {
    tensor.segment = Segment::containing(tensor.address + tensor.low, tensor.address + tensor.high);
  }
  const uint64_t id = ++last_id_;
  return add(id, std::make_shared<Memory>(id, blocks, std::move(tensors), device, pinnable), access);
}

std::shared_ptr<Grant> Grants::open_buffer(const char* address, uint64_t nbytes, Device device) {
  const std::vector whole{Tensor{reinterpret_cast<uint64_t>(address), 0, static_cast<int64_t>(nbytes), {}}};
  auto grant = open(0, whole, kPrivate, device, is_pinnable(whole, device));
  ++buffers_;
  return grant;
}

std::shared_ptr<Grant> Grants::narrow(const Grant& whole, std::optional<std::vector<uint32_t>> blocks,
                                      uint8_t access) {
  auto grant = add(++last_id_ | kNarrow, whole.descriptor_.memory, access);
  if (blocks) std::sort(blocks->begin(), blocks->end());
  grant->only_blocks_ = std::move(blocks);
  grant->description = whole.description;
  return grant;
}

std::shared_ptr<Grant> Grants::add(uint64_t id, std::shared_ptr<const Memory> memory, uint8_t access) {
  MemoryDescriptor descriptor{id, grant_table_.open(id), std::move(memory)};
  return held_[id] = std::make_shared<Grant>(std::move(descriptor), access);
}

std::shared_ptr<Grant> Grants::find(uint64_t id) const {
  const auto found = held_.find(id);
  if (found == held_.end()) throw Failure(lapse(id));
  return found->second;
}

void Grants::revoke(uint64_t id, const Status& why, std::function<void()> drained) {
  const auto grant = find(id);
  held_.erase(id);
  grant_table_.close(grant->descriptor_.slot);
  // Stopping one holder may release others.
  for (Hold* hold : std::vector<Hold*>(grant->holds_.begin(), grant->holds_.end())) {
    if (grant->holds_.count(hold)) Hold::Revoked(hold->revoked_)(why);
  }
  grant->drained_ = std::move(drained);
  grant->finish_if_drained();
}

void Grants::revoke_all(const Status& why) {
  while (!held_.empty()) revoke(held_.begin()->first, why, nullptr);
  buffers_ = 0;
}

std::vector<uint64_t> Grants::memories() const {
  std::vector<uint64_t> ids;
  for (const auto& [id, grant] : held_) {
    if (id == grant->memory().id) ids.push_back(id);
  }
  return ids;
}

Status Grants::lapse(uint64_t id) {
  if (id / kNarrow == 1) return {Code::kExpired, "the ticket has ended"};
  return {Code::kNotFound, "the memory was unregistered"};
}

}  // namespace kvflow
