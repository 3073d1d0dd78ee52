// Copies that tell the host when they are done, which is quicker than asking the driver.
#include "memory/cuda/copy_kernel.hpp"

namespace wpl::cuda {
namespace {

/// The blocks of one row of the grid copy `count` words between them.
template <class Word>
__device__ void copy_words(Word* __restrict__ to, const Word* __restrict__ from,
                           std::uint64_t count) {
  constexpr unsigned kInFlight = 4;
  constexpr std::uint64_t kTile = std::uint64_t{kCopyThreads} * kInFlight;
  for (std::uint64_t at = blockIdx.x * kTile + threadIdx.x; at < count; at += gridDim.x * kTile) {
    Word words[kInFlight];
#pragma unroll
    for (unsigned i = 0; i < kInFlight; ++i) {
      if (at + i * kCopyThreads < count) {
        words[i] = from[at + i * kCopyThreads];
      }
    }
#pragma unroll
    for (unsigned i = 0; i < kInFlight; ++i) {
      if (at + i * kCopyThreads < count) {
        to[at + i * kCopyThreads] = words[i];
      }
    }
  }
}

/// For two addresses that are equally far from a Word boundary: bytes up to it, words, then bytes.
template <class Word>
__device__ void copy_aligned(const KernelCopy& copy) {
  const std::uint64_t to_boundary = -reinterpret_cast<std::uintptr_t>(copy.to) % sizeof(Word);
  const std::uint64_t head = to_boundary < copy.bytes ? to_boundary : copy.bytes;
  const std::uint64_t words = (copy.bytes - head) / sizeof(Word);
  const std::uint64_t tail = head + words * sizeof(Word);
  if (blockIdx.x == 0 && threadIdx.x < 2 * sizeof(Word)) {
    const bool in_head = threadIdx.x < sizeof(Word);
    const std::uint64_t at = in_head ? threadIdx.x : tail + threadIdx.x - sizeof(Word);
    if (at < (in_head ? head : copy.bytes)) {
      copy.to[at] = copy.from[at];
    }
  }
  copy_words(reinterpret_cast<Word*>(copy.to + head),
             reinterpret_cast<const Word*>(copy.from + head), words);
}

__device__ void copy_any(const KernelCopy& copy) {
  const std::uintptr_t skew =
      reinterpret_cast<std::uintptr_t>(copy.to) ^ reinterpret_cast<std::uintptr_t>(copy.from);
  if (skew % 16 == 0) {
    copy_aligned<uint4>(copy);
  } else if (skew % 4 == 0) {
    copy_aligned<unsigned>(copy);
  } else {
    copy_words(copy.to, copy.from, copy.bytes);
  }
}

/// The barrier and the fences order every block's stores before the flag, whose acquire is in
/// KernelCopyEngine::completed.
__device__ void signal_host(const KernelSignal& signal) {
  __syncthreads();
  if (threadIdx.x != 0 || signal.flag == nullptr) {
    return;
  }
  if (const unsigned blocks = gridDim.x * gridDim.y; blocks > 1) {
    __threadfence();
    // Wraps to zero on the last block.
    if (atomicInc(signal.finished_blocks, blocks - 1) != blocks - 1) {
      return;
    }
  }
  __threadfence_system();
  *static_cast<volatile std::uint64_t*>(signal.flag) = signal.value;
}

}  // namespace

extern "C" __global__ void __launch_bounds__(kCopyThreads)
    warpline_copy_one(KernelSignal signal, KernelCopy copy) {
  copy_any(copy);
  signal_host(signal);
}

/// Row y of the grid does copy y.
extern "C" __global__ void __launch_bounds__(kCopyThreads)
    warpline_copy_list(KernelSignal signal, const __grid_constant__ KernelCopyList list) {
  copy_any(list.copies[blockIdx.y]);
  signal_host(signal);
}

}  // namespace wpl::cuda
