#pragma once

#include <warpline/warpline.h>

#include <memory>

#include "step.hpp"

namespace mp {

/// All that the layer asks of CUDA. It must outlive the comm, whose end waits for the GPU's work.
class Gpu {
 public:
  virtual ~Gpu() = default;

  /// Opens the comm's port.
  virtual void attach(wpl_comm* comm) = 0;

  /// In GPU memory.
  [[nodiscard]] virtual const warpline::device::Port* port() const = 0;

  /// Zeroed, on the GPU or else pinned.
  [[nodiscard]] virtual std::shared_ptr<void> allocate(size_t bytes, bool on_gpu) = 0;

  [[nodiscard]] virtual bool is_gpu_memory(const void* address) const = 0;

  /// The GPU's address of an aligned word of up to 8 bytes, which is pinned if it has to be.
  [[nodiscard]] virtual void* reach(const void* word) = 0;

  virtual void check_stream(cudaStream_t stream) const = 0;
  virtual void launch(cudaStream_t stream, const Step* steps, size_t count) = 0;

  /// While it is watched, a fault of the GPU aborts the comm. A kernel that has died rings no bell.
  enum class Watch { kOff, kOnce, kOn };
  virtual void watch(Watch how) = 0;
};

/// The calling thread's GPU, or null if there is none.
std::unique_ptr<Gpu> open_gpu();

}  // namespace mp
