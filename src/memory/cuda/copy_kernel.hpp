// What the host and the copy kernels agree on.
#pragma once

#include <cstdint>

namespace wpl::cuda {

inline constexpr unsigned kCopyThreads = 512;

/// What a block moves in one pass: four 16-byte loads in flight for each thread.
inline constexpr std::uint64_t kCopyTileBytes = std::uint64_t{kCopyThreads} * 4 * 16;

/// Keeps a launch's parameters well under the 4 KiB that every driver accepts.
inline constexpr unsigned kMostCopies = 128;

struct KernelCopy {
  char* to;
  const char* from;
  std::uint64_t bytes;
};

/// The last block to finish stores `value` in `flag`, which is pinned host memory.
struct KernelSignal {
  std::uint64_t* flag;  ///< Null for no signal.
  std::uint64_t value;
  unsigned* finished_blocks;  ///< Device memory; zero between launches.
};

struct KernelCopyList {
  KernelCopy copies[kMostCopies];  // NOLINT(modernize-avoid-c-arrays): indexed by device code.
};

}  // namespace wpl::cuda
