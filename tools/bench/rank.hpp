// One rank of `warpline bench`.
#pragma once

#include "bench/settings.hpp"

namespace warpline::bench {

inline constexpr int kFailedStatus = 1;
inline constexpr int kNoGpuStatus = 3;

/// Whether this build and this machine have CUDA; if not, it says so on stderr. It does not
/// initialise CUDA, which would start threads, so a launcher may call it.
bool find_cuda_driver();

/// Joins the job, plays this rank's part, and returns the status to exit with.
int run_rank(const Settings& settings);

}  // namespace warpline::bench
