#include "registrations.hpp"

#include "error.hpp"

namespace mp {
namespace {

/// It outlives a session, lest a handle from before mp_finalize pass for a new one.
uint32_t last_key = 0;

}  // namespace

Region make_region(const void* data, size_t bytes) {
  wpl_region* region = nullptr;
  check(wpl_region_create(nullptr, data, bytes, nullptr, &region));
  return Region(region);
}

mp_reg_t Registrations::add(const void* data, size_t bytes, uint64_t flags) {
  Entry entry{nullptr, reinterpret_cast<uintptr_t>(data), bytes};
  if (flags == IBV_EXP_ACCESS_ON_DEMAND) {
    wpl_region* everything = nullptr;
    check(wpl_region_create_whole_address_space(nullptr, &everything));
    entry = {Region(everything), 0, SIZE_MAX};
  } else if (flags == 0) {
    entry.region = make_region(data, bytes);
  } else {
    throw Refusal(text("the flags are %#lx; give 0 or IBV_EXP_ACCESS_ON_DEMAND", flags));
  }
  const std::lock_guard lock(mutex_);
  do {
    ++last_key;
  } while (last_key == 0 || entries_.contains(last_key));
  entries_.emplace(last_key, std::move(entry));
  return reinterpret_cast<mp_reg_t>(uintptr_t{last_key});
}

void Registrations::remove(mp_reg_t handle) {
  const uint32_t key = key_of(handle);
  Region gone;  // Outlives the lock, since destroying it may block.
  const std::lock_guard lock(mutex_);
  gone = std::move(entries_.extract(key).mapped().region);
}

uint32_t Registrations::key_of(mp_reg_t handle) const {
  const auto key = reinterpret_cast<uintptr_t>(handle);
  const std::lock_guard lock(mutex_);
  if (key > UINT32_MAX || !entries_.contains(static_cast<uint32_t>(key))) {
    throw Refusal("the registration is not from mp_register, or has been deregistered");
  }
  return static_cast<uint32_t>(key);
}

void Registrations::check_holds(uint32_t key, const wpl_piece& piece) const {
  const std::lock_guard lock(mutex_);
  const auto found = entries_.find(key);
  if (found == entries_.end()) {
    throw Refusal(text("no registration has the key %u", key));
  }
  const Entry& entry = found->second;
  const uintptr_t offset = reinterpret_cast<uintptr_t>(piece.data) - entry.first;
  const bool is_inside =
      piece.data != nullptr && offset <= entry.bytes && piece.bytes <= entry.bytes - offset;
  if (piece.bytes != 0 && !is_inside) {
    throw Refusal(text("the %zu bytes at %p are outside the registration, which has %zu at %#lx",
                       piece.bytes, piece.data, entry.bytes, entry.first));
  }
}

bool Registrations::is_on_demand(uint32_t key) const {
  const std::lock_guard lock(mutex_);
  return entries_.at(key).bytes == SIZE_MAX;
}

}  // namespace mp
