// The startup test, which launches whole jobs and so runs outside any.
#pragma once

#include "bench/settings.hpp"

namespace warpline::bench {

/// Prints the row and returns the status to exit with.
int measure_startup(const Settings& settings);

}  // namespace warpline::bench
