// What the library itself asks of the GPU's driver. cuda_gpu.cpp defines it, and the tests define
// it for the test accelerator. A GPU is named by the number that cudaSetDevice takes.
#pragma once

namespace warpline::nccl {

[[nodiscard]] int count_gpus();

/// The calling thread's GPU. As for CUDA's runtime, that is 0 until the thread has chosen one.
[[nodiscard]] int current_gpu();

/// Makes a GPU the calling thread's while it lives. A context that the thread has there stays.
class GpuScope {
 public:
  explicit GpuScope(int gpu);
  GpuScope(const GpuScope&) = delete;
  GpuScope& operator=(const GpuScope&) = delete;
  ~GpuScope();

 private:
  bool has_switched_ = false;
};

[[nodiscard]] bool is_gpu_memory(const void* address);

}  // namespace warpline::nccl
