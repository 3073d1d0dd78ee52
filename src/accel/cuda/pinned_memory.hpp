#pragma once

#include "accel/cuda/driver.hpp"
#include "sys/pages.hpp"

namespace wpl::cuda {

/// Zeroed host memory that a context's kernels reach at the CPU's address.
///
/// The pages are the library's own, and are only registered with the driver. Those of
/// cuMemHostAlloc would vanish under the threads that poll them when the application resets the GPU
/// or its CUDA runtime exits.
class PinnedMemory {
 public:
  /// Throws Error.
  PinnedMemory(const Driver& driver, const GpuContext& context, std::size_t bytes)
      : PinnedMemory(driver, context, map_for_dma(bytes, true, "allocate pinned memory")) {}
  PinnedMemory(const Driver& driver, const GpuContext& context, Pages pages);
  PinnedMemory(const PinnedMemory&) = delete;
  PinnedMemory& operator=(const PinnedMemory&) = delete;
  /// Waits for all the context's kernels.
  ~PinnedMemory();

  [[nodiscard]] std::byte* data() const noexcept { return pages_.get(); }

 private:
  const Driver& driver_;
  const GpuContext context_;
  const Pages pages_;
};

}  // namespace wpl::cuda
