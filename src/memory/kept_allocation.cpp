#include "memory/kept_allocation.hpp"

#include <map>
#include <mutex>

#include "base/error.hpp"

namespace wpl {
namespace {

struct KeptAllocations {
  std::mutex mutex;
  std::map<std::uint64_t, std::weak_ptr<KeptAllocation>> by_id;
};

KeptAllocations& kept_allocations() {
  static auto* const kept = new KeptAllocations;  // Other threads may use it during exit.
  return *kept;
}

}  // namespace

KeptAllocation::KeptAllocation(std::shared_ptr<Accelerator> accelerator, Device device,
                               std::size_t bytes)
    : accelerator_(std::move(accelerator)),
      allocation_(accelerator_->allocate_shareable(device, bytes)) {}

std::shared_ptr<KeptAllocation> KeptAllocation::make(std::shared_ptr<Accelerator> accelerator,
                                                     Device device, std::size_t bytes) {
  auto made = std::make_shared<KeptAllocation>(std::move(accelerator), device, bytes);
  KeptAllocations& kept = kept_allocations();
  const std::lock_guard lock(kept.mutex);
  std::erase_if(kept.by_id, [](const auto& each) { return each.second.expired(); });
  kept.by_id[made->allocation_.id] = made;
  return made;
}

std::shared_ptr<KeptAllocation> KeptAllocation::share(int rank, std::uint64_t id) {
  KeptAllocations& kept = kept_allocations();
  const std::lock_guard lock(kept.mutex);
  const auto found = kept.by_id.find(id);
  auto shared = found != kept.by_id.end() ? found->second.lock() : nullptr;
  if (!shared) {
    throw Error(WPL_ERR_PEER_LOST, "rank {} has destroyed its comm", rank);
  }
  return shared;
}

}  // namespace wpl
