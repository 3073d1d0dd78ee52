#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <mutex>
#include <optional>
#include <set>
#include <unordered_map>
#include <vector>

#include "accel/accelerator.hpp"
#include "base/deadline.hpp"
#include "transport/registration.hpp"

namespace wpl {

/// The registration cache. It finds an MR for a buffer: a region's, a cached one, or a new one.
/// Thread-safe.
///
/// Nothing tells us when host memory is unmapped, so outside regions it is registered for one
/// message at a time. A GPU allocation has an id that is never reused, and so has a run of chunks,
/// so those are cached.
class RegistrationCache {
 public:
  RegistrationCache(Registrar& registrar, Accelerator* accelerator)
      : registrar_(registrar), accelerator_(accelerator) {}

  [[nodiscard]] std::unique_ptr<NicRegion> add_region(const RegionRequest& request);
  [[nodiscard]] std::unique_ptr<NicRegion> add_address_space();

  [[nodiscard]] Mover::Cost cost(const Piece& piece, Use use);

  /// Throws an Error that says why the piece cannot be registered. A new MR is made for `ports`.
  [[nodiscard]] Pin pin(const Piece& piece, Use use, PortSet ports);

  /// A dma-buf keeps its memory after the application has freed it. This drops the cached
  /// registrations of such memory, if it is time to look, and returns how long until it next is.
  [[nodiscard]] Duration drop_freed() noexcept;
  void drop_idle() noexcept;

  /// Null if the context has no accelerator.
  [[nodiscard]] Accelerator* accelerator() const noexcept { return accelerator_; }

 private:
  class Region;

  struct Cached {
    Allocation allocation;
    Pin pin;
    /// Why it can never be registered. With no pin and no refusal, the NIC had no room for it.
    std::optional<Error> refusal;
    std::uint64_t last_use;
  };

  /// Returns what would be cached for a piece of GPU memory, if anything.
  [[nodiscard]] std::optional<Allocation> find_cacheable(const Piece& piece) const;
  /// Returns the ids of those allocations that have been freed. It asks the driver about each.
  [[nodiscard]] std::vector<std::uint64_t> find_freed(
      std::span<const Allocation> allocations) const;

  // The caller holds the mutex.
  [[nodiscard]] Pin find_region(const Piece& piece, Use use) const;
  [[nodiscard]] Pin find_cached(std::uint64_t id);
  [[nodiscard]] Pin register_evicting(const Piece& piece, unsigned uses, PortSet ports);
  [[nodiscard]] Pin cache(const Allocation& allocation, PortSet ports);
  [[nodiscard]] std::vector<Allocation> list_cached() const;
  void erase_freed(std::span<const std::uint64_t> ids) noexcept;
  bool erase_idle() noexcept;

  Registrar& registrar_;
  Accelerator* const accelerator_;
  std::mutex mutex_;
  std::multimap<std::uintptr_t, Pin> regions_;  ///< By start.
  std::multiset<std::uint64_t> region_lengths_;
  Pin address_space_;
  std::size_t address_space_regions_ = 0;
  std::unordered_map<std::uint64_t, Cached> cache_;  ///< By allocation id.
  std::uint64_t uses_ = 0;
  Deadline next_look_{Duration::zero()};
};

/// Lets a link's async task call RegistrationCache::drop_freed for just as long as any GPU memory
/// is cached.
class CacheWatch {
 public:
  CacheWatch(RegistrationCache& mr_cache, AsyncTaskRunner& async_tasks)
      : mr_cache_(mr_cache), async_tasks_(async_tasks) {}

  /// Call it after anything that may have added to the cache.
  void start() noexcept;

  /// The async task calls it. Returns how long until the next call is due.
  [[nodiscard]] Duration run() noexcept;

 private:
  RegistrationCache& mr_cache_;
  AsyncTaskRunner& async_tasks_;
  std::atomic<bool> is_on_{false};
};

}  // namespace wpl
