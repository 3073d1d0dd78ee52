// Memory that a NIC has been given, whichever library drives it.
#pragma once

#include <warpline/warpline.h>

#include <cstdint>
#include <memory>
#include <span>

#include "transport/nic.hpp"

namespace wpl {

/// What the NIC does with our memory: access flags, which are or-ed into an `unsigned`.
enum Use : unsigned { kReadByPeer = 1, kWrittenByPeer = 2, kReadInto = 4, kWrittenFrom = 8 };
inline constexpr unsigned kSourceUses = kReadByPeer | kWrittenFrom;
inline constexpr unsigned kTargetUses = kWrittenByPeer | kReadInto;
inline constexpr unsigned kAllUses = kSourceUses | kTargetUses;

/// Added to the uses of a user's region, whose registration may be asked for lasting_key().
inline constexpr unsigned kLasting = 32;

/// A memory region (MR).
class Registration {
 public:
  struct Extent {
    wpl_registration kind;
    unsigned uses;
    std::uintptr_t start;
    std::uint64_t bytes;
    std::uint64_t allocation_id;  ///< Of GPU memory, or 0.
  };

  explicit Registration(const Extent& facts) : extent(facts) {}
  Registration(const Registration&) = delete;
  Registration& operator=(const Registration&) = delete;
  virtual ~Registration() = default;

  [[nodiscard]] bool serves(const Piece& piece, Use use) const noexcept {
    const std::uint64_t offset = reinterpret_cast<std::uintptr_t>(piece.data) - extent.start;
    return (extent.uses & use) != 0 && offset < extent.bytes &&
           piece.bytes <= extent.bytes - offset;
  }

  /// The key for a window. It is good until revoke() and opens nothing afterwards, even if the NIC
  /// reuses its rkeys. It is neither readable nor writable if that cannot be promised.
  [[nodiscard]] virtual NicKey lasting_key() const noexcept = 0;

  /// Ends the peers' access at once. Transfers that still use the MR fail.
  virtual void revoke() const noexcept = 0;

  /// True if the MR has been closed, so that the memory must be registered anew.
  [[nodiscard]] virtual bool is_revoked() const noexcept { return false; }

  /// Maps the pages of an on-demand MR ahead of their use. Throws Error.
  virtual void prefetch(std::span<std::byte> /*range*/) const {}

  const Extent extent;
};

/// Shares an MR between transfers and the region or cache that it came from, which may go first.
using Pin = std::shared_ptr<const Registration>;

/// The ways to register memory with a NIC. Thread-safe. Each throws an Error that says why it
/// failed. `ports` are those that will carry the memory, or none if that is not known yet.
class Registrar {
 public:
  [[nodiscard]] virtual Pin pin_host(std::span<std::byte> range, unsigned uses, PortSet ports) = 0;

  /// The result may have only some of `uses`.
  [[nodiscard]] virtual Pin pin_on_demand(std::span<std::byte> range, unsigned uses) = 0;
  [[nodiscard]] virtual Pin pin_address_space() = 0;
  [[nodiscard]] virtual Pin pin_dma_buf(const Piece& piece, unsigned uses,
                                        RegionRequest::DmaBuf dma_buf) = 0;
  [[nodiscard]] virtual Pin pin_gpu(const Piece& piece, unsigned uses, PortSet ports) = 0;

  /// Throws if the calling thread may not use pin_gpu just now, whatever the memory.
  virtual void check_gpu_calls() const {}

 protected:
  ~Registrar() = default;
};

}  // namespace wpl
