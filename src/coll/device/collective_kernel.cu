#include <warpline/detail/cuda_teams.cuh>

#include "accel/cuda/kernel_shapes.hpp"
#include "coll/device/pipelined_kernel.hpp"
#include "coll/device/short_kernel.hpp"
#include "coll/device/turn_kernel.hpp"

namespace wpl::cuda {
namespace {

template <unsigned kThreads>
struct ReducingBlock : on_gpu::CudaBlock<kThreads> {
  /// A short collective runs its loops once, with a cold instruction cache, so its time follows the
  /// length of their code. It has fewer 16-byte loads in flight, and one cache hint for all of a
  /// sum's.
  static constexpr unsigned kUnitsInFlight = kThreads == kCollectiveThreads ? 8 : 4;
  static constexpr bool kStreamsInput = kThreads == kCollectiveThreads;

  /// Returns the address at which to access a range. Only the tests' team translates it.
  static WPL_ON_GPU void* reach(const void* address, on_gpu::Word /*bytes*/) {
    __builtin_assume(__isGlobal(address));
    return const_cast<void*>(address);
  }
  static WPL_ON_GPU char* reach_to_store(void* address, on_gpu::Word bytes) {
    return static_cast<char*>(reach(address, bytes));
  }
};

}  // namespace

extern "C" __global__ void __launch_bounds__(kCollectiveThreads, 1)
    warpline_collective(const __grid_constant__ CollectiveLaunch launch) {
  await_earlier_work();
  run(ReducingBlock<kCollectiveThreads>(), launch, {blockIdx.x, gridDim.x});
}

extern "C" __global__ void __launch_bounds__(kOpThreads, 2)
    warpline_short_collective(const __grid_constant__ ShortCollectiveLaunch launch) {
  await_earlier_work();
  run(ReducingBlock<kOpThreads>(), launch, {blockIdx.x, gridDim.x});
}

extern "C" __global__ void __launch_bounds__(kOpThreads, kOpBlocksPerSm)
    warpline_ll_collective(const __grid_constant__ LlCollectiveLaunch launch) {
  await_earlier_work();
  run(ReducingBlock<kOpThreads>(), launch, {blockIdx.x, gridDim.x});
}

extern "C" __global__ void __launch_bounds__(kOpThreads)
    warpline_collective_turn(const __grid_constant__ TurnLaunch launch) {
  run(ReducingBlock<kOpThreads>(), launch, {blockIdx.x, gridDim.x});
}

}  // namespace wpl::cuda
