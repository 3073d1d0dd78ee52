#pragma once

#include <list>
#include <memory>
#include <mutex>
#include <vector>

#include "abi.hpp"

namespace warpline::nccl {

struct RegionDeleter {
  void operator()(wpl_region* region) const noexcept { wpl_region_destroy(region); }
};
using Region = std::unique_ptr<wpl_region, RegionDeleter>;

/// The buffers that a program has registered with one comm. Each is a region, and a window's is in
/// a window too, which lets long collectives read it in place. The comm must be closed before this
/// is destroyed. Thread-safe, since allocators register from any thread.
class Registrations {
 public:
  /// Returns a handle for the buffer.
  [[nodiscard]] void* add(wpl_context* context, void* data, std::size_t bytes);

  /// Gives the buffer its window. Every rank calls it, and it waits for them.
  void make_window(const void* handle, wpl_comm* comm);

  [[nodiscard]] void* data_of(const void* handle);

  /// Waits neither for the GPU nor for a peer. Later collectives no longer use the buffer's window,
  /// which is retired.
  void remove(const void* handle);

  /// Destroys the retired windows, which may wait for all the work of their GPU. The comm destroys
  /// those that are left as it closes.
  void destroy_retired_windows(int gpu);

 private:
  struct Buffer {
    void* data;
    Region region;
    wpl_window* window = nullptr;  ///< The comm owns it.
  };

  /// The caller holds the mutex.
  [[nodiscard]] std::list<Buffer>::iterator find(const void* handle);

  std::mutex mutex_;
  std::list<Buffer> buffers_;  ///< A handle is an element's address.
  std::vector<wpl_window*> retired_windows_;
};

}  // namespace warpline::nccl
