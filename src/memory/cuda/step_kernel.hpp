#pragma once

namespace wpl::cuda {

inline constexpr unsigned kStepThreads = 256;

/// It bounds their registers, so that a block that waits leaves most of its multiprocessor free.
inline constexpr unsigned kStepBlocksPerMultiprocessor = 3;

/// A collective has few blocks, so each needs many loads in flight.
inline constexpr unsigned kCollectiveThreads = 512;

#ifdef __CUDACC__
/// It comes first in every kernel, whose launch may have overlapped the stream's last one.
__device__ inline void await_earlier_work() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}
#endif

}  // namespace wpl::cuda
