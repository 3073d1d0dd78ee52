#include "transport/verbs/region_set.hpp"

#include <bit>
#include <cstring>

#include "base/error.hpp"

namespace wpl::verbs {

RegionSet::RegionSet(Domains& domains, std::size_t port, RegionPin first, MemorySource source)
    : Registration(first->extent),
      domains_(domains),
      first_(*first),
      source_(std::move(source)),
      ports_(PortSet{1} << port) {
  mrs_[port] = std::move(first);
}

void RegionSet::add(std::size_t port) const {
  if (is_revoked_) {
    throw Error(WPL_ERR_CANCELLED, "its region has been destroyed");
  }
  mrs_[port] = register_again(domains_[port], first_, source_);
  ports_.fetch_or(PortSet{1} << port, std::memory_order_release);  // The acquire is in ports().
}

void RegionSet::extend_to(PortSet wanted) const {
  constexpr Duration kPauseAfterFailure = std::chrono::seconds(10);
  if ((wanted & ~ports()) == 0) {
    return;
  }
  const std::lock_guard lock(mutex_);
  if ((wanted & ports()) == 0 || next_attempt_.passed()) {
    failed_ = 0;
  }
  for (PortSet left = wanted & ~ports() & ~failed_; left != 0;) {
    const auto port = static_cast<std::size_t>(std::countr_zero(left));
    left &= left - 1;
    try {
      add(port);
    } catch (const Error& error) {
      if (left == 0 && (wanted & ports()) == 0) {
        throw;
      }
      failed_ |= PortSet{1} << port;
      next_attempt_ = Deadline(kPauseAfterFailure);
      domains_.log.info("a buffer will be carried by fewer ports: {}", error.what());
    }
  }
}

RemoteKey RegionSet::remote_key(std::uint32_t epoch) const noexcept {
  RemoteKey key{first_.shift, epoch, {}, 0};
  key.rkeys.fill(RemoteKey::kNone);
  for (PortSet left = ports(); left != 0; left &= left - 1) {
    const auto port = static_cast<std::size_t>(std::countr_zero(left));
    key.rkeys[port] = on(port).rkey;
  }
  return key;
}

// A window's peers use the key without asking us, so it must serve every port that they may come
// by.
NicKey RegionSet::lasting_key() const noexcept {
  if (first_.shift == 0) {
    return {};
  }
  try {
    extend_to(domains_.in_use() | ports());
  } catch (const std::exception&) {
    // A peer whose ports the key does not serve has its puts and gets relayed.
  }
  NicKey made{(extent.uses & kReadByPeer) != 0, (extent.uses & kWrittenByPeer) != 0, {}, {}};
  static_assert(sizeof made.key == RemoteKey::bytes_for(kMostPorts));
  const RemoteKey lasting = remote_key(RemoteKey::kAnyEpoch);
  std::memcpy(made.key.data(), &lasting, sizeof made.key);
  return made;
}

void RegionSet::revoke() const noexcept {
  const std::lock_guard lock(mutex_);
  is_revoked_ = true;
  for (const RegionPin& mr : mrs_) {
    if (mr) {
      mr->revoke();
    }
  }
}

void RegionSet::prefetch(std::span<std::byte> range) const {
  for (PortSet left = ports(); left != 0; left &= left - 1) {
    on(static_cast<std::size_t>(std::countr_zero(left))).prefetch(range);
  }
}

}  // namespace wpl::verbs
