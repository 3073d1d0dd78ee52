#pragma once

#include <mp.h>
#include <warpline/warpline.h>

#include <memory>
#include <mutex>
#include <unordered_map>

namespace mp {

struct DestroyRegion {
  void operator()(wpl_region* region) const noexcept { wpl_region_destroy(region); }
};
using Region = std::unique_ptr<wpl_region, DestroyRegion>;

[[nodiscard]] Region make_region(const void* data, size_t bytes);

/// Regions by their keys. A handle is its key, so one that has gone is recognised. Thread-safe.
class Registrations {
 public:
  [[nodiscard]] mp_reg_t add(const void* data, size_t bytes, uint64_t flags);
  void remove(mp_reg_t handle);

  [[nodiscard]] uint32_t key_of(mp_reg_t handle) const;
  void check_holds(uint32_t key, const wpl_piece& piece) const;
  [[nodiscard]] bool is_on_demand(uint32_t key) const;

 private:
  struct Entry {
    Region region;
    uintptr_t first;
    size_t bytes;
  };

  mutable std::mutex mutex_;
  std::unordered_map<uint32_t, Entry> entries_;
};

}  // namespace mp
