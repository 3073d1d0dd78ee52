#pragma once

#include <atomic>
#include <map>
#include <optional>
#include <span>
#include <vector>

#include "core/comm_state.hpp"
#include "core/rma/wire.hpp"
#include "sys/robust_futex.hpp"
#include "sys/shared_memory.hpp"

namespace wpl {

struct Target {
  /// False once we know that the region is gone, from its life word or from a kAnswer.
  [[nodiscard]] bool may_live() const noexcept {
    return life != nullptr ? std::atomic_ref(*life).load(std::memory_order_relaxed) != 0 : !is_gone;
  }

  /// Whether a local owner has died or closed, which can be seen before the comm hears of it.
  [[nodiscard]] bool is_owner_gone() const noexcept {
    return owner_life != nullptr && owner_life->is_released();
  }

  /// Maps the region on `device`, or tries to. Null if it is not GPU memory of a local peer, or
  /// cuda_ipc is not allowed.
  [[nodiscard]] const PeerMapping* on_device(const CommState& state, Device device);

  std::byte* mapped = nullptr;  ///< The region, if it is host memory that we have mapped.
  std::uint64_t* life = nullptr;
  const RobustFutex* owner_life = nullptr;  ///< Null unless the owner is local.
  RegionKey key{};
  bool is_gone = false;
  std::uint64_t in_flight = 0;
  /// The first failure of a detached operation, which a flush reports.
  std::optional<Error> failure;

  SharedMapping pages;
  std::optional<Error> why_unmapped;
  std::map<Device, PeerMapping> imports;
};

/// The regions of some ranks of a comm, as one rank sees them. It needs the comm lock.
class Window {
 public:
  /// The keys are those of consecutive ranks. Mapping them waits for other processes, so the caller
  /// holds no comm lock. Throws Error for a key that is not one of this comm's.
  Window(Comm& owner, const CommState& state, int first_rank, std::span<const RegionKey> keys);

  [[nodiscard]] Target* find(int rank) noexcept {
    const auto place = static_cast<std::size_t>(static_cast<unsigned>(rank) - first_rank_);
    return place < targets_.size() ? &targets_[place] : nullptr;
  }

  /// Throws Error unless the rank has a region here, which must be writable if it `writes`.
  [[nodiscard]] Target& target_of(int rank, bool writes);

  /// Throws Error unless the rank has a region here that allows the access, and both still exist.
  [[nodiscard]] Target& require(int rank, bool writes);

  /// Returns the status with which an access to the target must fail, or WPL_OK.
  [[nodiscard]] wpl_status access_status(const Target& target) const noexcept;

  /// Whether any device has mapped another process's region, or has tried to.
  [[nodiscard]] bool has_imports() const noexcept;

  [[nodiscard]] int first_rank() const noexcept { return static_cast<int>(first_rank_); }
  [[nodiscard]] std::span<Target> targets() noexcept { return targets_; }

  Comm& comm;

 private:
  void check(const RegionKey& key, int rank) const;
  void map(Target& target) const;

  const CommState& state_;
  const unsigned first_rank_;
  std::vector<Target> targets_;
};

[[nodiscard]] Error region_is_gone(int rank);

}  // namespace wpl
