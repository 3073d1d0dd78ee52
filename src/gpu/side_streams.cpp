#include "gpu/side_streams.hpp"

namespace wpl {

void SideStreams::GiveBack::operator()(Side* side) const noexcept {
  const std::lock_guard lock(to->mutex_);
  side->is_taken = false;
}

SideStreams::Lease SideStreams::take(Side& side) noexcept {
  side.is_taken = true;
  return {&side, {this}};
}

SideStreams::Lease SideStreams::take_beside(Stream stream) {
  const std::optional<std::uint64_t> capture = launcher_.capture_of(stream);
  const Owner owner =
      capture ? Owner{true, *capture, stream} : Owner{false, launcher_.identify(stream), nullptr};
  std::unique_lock lock(mutex_);
  for (Side& side : sides_) {
    if (!side.is_taken && side.owner == owner) {
      return take(side);
    }
  }
  for (Side& side : sides_) {
    if (side.is_taken) {
      continue;
    }
    Lease lease = take(side);
    lock.unlock();
    if (launcher_.is_idle(side.stream.get())) {
      side.owner = owner;
      return lease;
    }
    lease.reset();
    lock.lock();
  }
  lock.unlock();
  std::list<Side> made;
  made.push_back({OwnedStream(launcher_.create_stream(), {launcher_}), owner});
  lock.lock();
  sides_.splice(sides_.end(), made);
  return take(sides_.back());
}

}  // namespace wpl
