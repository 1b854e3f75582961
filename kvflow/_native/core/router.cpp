#include "core/router.h"

namespace kvflow {

using Mode = Mover::Mode;

size_t description_nbytes(const End& src) {
  return src.plan.encoded_nbytes() + src.descriptor.memory->tensors.size() * sizeof(Tensor);
}

void Router::set_staging(std::shared_ptr<Mover> for_devices, std::shared_ptr<Mover> for_host) {
  all_.push_back(device_staging_ = std::move(for_devices));
  all_.push_back(host_staging_ = std::move(for_host));
}

void Router::prefer(std::shared_ptr<Mover> mover) {
  if (mover->supports({}, {})) for_host_.insert(for_host_.begin(), mover);
  direct_.insert(direct_.begin(), mover);
  all_.insert(all_.begin(), std::move(mover));
}

Route Router::route(Move& move) const {
  const End &src = move.src, &dst = move.dst;
  if (src.descriptor.memory) {
    if (src.nbytes() != dst.nbytes()) throw malformed("two sides of different sizes");
    src.plan.check(*src.descriptor.memory);
  }
  for (const auto& mover : direct_) {
    if (!mover->supports(src.device(), dst.device()) || !mover->usable()) continue;
    if (mover->needs_packing(src) || mover->needs_bounce(dst))
      return {host_staging_.get(), fits_inline(src, dst)};
    if (!mover->attach(move)) continue;
    return {mover.get(), mover->traits().mode != Mode::kUnattended && fits_inline(src, dst)};
  }
  return {device_staging_->attach(move) ? device_staging_.get() : nullptr, fits_inline(src, dst)};
}

Protocol Router::push_protocol(const End& src, const End& dst, bool complete) const {
  // Being read in place saves three copies, at the cost of a system call and of describing the source.
  const bool worth_reading = complete && src.pinnable() && preferred().traits().mode == Mode::kUnattended &&
                             src.nbytes() > (16 << 10) + 4 * description_nbytes(src);
  if (fits_inline(src, dst) && !worth_reading) return Protocol::kInline;
  return has_one_sided() || !src.device().on_host() ? Protocol::kDescribed : Protocol::kRequested;
}

bool Router::fits_inline(const End& src, const End& dst) const {
  // Where the best back end is a NIC, the bytes stay off the control connection.
  return src.nbytes() <= kSmallNbytes && src.device().on_host() && dst.device().on_host() &&
         current().traits().mode != Mode::kOneSided;
}

const Mover& Router::current() const {
  return **std::find_if(for_host_.begin(), for_host_.end() - 1, [](auto& mover) { return mover->usable(); });
}

const char* Router::transport() const {
  const auto best =
      std::find_if(direct_.begin(), direct_.end() - 1, [](auto& mover) { return mover->usable(); });
  return (*best)->traits().transport;
}

std::shared_ptr<Mover> Router::two_sided() const {
  const bool found = !for_host_.empty() && for_host_.back()->traits().mode == Mode::kTwoSided;
  return found ? for_host_.back() : nullptr;
}

bool Router::has_one_sided() const {
  return std::any_of(direct_.begin(), direct_.end(),
                     [](auto& mover) { return mover->traits().mode != Mode::kTwoSided; });
}

Mover& Router::named(std::string_view name) const {
  for (const auto& mover : all_) {
    if (mover->traits().name == name) return *mover;
  }
  throw malformed("a call for a back end that the link lacks");
}

}  // namespace kvflow
