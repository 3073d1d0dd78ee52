#include "monitor.hpp"

#include <cstdio>
#include <cstdlib>

#include "handle.hpp"
#include "thread.hpp"

namespace warpline::nccl {
namespace {

/// One poll finds that a peer has died, and the next that an operation has failed for it. Both fit
/// the 10 ms in which a failure is to be known.
constexpr std::chrono::milliseconds kMonitorPeriod{3};

/// Exit handlers would wait for the held streams. An abort would release those, and let the program
/// go on with wrong numbers for a moment.
[[noreturn]] void end_process(const std::string& reason) noexcept {
  std::fprintf(stderr, "warpline: %s\n", reason.c_str());
  std::fflush(stderr);
  std::_Exit(EXIT_FAILURE);
}

void inspect(Handle& handle) {
  const Handle::Pin comm(handle);
  if (comm && comm->poll()) {
    if (const std::optional<std::string> reason = comm->overdue_failure(Comm::Clock::now())) {
      end_process(*reason);
    }
  }
}

[[noreturn]] void run_monitor() noexcept {
  for (;; std::this_thread::sleep_for(kMonitorPeriod)) {
    try {
      for (Handle* const handle : Handle::await_open()) {
        inspect(*handle);
      }
    } catch (const std::bad_alloc&) {  // The next round tries again.
    }
  }
}

}  // namespace

void start_monitor() {
  static std::once_flag started;
  std::call_once(started, [] { start_thread("warpline-nccl", run_monitor).detach(); });
}

}  // namespace warpline::nccl
