// The timings of one row.
#pragma once

#include <algorithm>
#include <cstddef>
#include <vector>

#include "bench/work/clock.hpp"
#include "bench/work/plan.hpp"
#include "bench/work/team.hpp"

namespace warpline::bench {

/// Batches give the median. Single steps, timed apart from the batches, give the tail.
class Samples {
 public:
  void add_batch(double seconds, std::size_t messages) {
    batches_us_.push_back(seconds * 1e6 / static_cast<double>(messages));
    spent_s_ += seconds;
  }

  void add_step(double seconds, std::size_t messages) {
    steps_us_.push_back(seconds * 1e6 / static_cast<double>(messages));
  }

  /// Slow batches may overrun the time several times over, so that there is a median to take.
  [[nodiscard]] bool enough(double seconds) const {
    constexpr std::size_t kWantedBatches = 5;
    return spent_s_ >= (batches_us_.size() < kWantedBatches ? 4 * seconds : seconds);
  }

  /// Every rank of the team calls this. The tail is that of the worst pair.
  template <Messenger M>
  void summarise(Team<M>& team, Row& row) const {
    row.batches = batches_us_.size();
    row.first_us = batches_us_.front();
    row.median_us = percentile(batches_us_, 0.5);
    const double tail_us = team.largest(team.leads() ? percentile(steps_us_, 0.99) : 0);
    // Stalls rarer than one step in a hundred lift the batches but not this percentile.
    row.p99_us = std::max(tail_us, row.median_us);
  }

 private:
  std::vector<double> batches_us_;
  std::vector<double> steps_us_;
  double spent_s_ = 0;
};

}  // namespace warpline::bench
