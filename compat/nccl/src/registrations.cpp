#include "registrations.hpp"

#include <algorithm>
#include <utility>

#include "error.hpp"
#include "gpu.hpp"

namespace warpline::nccl {

void* Registrations::add(wpl_context* context, void* data, std::size_t bytes) {
  wpl_region* made = nullptr;
  check(wpl_region_create(context, data, bytes, nullptr, &made));
  Region region(made);
  const std::lock_guard lock(mutex_);
  buffers_.push_back({data, std::move(region)});
  return &buffers_.back();
}

void Registrations::make_window(const void* handle, wpl_comm* comm) {
  std::unique_lock lock(mutex_);
  wpl_region* const region = find(handle)->region.get();
  lock.unlock();
  wpl_window* window = nullptr;
  check(wpl_window_create(comm, region, WPL_DEFAULT_TIMEOUT, &window));
  lock.lock();
  find(handle)->window = window;
}

void* Registrations::data_of(const void* handle) {
  const std::lock_guard lock(mutex_);
  return find(handle)->data;
}

// Only collectives use these windows, so no peer's GPU has to hear that the region has gone.
void Registrations::remove(const void* handle) {
  std::unique_lock lock(mutex_);
  const auto found = find(handle);
  if (found->window != nullptr) {
    retired_windows_.push_back(found->window);
  }
  wpl_region* const region = found->region.release();
  buffers_.erase(found);
  lock.unlock();
  wpl_region_abandon(region);
}

void Registrations::destroy_retired_windows(int gpu) {
  std::unique_lock lock(mutex_);
  if (retired_windows_.empty()) {
    return;
  }
  const GpuScope scope(gpu);
  const std::vector<wpl_window*> windows = std::exchange(retired_windows_, {});
  lock.unlock();
  std::ranges::for_each(windows, wpl_window_destroy);
}

std::list<Registrations::Buffer>::iterator Registrations::find(const void* handle) {
  const auto found =
      std::ranges::find_if(buffers_, [&](const Buffer& each) { return &each == handle; });
  if (found == buffers_.end()) {
    fail(ncclInvalidArgument, "the handle is not one that is registered with this comm");
  }
  return found;
}

}  // namespace warpline::nccl
