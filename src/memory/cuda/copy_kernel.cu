// Copies that tell the host when they are done, which is quicker than asking the driver.
#include "memory/cuda/copying.cuh"

namespace wpl::cuda {
namespace {

/// For one thread of each block. The fence orders the block's stores before its count.
__device__ bool is_last_block(unsigned* finished_blocks) {
  if (gridDim.x == 1) {
    return true;
  }
  __threadfence();
  return atomicInc(finished_blocks, gridDim.x - 1) == gridDim.x - 1;  // Wraps to zero on the last.
}

__device__ void end_batch(const KernelEnding& ending) {
  __syncthreads();
  if (threadIdx.x != 0 || !is_last_block(ending.finished_blocks)) {
    return;
  }
  const KernelUpdate* const updates = ending.updates != nullptr ? ending.updates : ending.carried;
#pragma unroll 1
  for (std::uint64_t i = 0; i < ending.update_count; ++i) {
    apply(KernelUpdate(updates[i]));
  }
  report(ending.completed, ending.batch, ending.stays_on_gpu);
}

/// The copy in whose run this block is.
__device__ unsigned find_copy(const ShortList& list) {
  unsigned found = 0;
  for (unsigned step = kShortListCopies / 2; step != 0; step /= 2) {
    if (found + step < list.count && list.first_block[found + step] <= blockIdx.x) {
      found += step;
    }
  }
  return found;
}

}  // namespace

extern "C" __global__ void __launch_bounds__(kCopyThreads)
    warpline_copy_one(const __grid_constant__ KernelEnding ending, KernelCopy copy) {
  Crew<kCopyThreads, 4>{blockIdx.x, gridDim.x}.copy(copy);
  end_batch(ending);
}

extern "C" __global__ void __launch_bounds__(kCopyThreads)
    warpline_copy_short_list(const __grid_constant__ KernelEnding ending,
                             const __grid_constant__ ShortList list) {
  const unsigned mine = find_copy(list);
  const unsigned first = list.first_block[mine];
  Crew<kCopyThreads, 4>{blockIdx.x - first, list.first_block[mine + 1] - first}.copy(
      list.copies[mine]);
  end_batch(ending);
}

extern "C" __global__ void __launch_bounds__(kLongListThreads)
    warpline_copy_long_list(const __grid_constant__ KernelEnding ending, LongList list) {
  __shared__ KernelCopy copies[kMostBlockCopies];
  const std::uint64_t first = std::uint64_t{blockIdx.x} * list.block_copies;
  const std::uint64_t count = min(std::uint64_t{list.block_copies}, list.count - first);
  if (threadIdx.x < count * sizeof(KernelCopy) / sizeof(std::uint64_t)) {
    reinterpret_cast<std::uint64_t*>(copies)[threadIdx.x] =
        reinterpret_cast<const std::uint64_t*>(list.copies + first)[threadIdx.x];
  }
  __syncthreads();
  for (unsigned i = 0; i < count; ++i) {
    Crew<kLongListThreads, 4>{}.copy(KernelCopy(copies[i]));
  }
  end_batch(ending);
}

}  // namespace wpl::cuda
