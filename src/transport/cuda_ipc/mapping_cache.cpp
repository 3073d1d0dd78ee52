#include "transport/cuda_ipc/mapping_cache.hpp"

#include <cstring>
#include <numeric>

#include "base/error.hpp"
#include "transport/lender.hpp"

namespace wpl::cuda_ipc {
namespace {

using Place = MappingCache::Place;

bool same_owner(const Place& a, const Place& b) {
  return std::get<0>(a) == std::get<0>(b) && std::get<1>(a) == std::get<1>(b);
}
Device device_of(const Place& place) { return std::get<2>(place); }
bool is_run(const Place& place) { return std::get<3>(place).has_value(); }
std::uint64_t base_of(const Place& place) { return std::get<4>(place); }

}  // namespace

MappingCache::~MappingCache() {
  while (!idle_.empty()) {
    close_idle(*idle_.front());
  }
}

MappingCache::Mapping& MappingCache::acquire(Accelerator& accelerator, const Secret& owner,
                                             Device device, const Key& key) {
  const std::lock_guard lock(mutex_);
  accelerator_ = &accelerator;
  const Place place{owner.words[0], owner.words[1], device,
                    key.chunks != 0 ? std::optional(key.id) : std::nullopt, key.base};
  if (const auto found = mappings_.find(place);
      found != mappings_.end() && found->second.id == key.id) {
    Mapping& mapping = found->second;
    if (mapping.bytes != key.bytes) {
      throw Error(WPL_ERR_PROTOCOL, "it gave two sizes for the same GPU memory");
    }
    if (mapping.users++ == 0) {
      leave_idle(mapping);
    }
    return mapping;
  }
  if (is_run(place)) {
    close_replaced(place, key.bytes);
  } else {
    close_overlapping(place, key.bytes);
  }
  Mapping& mapping = mappings_[place] = {{}, place, key.id, key.bytes, nullptr, 1, false};
  try {
    mapping.base = open_evicting(device, key);
  } catch (...) {
    mappings_.erase(place);
    throw;
  }
  return mapping;
}

// The owner has freed what was there and reused the addresses. The driver wants the old mappings
// closed before it opens the new one.
void MappingCache::close_overlapping(const Place& place, std::uint64_t bytes) {
  const auto overlaps = [&](const Mapping& old) {
    return same_owner(old.place, place) && device_of(old.place) == device_of(place) &&
           !is_run(old.place) && base_of(old.place) <= base_of(place) + (bytes - 1) &&
           base_of(place) <= base_of(old.place) + (old.bytes - 1);
  };
  auto next = mappings_.lower_bound(place);
  if (next != mappings_.begin() && overlaps(std::prev(next)->second)) {
    --next;
  }
  while (next != mappings_.end() && (next->first == place || overlaps(next->second))) {
    Mapping& old = next++->second;
    if (old.users != 0) {
      throw Error(WPL_ERR_DEVICE, "freed GPU memory at the same address is still being read");
    }
    close_idle(old);
  }
}

// The owner has mapped other chunks at the same addresses. Runs that only overlap may still be
// good, and are left to age.
void MappingCache::close_replaced(const Place& place, std::uint64_t bytes) noexcept {
  for (auto next = mappings_.begin(); next != mappings_.end();) {
    Mapping& old = next++->second;
    if (old.users == 0 && same_owner(old.place, place) &&
        device_of(old.place) == device_of(place) && base_of(old.place) == base_of(place) &&
        old.bytes == bytes) {
      close_idle(old);
    }
  }
}

std::byte* MappingCache::open(Device device, const Key& key) {
  if (key.chunks == 0) {
    return accelerator_->open(device, key.handle, key.bytes);
  }
  Ticket ticket{};
  std::memcpy(static_cast<void*>(&ticket), key.handle.data(), sizeof ticket);
  std::vector<std::uint64_t> sizes;
  const std::vector<Fd> chunks = Lender::borrow(ticket, &sizes);
  if (chunks.size() != key.chunks ||
      std::accumulate(sizes.begin(), sizes.end(), std::uint64_t{0}) != key.bytes) {
    throw Error(WPL_ERR_PROTOCOL, "it handed over other GPU chunks than it named");
  }
  return accelerator_->open_chunks(device, chunks, sizes);
}

std::byte* MappingCache::open_evicting(Device device, const Key& key) {
  try {
    return open(device, key);
  } catch (const Error& error) {
    if (error.status() != WPL_ERR_RESOURCE || idle_.empty()) {
      throw;
    }
  }
  while (!idle_.empty()) {
    close_idle(*idle_.front());
  }
  return open(device, key);
}

void MappingCache::release(Mapping& mapping) noexcept {
  const std::lock_guard lock(mutex_);
  if (--mapping.users != 0) {
    return;
  }
  idle_.push_back(mapping);
  ++idle_count_;
  idle_bytes_ += mapping.bytes;
  if (mapping.unwanted) {
    close_idle(mapping);
  }
  // The latest stays whatever its size: one large pool is how many programs allocate.
  while (idle_count_ > most_idle_ || (idle_bytes_ > most_idle_bytes_ && idle_count_ > 1)) {
    close_idle(*idle_.front());
  }
}

void MappingCache::mark_unwanted(Mapping& mapping) noexcept {
  const std::lock_guard lock(mutex_);
  mapping.unwanted = true;
}

void MappingCache::forget(const Secret& owner) noexcept {
  const std::lock_guard lock(mutex_);
  const Place first{owner.words[0], owner.words[1], kHost, std::nullopt, 0};
  for (auto next = mappings_.lower_bound(first);
       next != mappings_.end() && same_owner(next->first, first);) {
    Mapping& mapping = next++->second;
    mapping.unwanted = true;
    if (mapping.users == 0) {
      close_idle(mapping);
    }
  }
}

void MappingCache::leave_idle(Mapping& mapping) noexcept {
  idle_.remove(mapping);
  --idle_count_;
  idle_bytes_ -= mapping.bytes;
}

void MappingCache::close_idle(Mapping& mapping) noexcept {
  leave_idle(mapping);
  const Place place = mapping.place;
  if (is_run(place)) {
    accelerator_->close_chunks(device_of(place), {mapping.base, mapping.bytes});
  } else {
    accelerator_->close(device_of(place), mapping.base);
  }
  mappings_.erase(place);
}

}  // namespace wpl::cuda_ipc
