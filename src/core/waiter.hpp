#pragma once

#include <span>
#include <vector>

#include "base/deadline.hpp"
#include "core/comm.hpp"
#include "core/sleeper.hpp"

namespace wpl {

/// Drives comms while the caller waits for something:
///
///   while (!done()) { if (!waiter.step()) { /* the deadline has passed */ } }
///
/// While nothing happens it spins, then yields, then sleeps. The caller holds no Pass.
class Waiter {
 public:
  /// A negative timeout means the comm's WARPLINE_TIMEOUT. Other threads may wake `sleeper`.
  Waiter(std::span<Comm* const> comms, Duration timeout, Sleeper& sleeper,
         Role role = Role::kCaller);
  Waiter(const Waiter&) = delete;
  Waiter& operator=(const Waiter&) = delete;
  ~Waiter();

  /// Returns false once the deadline has passed.
  [[nodiscard]] bool step(const Request* awaited = nullptr) noexcept;

  /// Nothing is happening, and the next step will sleep until something does.
  [[nodiscard]] bool is_about_to_sleep() const noexcept {
    return phase_ == Phase::kAsleep && !must_poll_;
  }

  /// What else ends a sleep.
  struct Extra {
    std::vector<pollfd> fds;
    Duration longest = kForever;
    bool ready = false;  ///< Set when one of `fds` was.
  };
  [[nodiscard]] Extra& extra() noexcept { return extra_; }
  [[nodiscard]] bool sleeps_next() const noexcept { return phase_ == Phase::kAsleep; }

  [[nodiscard]] const Deadline& deadline() const noexcept { return deadline_; }

 private:
  enum class Phase { kActive, kSpinning, kYielding, kArmed, kAsleep };

  bool poll(const Request* awaited, Clock::time_point now, bool after_sleep) noexcept;
  bool on_idle(bool for_long) noexcept;
  void idle(Clock::time_point now) noexcept;
  void stay_awake(Clock::time_point now) noexcept;
  [[nodiscard]] Context* callers_context() const noexcept;
  void arm() noexcept;
  void disarm() noexcept;
  void sleep() noexcept;
  void restart() noexcept;

  std::span<Comm* const> comms_;
  Sleeper& sleeper_;
  const Role role_;
  const Deadline deadline_;
  Duration spin_{};       ///< How long to poll before sleeping,
  Duration busy_spin_{};  ///< and how much of that without yielding.
  Phase phase_ = Phase::kActive;
  Clock::time_point since_;            ///< When the comms went quiet, or were armed.
  Duration longest_sleep_ = kForever;  ///< That the comms allow.
  bool must_poll_ = false;
  bool can_be_woken_ = false;
  std::vector<pollfd> fds_;
  Extra extra_;
};

/// Drives the comm until `done`, which is called with a Pass. False at the deadline.
template <class Done>
bool drive_until(Comm& comm, Waiter& waiter, Done done) {
  for (bool in_time = true;; in_time = waiter.step()) {
    Comm::Pass pass(comm);
    pass.changed_nothing();
    if (done()) {
      return true;
    }
    if (!in_time) {
      return false;
    }
  }
}

/// The same, with no deadline.
template <class Done>
void drive_until(Comm& comm, Done done) {
  Comm* const only = &comm;
  Sleeper sleeper;
  Waiter waiter({&only, 1}, kForever, sleeper);
  drive_until(comm, waiter, done);
}

/// One look at a comm, for calls that do not wait. The caller holds no Pass.
void poll_once(Comm& comm) noexcept;

}  // namespace wpl
