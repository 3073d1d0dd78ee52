// One rank of `warpline selftest`.
#pragma once

#include <optional>

#include "selftest/selftest.hpp"

namespace warpline::selftest {

/// Rank 0 prints the results, and returns 1 if any is a failure. Throws std::runtime_error if the
/// job cannot be joined, or does not have `ranks`.
int run_rank(const Arguments& arguments, std::optional<int> ranks);

}  // namespace warpline::selftest
