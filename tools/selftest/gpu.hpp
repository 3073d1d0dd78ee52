// A rank's GPU, and the transfers that the GPU starts.
#pragma once

#include <memory>
#include <span>

#include "selftest/trial.hpp"

namespace warpline::selftest {

/// Ranks take the GPUs in turn, and the calling thread stays on this rank's. Returns null, and says
/// why, if there is none. Throws std::runtime_error if there is one that fails.
std::unique_ptr<Place> open_gpu(int rank, std::string& why_not);

std::span<const Transfer> gpu_started_transfers();

}  // namespace warpline::selftest
