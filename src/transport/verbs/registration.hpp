// The ways to register memory. Each function throws an Error that says why it could not.
#pragma once

#include <warpline/warpline.h>

#include <cstdint>
#include <memory>
#include <span>

#include "accel/accelerator.hpp"
#include "transport/registration.hpp"
#include "transport/verbs/domain.hpp"

namespace wpl::verbs {

/// Added to kWrittenByPeer: the peer signals with atomics, so the memory has strict PCIe ordering.
inline constexpr unsigned kAddedToByPeer = 16;

/// An MR in one domain. Its iovas are the process's own addresses, unless it was registered with
/// kLasting.
class MemoryRegion {
 public:
  using Extent = Registration::Extent;

  MemoryRegion(const Domain& domain, Owned<ibv_mr> mr, const Extent& facts, std::uint64_t iova)
      : extent(facts),
        lkey(mr->lkey),
        rkey(mr->rkey),
        shift(iova - facts.start),
        domain_(domain),
        mr_(std::move(mr)) {}

  /// Registration has the rules of these two.
  void revoke() const noexcept { mr_.reset(); }
  void prefetch(std::span<std::byte> range) const;

  [[nodiscard]] std::uint64_t iova_of(const std::byte* address) const noexcept {
    return reinterpret_cast<std::uintptr_t>(address) + shift;
  }

  const Extent extent;
  /// Once the MR is revoked, another may get these keys, but never its iovas.
  const std::uint32_t lkey;
  const std::uint32_t rkey;
  const std::uint64_t shift;  ///< From an address to its iova.

 private:
  [[nodiscard]] int advise(std::span<std::byte> slice, bool for_writing) const;

  const Domain& domain_;
  mutable Owned<ibv_mr> mr_;
};

using RegionPin = std::shared_ptr<const MemoryRegion>;

[[nodiscard]] RegionPin register_pinned(const Domain& domain, std::span<std::byte> range,
                                        unsigned uses);

/// The result has only those of `uses` that the NIC can serve on demand.
[[nodiscard]] RegionPin register_on_demand(const Domain& domain, std::span<std::byte> range,
                                           unsigned uses);
[[nodiscard]] RegionPin register_address_space(const Domain& domain);

[[nodiscard]] RegionPin register_dma_buf(const Domain& domain, const Piece& piece, unsigned uses,
                                         RegionRequest::DmaBuf dma_buf);

/// Registers GPU memory as a dma-buf, or else through the peer-memory module.
[[nodiscard]] RegionPin register_gpu(const Domain& domain, Accelerator& accelerator,
                                     const Piece& piece, unsigned uses);

/// Where the memory of an MR came from, so that it can be registered in another domain.
struct MemorySource {
  Accelerator* accelerator = nullptr;  ///< It is set for a GPU's memory that the library exports.
  Device device = kHost;
  Fd dma_buf;  ///< It is set if the caller gave one.
  std::uint64_t dma_buf_offset = 0;
};

/// Registers the memory of `first` in another domain, in the same way and at the same iovas.
[[nodiscard]] RegionPin register_again(const Domain& domain, const MemoryRegion& first,
                                       const MemorySource& source);

}  // namespace wpl::verbs
