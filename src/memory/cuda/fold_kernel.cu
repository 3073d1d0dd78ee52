#include <warpline/detail/cuda_teams.cuh>

#include "memory/attendant.hpp"
#include "memory/cuda/step_kernel.hpp"

namespace wpl::cuda {
namespace {

struct FoldingBlock : on_gpu::CudaBlock {
  /// Where its loads and stores find a range.
  static WPL_ON_GPU void* reach(void* address, on_gpu::Word /*bytes*/) { return address; }
};

}  // namespace

extern "C" __global__ void __launch_bounds__(kWideThreads, 1)
    warpline_collective(const __grid_constant__ CollectiveLaunch launch) {
  await_earlier_work();
  run(FoldingBlock(), launch, {blockIdx.x, gridDim.x});
}

}  // namespace wpl::cuda
