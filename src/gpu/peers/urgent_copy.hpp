#pragma once

#include <atomic>
#include <memory>
#include <span>

#include "accel/nonblocking/job_queue.hpp"

namespace wpl {

/// Hands out parts of a block of pinned memory, for as long as the block lives.
class PinnedArena {
 public:
  explicit PinnedArena(std::span<std::byte> block) : rest_(block) {}

  [[nodiscard]] std::byte* take(std::size_t bytes) noexcept;

 private:
  std::span<std::byte> rest_;
};

/// Reads or clears a little GPU memory, one step at a time, for a host that must not depend on what
/// the application is doing. A job needs a kernel, and so perhaps a free SM. A copy engine needs a
/// driver that is not blocked. So a step starts as a job, and goes to a copy engine too if that
/// takes long. Whichever ends first counts, and the other may still end much later.
class UrgentCopy {
 public:
  UrgentCopy(JobQueue& job_queue, PinnedArena& arena, std::size_t most_bytes);

  void start_reading(const void* from, std::size_t bytes) noexcept;
  void start_clearing(void* byte) noexcept;

  /// Returns null until the step is done, and then the bytes that it has read, if any.
  [[nodiscard]] const std::byte* poll();

  /// Whether nothing is left that could touch the memory.
  [[nodiscard]] bool is_idle() noexcept { return is_job_done() && *is_engine_done_; }

 private:
  [[nodiscard]] bool is_job_done() noexcept { return job_ == 0 || job_queue_.retired() >= job_; }
  [[nodiscard]] Copy copy_for(std::byte* landing) const noexcept;

  JobQueue& job_queue_;
  std::byte* const zero_;
  std::byte* const jobs_landing_;
  std::byte* const engines_landing_;
  Copy step_{};  ///< Its `to` is null for a read.
  Clock::time_point started_;
  bool has_job_ = false;  ///< The latest job is this step's.
  bool has_engine_ = false;
  std::uint64_t job_ = 0;
  const std::shared_ptr<std::atomic<bool>> is_engine_done_ =
      std::make_shared<std::atomic<bool>>(true);
};

}  // namespace wpl
