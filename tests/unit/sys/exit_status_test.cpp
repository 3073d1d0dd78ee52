#include "sys/exit_status.hpp"

#include <gtest/gtest.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>

namespace suite {
namespace {

// A negative way is a signal.
TEST(UnitExitStatus, IsSuccessOnlyForStatus0AndUntilTheProcessIsReaped) {
  for (const int way : {0, 1, -SIGKILL}) {
    const pid_t child = ::fork();
    if (child == 0) {
      ::prctl(PR_SET_NAME, "a) b\n0 (");
      ::_exit(way < 0 ? ::raise(-way) : way);
    }
    siginfo_t how{};
    ASSERT_EQ(::waitid(P_PID, static_cast<id_t>(child), &how, WEXITED | WNOWAIT), 0);
    EXPECT_EQ(wpl::is_exiting_with_success(child), way == 0) << way;
    ASSERT_EQ(::waitpid(child, nullptr, 0), child);
    EXPECT_FALSE(wpl::is_exiting_with_success(child));
  }
}

}  // namespace
}  // namespace suite
