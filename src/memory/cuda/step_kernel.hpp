#pragma once

namespace wpl::cuda {

inline constexpr unsigned kStepThreads = 256;

/// It bounds their registers, so that a block that waits leaves most of its multiprocessor free.
inline constexpr unsigned kStepBlocksPerMultiprocessor = 3;

}  // namespace wpl::cuda
