#include <warpline/detail/cuda_teams.cuh>

#include "memory/cuda/step_kernel.hpp"
#include "memory/folds.hpp"

namespace wpl::cuda {
namespace {

struct FoldingBlock : on_gpu::CudaBlock {
  /// Where its loads and stores find a range.
  static WPL_ON_GPU void* reach(void* address, on_gpu::Word /*bytes*/) { return address; }
};

}  // namespace

extern "C" __global__ void __launch_bounds__(kStepThreads, 2)
    warpline_collective(const __grid_constant__ CollectiveLaunch launch) {
  run(FoldingBlock(), launch, {blockIdx.x, gridDim.x});
}

}  // namespace wpl::cuda
