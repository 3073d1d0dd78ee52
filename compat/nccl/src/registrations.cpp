#include "registrations.hpp"

#include <algorithm>

#include "error.hpp"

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

void Registrations::remove(const void* handle, bool leaves_window) {
  std::unique_lock lock(mutex_);
  const auto found = find(handle);
  const Buffer gone = std::move(*found);
  buffers_.erase(found);
  lock.unlock();  // Destroying a window may wait for the GPU.
  if (!leaves_window) {
    wpl_window_destroy(gone.window);
  }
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
