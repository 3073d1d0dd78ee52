// The benchmarks' clock, and the statistic that they report.
#pragma once

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstddef>
#include <ctime>
#include <vector>

namespace warpline::bench {

/// CLOCK_MONOTONIC, whose readings can be compared between the processes of a machine.
inline double now_s() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

/// The processor time of all this process's threads.
inline double cpu_s() { return static_cast<double>(std::clock()) / CLOCKS_PER_SEC; }

/// The least sample that `share` of the samples do not exceed; 0 if there are none.
inline double percentile(std::vector<double> samples, double share) {
  if (samples.empty()) {
    return 0;
  }
  const auto rank =
      static_cast<std::ptrdiff_t>(std::ceil(share * static_cast<double>(samples.size())));
  const auto found = samples.begin() + (rank - 1);
  std::nth_element(samples.begin(), found, samples.end());
  return *found;
}

}  // namespace warpline::bench
