#include "gpu/launch_log.hpp"

#include <thread>

namespace wpl {

bool LaunchLog::try_await() const noexcept {
  constexpr Duration kSleep{50};
  try {
    for (std::size_t mark = 0; mark < latest_.size(); ++mark) {
      const std::atomic_ref ended(job_queue_.handle().ring->marks[mark]);
      while (ended.load(std::memory_order_acquire) < latest_[mark].load()) {
        job_queue_.check();
        std::this_thread::sleep_for(kSleep);
      }
    }
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): they will never run.
  }
  return !has_untracked_;
}

}  // namespace wpl
