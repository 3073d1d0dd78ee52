#pragma once

#include <array>
#include <atomic>

#include "accel/nonblocking/job_queue.hpp"

namespace wpl {

/// The latest launch of a port's, or a group's, on each stream. It lets their owner wait for those
/// alone, and not for all the GPU's work. Thread-safe.
class LaunchLog {
 public:
  explicit LaunchLog(JobQueue& job_queue) : job_queue_(job_queue) {}

  /// A null counter stands for work that is not tracked.
  void note(const LaunchCounter& counter) noexcept {
    if (counter.word == nullptr) {
      has_untracked_ = true;
    } else {
      latest_[static_cast<std::size_t>(counter.word - job_queue_.handle().ring->marks)].store(
          counter.number, std::memory_order_relaxed);
    }
  }

  /// Waits until the launches have ended, or the GPU has failed. Returns false if some work is not
  /// tracked. The caller holds no comm lock.
  [[nodiscard]] bool try_await() const noexcept;

  /// Whether a launch that is tracked has yet to end.
  [[nodiscard]] bool has_unended() const noexcept;

 private:
  [[nodiscard]] bool has_ended(std::size_t mark) const noexcept;

  JobQueue& job_queue_;
  std::array<std::atomic<on_gpu::Word>, on_gpu::kMarks> latest_{};  ///< By mark.
  std::atomic<bool> has_untracked_{false};
};

}  // namespace wpl
