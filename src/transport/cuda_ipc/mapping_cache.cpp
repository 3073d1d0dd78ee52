#include "transport/cuda_ipc/mapping_cache.hpp"

#include "base/error.hpp"

namespace wpl::cuda_ipc {
namespace {

using Place = MappingCache::Place;

bool same_owner(const Place& a, const Place& b) {
  return std::get<0>(a) == std::get<0>(b) && std::get<1>(a) == std::get<1>(b);
}
Device device_of(const Place& place) { return std::get<2>(place); }
std::uint64_t base_of(const Place& place) { return std::get<3>(place); }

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
  const Place place{owner.words[0], owner.words[1], device, key.base};
  if (const auto found = mappings_.find(place);
      found != mappings_.end() && found->second.id == key.id) {
    Mapping& mapping = found->second;
    if (mapping.users++ == 0) {
      leave_idle(mapping);
    }
    return mapping;
  }
  close_overlapping(place, key.bytes);
  Mapping& mapping = mappings_[place] = {{}, place, key.id, key.bytes, nullptr, 1, false};
  try {
    mapping.base = open(device, key.handle);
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
           base_of(old.place) <= base_of(place) + (bytes - 1) &&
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

std::byte* MappingCache::open(Device device, const ShareHandle& handle) {
  try {
    return accelerator_->open(device, handle);
  } catch (const Error& error) {
    if (error.status() != WPL_ERR_RESOURCE || idle_.empty()) {
      throw;
    }
  }
  while (!idle_.empty()) {
    close_idle(*idle_.front());
  }
  return accelerator_->open(device, handle);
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

void MappingCache::forget(const Secret& owner) noexcept {
  const std::lock_guard lock(mutex_);
  const Place first{owner.words[0], owner.words[1], kHost, 0};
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
  accelerator_->close(device_of(place), mapping.base);
  mappings_.erase(place);
}

}  // namespace wpl::cuda_ipc
