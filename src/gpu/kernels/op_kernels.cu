#include <warpline/detail/cuda_teams.cuh>

#include "accel/cuda/kernel_shapes.hpp"
#include "gpu/kernels/ops.hpp"
#include "gpu/kernels/upload.hpp"

namespace wpl::cuda {

extern "C" __global__ void __launch_bounds__(kOpThreads, kOpBlocksPerSm)
    warpline_op(const __grid_constant__ OpLaunch launch) {
  run(on_gpu::CudaBlock<kOpThreads>(), launch, {blockIdx.x, gridDim.x});
}

extern "C" __global__ void __launch_bounds__(kOpThreads, kOpBlocksPerSm)
    warpline_group(const __grid_constant__ GroupLaunch launch) {
  run(on_gpu::CudaBlock<kOpThreads>(), launch, {blockIdx.x, gridDim.x});
}

extern "C" __global__ void __launch_bounds__(kOpThreads, kOpBlocksPerSm)
    warpline_upload(const __grid_constant__ UploadLaunch launch) {
  run(on_gpu::CudaBlock<kOpThreads>(), launch, {blockIdx.x, gridDim.x});
}

}  // namespace wpl::cuda
