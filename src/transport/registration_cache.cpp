#include "transport/registration_cache.hpp"

#include <algorithm>

#include "base/error.hpp"
#include "transport/chunk_run.hpp"

namespace wpl {
namespace {

/// From this size on, registering a buffer for one message should cost no more than copying it. It
/// is one huge page, and an estimate: it has not been measured on a NIC.
constexpr std::uint64_t kWorthRegisteringBytes = std::uint64_t{2} << 20;

constexpr std::size_t kMostCached = 1024;
constexpr Duration kLookingPeriod = std::chrono::milliseconds(100);

/// Pools and virtual ranges can have other memory behind them while their id stays the same.
bool has_lasting_id(const Allocation& allocation) { return allocation.shareable; }

bool has_chunks(const Allocation& allocation) {
  return allocation.kind == Allocation::Kind::kChunks;
}

}  // namespace

class RegistrationCache::Region final : public NicRegion {
 public:
  /// The caller holds the registration cache's mutex.
  Region(RegistrationCache& mr_cache, Pin pin) : mr_cache_(mr_cache), pin_(std::move(pin)) {
    if (is_address_space()) {
      mr_cache_.address_space_ = pin_;
      ++mr_cache_.address_space_regions_;
    } else {
      mr_cache_.region_lengths_.insert(pin_->extent.bytes);
      entry_ = mr_cache_.regions_.emplace(pin_->extent.start, pin_);
    }
  }
  Region(const Region&) = delete;
  Region& operator=(const Region&) = delete;

  // A window's key must stop working now. Messages that still use the MR are then streamed.
  ~Region() override {
    if (has_given_key_) {
      pin_->revoke();
    }
    const std::lock_guard lock(mr_cache_.mutex_);
    if (!is_address_space()) {
      mr_cache_.regions_.erase(entry_);
      mr_cache_.region_lengths_.erase(mr_cache_.region_lengths_.find(pin_->extent.bytes));
    } else if (--mr_cache_.address_space_regions_ == 0) {
      mr_cache_.address_space_.reset();
    }
  }

  [[nodiscard]] wpl_registration kind() const noexcept override { return pin_->extent.kind; }

  [[nodiscard]] NicKey key() const noexcept override {
    const NicKey key = pin_->lasting_key();
    has_given_key_ |= key.readable != 0 || key.writable != 0;
    return key;
  }

  void prefetch(std::span<std::byte> range) const override { pin_->prefetch(range); }

 private:
  [[nodiscard]] bool is_address_space() const noexcept { return pin_->extent.bytes == SIZE_MAX; }

  RegistrationCache& mr_cache_;
  const Pin pin_;
  mutable bool has_given_key_ = false;
  std::multimap<std::uintptr_t, Pin>::iterator entry_;
};

std::unique_ptr<NicRegion> RegistrationCache::add_region(const RegionRequest& request) {
  const Piece& piece = request.piece;
  const unsigned uses = (request.read_only ? kSourceUses : kAllUses) | kLasting;
  Pin pin;
  if (request.dma_buf) {
    if (piece.allocation.device != kHost) {
      accelerator_->check_nic_access(piece.allocation.device, piece.data);
    }
    pin = registrar_.pin_dma_buf(piece, uses, *request.dma_buf);
  } else if (request.on_demand) {
    pin = registrar_.pin_on_demand({piece.data, piece.bytes}, uses);
  } else if (piece.allocation.device == kHost) {
    pin = registrar_.pin_host({piece.data, piece.bytes}, uses, {});
  }
  const std::lock_guard lock(mutex_);
  return std::make_unique<Region>(*this, pin ? pin : register_evicting(piece, uses, {}));
}

std::unique_ptr<NicRegion> RegistrationCache::add_address_space() {
  const std::lock_guard lock(mutex_);
  return std::make_unique<Region>(*this,
                                  address_space_ ? address_space_ : registrar_.pin_address_space());
}

Pin RegistrationCache::find_region(const Piece& piece, Use use) const {
  const auto address = reinterpret_cast<std::uintptr_t>(piece.data);
  const Allocation& allocation = piece.allocation;
  // Regions may overlap, so any that starts within the longest one's length may be the one.
  for (auto next = regions_.upper_bound(address); next != regions_.begin();) {
    const Pin& pin = (--next)->second;
    if (address - pin->extent.start >= *region_lengths_.rbegin()) {
      break;
    }
    const bool reallocated =
        has_lasting_id(allocation) && pin->extent.allocation_id != allocation.id;
    const bool same_kind = (pin->extent.allocation_id == 0) == (allocation.device == kHost);
    if (pin->serves(piece, use) && same_kind && !reallocated && !pin->is_revoked()) {
      return pin;
    }
  }
  const bool is_paged =
      allocation.device == kHost && address_space_ && address_space_->serves(piece, use);
  return is_paged ? address_space_ : nullptr;
}

Pin RegistrationCache::find_cached(std::uint64_t id) {
  const auto cached = cache_.find(id);
  if (cached == cache_.end()) {
    return nullptr;
  }
  if (cached->second.pin && cached->second.pin->is_revoked()) {
    cache_.erase(cached);
    return nullptr;
  }
  cached->second.last_use = ++uses_;
  return cached->second.pin;
}

std::optional<Allocation> RegistrationCache::find_cacheable(const Piece& piece) const {
  if (has_chunks(piece.allocation)) {
    return find_chunk_run(*accelerator_, piece);
  }
  return has_lasting_id(piece.allocation) ? std::optional(piece.allocation) : std::nullopt;
}

// Chunks are taken to be worth it unseen, since listing them asks the driver about each.
Mover::Cost RegistrationCache::cost(const Piece& piece, Use use) {
  const std::lock_guard lock(mutex_);
  const Allocation& allocation = piece.allocation;
  if (find_region(piece, use) || (has_lasting_id(allocation) && find_cached(allocation.id))) {
    return Mover::Cost::kNothing;
  }
  const auto cached = cache_.find(allocation.id);
  // A refusal is quick to repeat, and must not pass for a choice by cost.
  const bool is_kept = cached == cache_.end() ? has_lasting_id(allocation) || has_chunks(allocation)
                                              : cached->second.refusal.has_value();
  return is_kept || piece.bytes >= kWorthRegisteringBytes ? Mover::Cost::kLess : Mover::Cost::kMore;
}

Pin RegistrationCache::pin(const Piece& piece, Use use, PortSet ports) {
  std::unique_lock lock(mutex_);
  if (Pin found = find_region(piece, use)) {
    return found;
  }
  if (piece.allocation.device == kHost) {
    lock.unlock();
    return registrar_.pin_host({piece.data, piece.bytes}, use, ports);
  }
  const std::optional<Allocation> cacheable = find_cacheable(piece);
  if (Pin found = cacheable ? find_cached(cacheable->id) : nullptr) {
    return found;
  }
  registrar_.check_gpu_calls();  // First, since the cache would keep the refusal.
  Pin whole = cacheable ? cache(*cacheable, ports) : nullptr;
  return whole ? whole : register_evicting(piece, use, ports);
}

// Returns null if there is no room for all of the allocation.
Pin RegistrationCache::cache(const Allocation& allocation, PortSet ports) {
  if (const auto known = cache_.find(allocation.id); known != cache_.end()) {
    if (known->second.refusal) {
      throw Error(*known->second.refusal);
    }
    return nullptr;
  }
  erase_freed(find_freed(list_cached()));
  if (cache_.size() >= kMostCached) {
    cache_.erase(std::ranges::min_element(
        cache_, [](auto& a, auto& b) { return a.second.last_use < b.second.last_use; }));
  }
  try {
    Pin pin =
        register_evicting({allocation.base, allocation.bytes, 0, allocation}, kAllUses, ports);
    cache_.emplace(allocation.id, Cached{allocation, pin, std::nullopt, ++uses_});
    return pin;
  } catch (const Error& error) {
    if (error.status() == WPL_ERR_RESOURCE) {
      cache_.emplace(allocation.id, Cached{allocation, nullptr, std::nullopt, ++uses_});
      return nullptr;
    }
    cache_.emplace(allocation.id, Cached{allocation, nullptr, error, ++uses_});
    throw;
  }
}

Pin RegistrationCache::register_evicting(const Piece& piece, unsigned uses, PortSet ports) {
  try {
    return registrar_.pin_gpu(piece, uses, ports);
  } catch (const Error& error) {
    if (error.status() != WPL_ERR_RESOURCE || !erase_idle()) {
      throw;
    }
  }
  return registrar_.pin_gpu(piece, uses, ports);
}

std::vector<Allocation> RegistrationCache::list_cached() const {
  std::vector<Allocation> allocations;
  allocations.reserve(cache_.size());
  for (const auto& [id, cached] : cache_) {
    allocations.push_back(cached.allocation);
  }
  return allocations;
}

std::vector<std::uint64_t> RegistrationCache::find_freed(
    std::span<const Allocation> allocations) const {
  std::vector<std::uint64_t> ids;
  for (const Allocation& each : allocations) {
    Allocation now;
    const bool is_live = has_chunks(each)
                             ? is_chunk_run_live(*accelerator_, each)
                             : accelerator_->locate(each.base, now) && now.id == each.id;
    if (!is_live) {
      ids.push_back(each.id);
    }
  }
  return ids;
}

void RegistrationCache::erase_freed(std::span<const std::uint64_t> ids) noexcept {
  bool made_room = false;
  for (const std::uint64_t id : ids) {
    const auto freed = cache_.extract(id);
    made_room |= freed && freed.mapped().pin;
  }
  if (made_room) {
    std::erase_if(cache_, [](auto& entry) { return !entry.second.pin && !entry.second.refusal; });
  }
}

bool RegistrationCache::erase_idle() noexcept {
  return std::erase_if(cache_, [](auto& entry) { return entry.second.pin.use_count() == 1; }) != 0;
}

// The driver is asked without the lock, so that messages need not wait for its answers.
Duration RegistrationCache::drop_freed() noexcept {
  std::unique_lock lock(mutex_, std::try_to_lock);
  if (!lock) {
    return kLookingPeriod;
  }
  if (next_look_.passed()) {
    next_look_ = Deadline(kLookingPeriod);
    try {
      const std::vector<Allocation> cached = list_cached();
      lock.unlock();
      const std::vector<std::uint64_t> freed = find_freed(cached);
      if (!lock.try_lock()) {
        return kLookingPeriod;
      }
      erase_freed(freed);
    } catch (...) {
      if (!lock && !lock.try_lock()) {
        return kLookingPeriod;
      }
      erase_idle();  // The driver has failed.
    }
  }
  return cache_.empty() ? kForever : next_look_.left();
}

void RegistrationCache::drop_idle() noexcept {
  const std::lock_guard lock(mutex_);
  erase_idle();
}

void CacheWatch::start() noexcept {
  if (!is_on_.load() && !is_on_.exchange(true)) {
    async_tasks_.nudge();
  }
}

Duration CacheWatch::run() noexcept {
  if (!is_on_.exchange(false)) {
    return kForever;
  }
  const Duration left = mr_cache_.drop_freed();
  if (left != kForever) {
    is_on_ = true;
  }
  return left;
}

}  // namespace wpl
