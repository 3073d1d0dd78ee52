// The ways to register memory. Each function throws an Error that says why it could not.
#pragma once

#include <warpline/warpline.h>

#include <cstdint>
#include <memory>
#include <span>

#include "memory/accelerator.hpp"
#include "transport/nic.hpp"
#include "transport/verbs/domain.hpp"

namespace wpl::verbs {

/// What the NIC does with our memory. A set of them is an `unsigned`.
enum Use : unsigned { kReadByPeer = 1, kWrittenByPeer = 2, kReadInto = 4, kWrittenFrom = 8 };
/// Added to a set: the peer's writes do not overtake each other.
inline constexpr unsigned kInOrder = 16;
inline constexpr unsigned kSourceUses = kReadByPeer | kWrittenFrom;
inline constexpr unsigned kAllUses = kSourceUses | kWrittenByPeer | kReadInto;

/// The NIC addresses it as the process does.
struct Registration {
  mutable Owned<ibv_mr> mr;  ///< Its region may take it away, and then the keys only cause errors.
  wpl_registration kind;
  unsigned uses;
  std::uintptr_t start;
  std::uint64_t bytes;
  std::uint64_t allocation_id;  ///< Of GPU memory, or 0.
  std::uint32_t lkey = mr->lkey;
  std::uint32_t rkey = mr->rkey;

  [[nodiscard]] bool serves(const Piece& piece, Use use) const noexcept {
    const std::uint64_t offset = reinterpret_cast<std::uintptr_t>(piece.data) - start;
    return (uses & use) != 0 && offset < bytes && piece.bytes <= bytes - offset;
  }
};

/// Transfers share it with the region or the cache that it came from, which may go first.
using Pin = std::shared_ptr<const Registration>;

[[nodiscard]] Pin register_pinned(const Domain& domain, std::span<std::byte> range, unsigned uses);

/// The result has only those of `uses` that the NIC can serve on demand.
[[nodiscard]] Pin register_on_demand(const Domain& domain, std::span<std::byte> range,
                                     unsigned uses);
[[nodiscard]] Pin register_address_space(const Domain& domain);

[[nodiscard]] Pin register_dma_buf(const Domain& domain, const Piece& piece, unsigned uses,
                                   RegionRequest::DmaBuf dma_buf);

/// By dma-buf, or else through the peer-memory module.
[[nodiscard]] Pin register_gpu(const Domain& domain, Accelerator& accelerator, const Piece& piece,
                               unsigned uses);

}  // namespace wpl::verbs
