#include "run/keeper.hpp"

#include <poll.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <csignal>
#include <cstdlib>
#include <cstring>
#include <exception>
#include <optional>
#include <stdexcept>
#include <string>
#include <unordered_map>

#include "run/descendants.hpp"
#include "run/rank_starter.hpp"
#include "run/report.hpp"

namespace warpline::tool {
namespace {

using Clock = std::chrono::steady_clock;
using std::chrono::seconds;

/// From SIGTERM to SIGKILL, after a failure and for what the ranks leave behind.
constexpr seconds kGrace{2};
/// The same when the user sends SIGTERM: a healthy job may have work to save.
constexpr seconds kRequestedGrace{5};

Descriptor watch_children() {
  sigset_t child_ended;
  sigemptyset(&child_ended);
  sigaddset(&child_ended, SIGCHLD);
  return Descriptor(
      checked(signalfd(-1, &child_ended, SFD_CLOEXEC | SFD_NONBLOCK), "cannot watch the ranks"));
}

bool asks_to_end(int signal) {
  return signal == SIGINT || signal == SIGTERM || signal == SIGHUP || signal == SIGQUIT;
}

std::string describe(int wait_status) {
  if (WIFEXITED(wait_status)) {
    return fmt::format("exited with status {}", WEXITSTATUS(wait_status));
  }
  const int signal = WTERMSIG(wait_status);
  return fmt::format("was killed by signal {} ({})", signal, strsignal(signal));
}

class Keeper {
 public:
  Keeper(const Plan& plan, const Descriptor& relays) : plan_(plan), relays_(relays) {}

  /// Returns the job's status. Whatever is still alive then is to be killed.
  int run() {
    start_ranks();
    while (!ranks_.empty() && !overdue()) {
      wait_for_event();
    }
    if (ranks_.empty() && !terminated_ && has_children()) {
      stop();
    }
    while (has_children() && !overdue()) {
      wait_for_event();
    }
    if (ranks_.empty()) {
      return status_;
    }
    report("killing {} of {} ranks, which did not stop in time", ranks_.size(), plan_.job.ranks);
    return status_ != 0 ? status_ : kSignalStatus + SIGKILL;
  }

 private:
  void start_ranks() {
    RankStarter starter(plan_);
    for (int rank = 0; rank < plan_.job.ranks; ++rank) {
      pollfd relay{relays_.get(), POLLIN, 0};
      if (poll(&relay, 1, 0) > 0) {
        forward_signal();
      }
      // Ranks started after such a signal would miss it, and wait for peers that it has ended.
      if (last_request_) {
        fail_silently(kSignalStatus + last_request_->signal);
        return;
      }
      ranks_.emplace(starter.start(rank), rank);
    }
    if (const int status = starter.finish(); status != 0) {
      fail_silently(status);
    }
  }

  void wait_for_event() {
    std::array<pollfd, 2> events{{{relays_.get(), POLLIN, 0}, {children_.get(), POLLIN, 0}}};
    poll(events.data(), events.size(), milliseconds_left());
    if (events[0].revents != 0) {
      forward_signal();
    }
    if (events[1].revents != 0) {
      reap();
    }
  }

  void forward_signal() {
    Relay relay{};
    if (read(relays_.get(), &relay, sizeof relay) != sizeof relay) {
      throw std::runtime_error("the launcher was killed; killing the job");
    }
    for (const auto& [pid, rank] : ranks_) {
      if (!relay.typed || getpgid(pid) != plan_.terminal_group) {
        kill(pid, relay.signal);
      }
    }
    if (asks_to_end(relay.signal)) {
      last_request_ = Request{relay.signal, Clock::now()};
    }
    if (relay.signal == SIGTERM && !deadline_) {
      deadline_ = Clock::now() + kRequestedGrace;
    }
  }

  void reap() {
    // waitpid goes by age, but the signal names the child that ended first: the cause, where the
    // others may only have lost their peer.
    signalfd_siginfo first{};
    if (read(children_.get(), &first, sizeof first) == sizeof first && first.ssi_pid != 0) {
      try_reap(static_cast<pid_t>(first.ssi_pid));
    }
    while (try_reap(-1)) {
    }
  }

  bool try_reap(pid_t which) {
    int wait_status = 0;
    const pid_t pid = waitpid(which, &wait_status, WNOHANG);
    if (const auto rank = ranks_.extract(pid); rank && wait_status != 0 && !stopping_) {
      on_failure(rank.mapped(), wait_status);
    }
    return pid > 0;
  }

  void on_failure(int rank, int wait_status) {
    if (status_ == 0) {
      status_ =
          WIFEXITED(wait_status) ? WEXITSTATUS(wait_status) : kSignalStatus + WTERMSIG(wait_status);
    }
    const bool stop_others = !plan_.job.keep_going && !ranks_.empty();
    report("rank {} {}{}", rank, describe(wait_status), stop_others ? "; stopping the job" : "");
    if (stop_others) {
      stop();
    }
  }

  void fail_silently(int status) {
    status_ = status;
    stop();
  }

  void stop() {
    stopping_ = true;
    if (!deadline_) {
      deadline_ = Clock::now() + kGrace;
    }
    // Ranks that have just been asked to end are cleaning up, and SIGTERM would cut that short.
    const bool asked = last_request_ && Clock::now() < last_request_->time + kRequestedGrace;
    if (ranks_.empty() || !asked) {
      terminated_ = true;
      signal_descendants({SIGTERM, SIGCONT});  // A stopped process must run to act on it.
    }
  }

  [[nodiscard]] bool overdue() const { return deadline_ && Clock::now() >= *deadline_; }

  [[nodiscard]] int milliseconds_left() const {
    if (!deadline_) {
      return -1;
    }
    const auto left = std::chrono::ceil<std::chrono::milliseconds>(*deadline_ - Clock::now());
    return std::max(0, static_cast<int>(left.count()));
  }

  /// A forwarded signal that asks the job to end.
  struct Request {
    int signal;
    Clock::time_point time;
  };

  const Plan& plan_;
  const Descriptor& relays_;
  Descriptor children_ = watch_children();
  std::unordered_map<pid_t, int> ranks_;  ///< Those not yet reaped.
  int status_ = 0;
  bool stopping_ = false;    ///< Deaths from here on are our doing, and not reported.
  bool terminated_ = false;  ///< Every descendant has been sent SIGTERM.
  std::optional<Request> last_request_;
  std::optional<Clock::time_point> deadline_;  ///< For SIGKILL.
};

}  // namespace

void become_keeper(const Plan& plan, const Descriptor& relays) noexcept {
  // With a group and a name of its own, it outlives a SIGKILL aimed at the launcher by either.
  setpgid(0, 0);
  prctl(PR_SET_NAME, "wpl-keeper");
  sigset_t all;
  sigfillset(&all);
  sigprocmask(SIG_SETMASK, &all, nullptr);
  adopt_orphans();

  int status = EXIT_FAILURE;
  try {
    status = Keeper(plan, relays).run();
  } catch (const std::exception& error) {
    report("{}", error.what());
  }
  kill_descendants();
  _exit(status);
}

}  // namespace warpline::tool
