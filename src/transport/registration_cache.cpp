#include "transport/registration_cache.hpp"

#include <algorithm>

#include "base/error.hpp"

namespace wpl {
namespace {

/// From this size on, registering a buffer for one message should cost no more than copying it. It
/// is one huge page, and an estimate: it has not been measured on a NIC.
constexpr std::uint64_t kWorthRegisteringBytes = std::uint64_t{2} << 20;

constexpr std::size_t kMostCached = 1024;
constexpr Duration kLookingPeriod = std::chrono::milliseconds(100);

/// Pools and virtual ranges can have other memory behind them while their id stays the same.
bool is_cacheable(const Allocation& allocation) { return allocation.shareable; }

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

Pin RegistrationCache::find(const Piece& piece, Use use) {
  const auto address = reinterpret_cast<std::uintptr_t>(piece.data);
  const Allocation& allocation = piece.allocation;
  // Regions may overlap, so any that starts within the longest one's length may be the one.
  for (auto next = regions_.upper_bound(address); next != regions_.begin();) {
    const Pin& pin = (--next)->second;
    if (address - pin->extent.start >= *region_lengths_.rbegin()) {
      break;
    }
    const bool reallocated = is_cacheable(allocation) && pin->extent.allocation_id != allocation.id;
    const bool same_kind = (pin->extent.allocation_id == 0) == (allocation.device == kHost);
    if (pin->serves(piece, use) && same_kind && !reallocated && !pin->is_revoked()) {
      return pin;
    }
  }
  if (allocation.device == kHost) {
    return address_space_ && address_space_->serves(piece, use) ? address_space_ : nullptr;
  }
  const auto cached = cache_.find(allocation.id);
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

Mover::Cost RegistrationCache::cost(const Piece& piece, Use use) {
  const std::lock_guard lock(mutex_);
  if (find(piece, use)) {
    return Mover::Cost::kNothing;
  }
  const Allocation& allocation = piece.allocation;
  const auto cached = cache_.find(allocation.id);
  // A refusal is quick to repeat, and must not pass for a choice by cost.
  const bool worth = cached == cache_.end()
                         ? is_cacheable(allocation) || piece.bytes >= kWorthRegisteringBytes
                         : cached->second.refusal || piece.bytes >= kWorthRegisteringBytes;
  return worth ? Mover::Cost::kLess : Mover::Cost::kMore;
}

Pin RegistrationCache::pin(const Piece& piece, Use use, PortSet ports) {
  std::unique_lock lock(mutex_);
  if (Pin found = find(piece, use)) {
    return found;
  }
  if (piece.allocation.device == kHost) {
    lock.unlock();
    return registrar_.pin_host({piece.data, piece.bytes}, use, ports);
  }
  registrar_.check_gpu_calls();  // First, since the cache would keep the refusal.
  Pin whole = is_cacheable(piece.allocation) ? cache(piece.allocation, ports) : nullptr;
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
  erase_freed();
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

void RegistrationCache::erase_freed() {
  bool made_room = false;
  std::erase_if(cache_, [&](const auto& entry) {
    Allocation now;
    const bool freed =
        !accelerator_->locate(entry.second.allocation.base, now) || now.id != entry.first;
    made_room |= freed && entry.second.pin;
    return freed;
  });
  if (made_room) {
    std::erase_if(cache_, [](auto& entry) { return !entry.second.pin && !entry.second.refusal; });
  }
}

bool RegistrationCache::erase_idle() noexcept {
  return std::erase_if(cache_, [](auto& entry) { return entry.second.pin.use_count() == 1; }) != 0;
}

Duration RegistrationCache::drop_freed() noexcept {
  const std::unique_lock lock(mutex_, std::try_to_lock);
  if (!lock) {
    return kLookingPeriod;
  }
  if (next_look_.passed()) {
    next_look_ = Deadline(kLookingPeriod);
    try {
      erase_freed();
    } catch (...) {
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
