// The NCCL library's gpu.hpp on the test accelerator. Its usable GPUs are the accelerator's first.
#include "doubles/test_accelerator.hpp"
#include "nccl/nccl_rank.hpp"
#include "nccl/src/error.hpp"
#include "nccl/src/gpu.hpp"

namespace warpline::nccl {

int count_gpus() { return suite::kUnusableGpu + 1; }

int current_gpu() { return 0; }

GpuScope::GpuScope(int gpu) {
  if (gpu == suite::kUnusableGpu) {
    fail(ncclUnhandledCudaError, "cannot use the GPU");
  }
}

GpuScope::~GpuScope() { has_switched_ = false; }

bool is_gpu_memory(const void* address) {
  wpl::Allocation found;
  return suite::TestAccelerator::current().look_up(address, found);
}

}  // namespace warpline::nccl
