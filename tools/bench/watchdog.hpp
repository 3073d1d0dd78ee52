// A timeout ends one operation, and a stream may hold thousands that would each wait as long. An
// abort ends them all, but the thread that enqueued them is by then blocked in CUDA.
#pragma once

#include <warpline/warpline.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <limits>
#include <mutex>
#include <string>
#include <thread>

#include "bench/work/clock.hpp"

namespace warpline::bench {

/// Aborts the comm if it stays armed for too long.
class Watchdog {
 public:
  Watchdog(wpl_comm* comm, std::chrono::seconds limit)
      : comm_(comm), limit_(limit), thread_([this](const std::stop_token& stop) { watch(stop); }) {}

  void arm() { deadline_s_ = now_s() + static_cast<double>(limit_.count()); }
  void disarm() { deadline_s_ = kNever; }

 private:
  static constexpr double kNever = std::numeric_limits<double>::infinity();

  void watch(const std::stop_token& stop) {
    std::mutex mutex;
    std::unique_lock lock(mutex);
    std::condition_variable_any sleeper;
    const auto is_late = [this] { return now_s() > deadline_s_; };
    while (!stop.stop_requested()) {
      if (sleeper.wait_for(lock, stop, std::chrono::seconds(1), is_late)) {
        const std::string why = "a batch on the GPU took more than " +
                                std::to_string(limit_.count()) +
                                " s; if it was only slow, ask for smaller --sizes or fewer --steps";
        static_cast<void>(wpl_comm_abort(comm_, why.c_str()));
        return;
      }
    }
  }

  wpl_comm* comm_;
  std::chrono::seconds limit_;
  std::atomic<double> deadline_s_ = kNever;
  std::jthread thread_;
};

}  // namespace warpline::bench
