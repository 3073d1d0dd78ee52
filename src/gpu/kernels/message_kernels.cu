#include <warpline/detail/cuda_teams.cuh>

#include "accel/cuda/kernel_shapes.hpp"
#include "gpu/kernels/messages.hpp"

namespace wpl::cuda {

extern "C" __global__ void __launch_bounds__(kOpThreads, kOpBlocksPerSm)
    warpline_message(const __grid_constant__ MessageLaunch launch) {
  run(on_gpu::CudaBlock<kOpThreads>(), launch, {blockIdx.x, gridDim.x});
}

extern "C" __global__ void __launch_bounds__(kOpThreads, kOpBlocksPerSm)
    warpline_message_group(const __grid_constant__ MessageGroupLaunch launch) {
  run(on_gpu::CudaBlock<kOpThreads>(), launch, {blockIdx.x, gridDim.x});
}

extern "C" __global__ void __launch_bounds__(kOpThreads, kOpBlocksPerSm)
    warpline_wide_message(const __grid_constant__ WideMessageLaunch launch) {
  run(on_gpu::CudaBlock<kOpThreads>(), launch, {blockIdx.x, gridDim.x});
}

}  // namespace wpl::cuda
