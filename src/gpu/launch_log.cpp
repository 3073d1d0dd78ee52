#include "gpu/launch_log.hpp"

#include <thread>

namespace wpl {

bool LaunchLog::has_unended() const noexcept {
  for (std::size_t mark = 0; mark < latest_.size(); ++mark) {
    if (!has_ended(mark)) {
      return true;
    }
  }
  return false;
}

bool LaunchLog::has_ended(std::size_t mark) const noexcept {
  const std::atomic_ref ended(job_queue_.handle().ring->marks[mark]);
  return ended.load(std::memory_order_acquire) >= latest_[mark].load();
}

bool LaunchLog::try_await() const noexcept {
  constexpr Duration kSleep{50};
  try {
    for (std::size_t mark = 0; mark < latest_.size(); ++mark) {
      while (!has_ended(mark)) {
        job_queue_.check();
        std::this_thread::sleep_for(kSleep);
      }
    }
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): they will never run.
  }
  return !has_untracked_;
}

}  // namespace wpl
