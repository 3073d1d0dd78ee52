#pragma once

#include <array>
#include <atomic>
#include <mutex>
#include <optional>

#include "transport/verbs/domains.hpp"
#include "transport/verbs/registration.hpp"
#include "transport/verbs/wire.hpp"

namespace wpl::verbs {

/// One range of memory with an MR on each port that has had to carry it, since a port cannot use
/// another's. All the MRs have the same iovas. It is thread-safe.
class RegionSet final : public Registration {
 public:
  /// `first` is the MR on the port `port`.
  RegionSet(Domains& domains, std::size_t port, RegionPin first, MemorySource source);

  /// Registers the memory on those of the ports that lack it, as far as they take it. Throws Error
  /// only if none of them has it then.
  void extend_to(PortSet wanted) const;

  [[nodiscard]] PortSet ports() const noexcept { return ports_.load(std::memory_order_acquire); }

  /// The port must be among ports().
  [[nodiscard]] const MemoryRegion& on(std::size_t port) const noexcept { return *mrs_[port]; }

  [[nodiscard]] RemoteKey remote_key(std::uint32_t epoch) const noexcept;

  [[nodiscard]] NicKey lasting_key() const noexcept override;
  void revoke() const noexcept override;
  void prefetch(std::span<std::byte> range) const override;

 private:
  void add(std::size_t port) const;

  Domains& domains_;
  const MemoryRegion& first_;
  const MemorySource source_;
  mutable std::mutex mutex_;
  mutable std::array<RegionPin, kMostPorts> mrs_;
  mutable std::atomic<PortSet> ports_;
  /// A port that has failed is left alone for a while if another can carry the memory.
  mutable PortSet failed_ = 0;
  mutable Deadline next_attempt_{Duration::zero()};
  mutable bool is_revoked_ = false;
};

}  // namespace wpl::verbs
