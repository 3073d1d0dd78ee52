#pragma once

#include <algorithm>
#include <chrono>
#include <string>

namespace wpl {

using Clock = std::chrono::steady_clock;
using Duration = std::chrono::microseconds;

/// Ten years: long enough to be never, short enough to add to a time point.
inline constexpr Duration kForever = std::chrono::hours(24 * 3650);

/// "250 us", "1.5 ms", "60 s".
[[nodiscard]] std::string format_duration(Duration duration);

class Deadline {
 public:
  explicit Deadline(Duration timeout, Duration spent = {})
      : timeout_(std::min(timeout, kForever)), end_(Clock::now() + timeout_ - spent) {}

  [[nodiscard]] Duration left(Clock::time_point now = Clock::now()) const {
    return std::max(std::chrono::ceil<Duration>(end_ - now), Duration::zero());
  }
  [[nodiscard]] bool passed(Clock::time_point now = Clock::now()) const { return now >= end_; }
  [[nodiscard]] std::string describe() const { return format_duration(timeout_); }

 private:
  Duration timeout_;
  Clock::time_point end_;
};

}  // namespace wpl
