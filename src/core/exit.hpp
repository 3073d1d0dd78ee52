// What the library does when the process exits with comms that are still open.
#pragma once

#include "base/error.hpp"
#include "base/list.hpp"

namespace wpl {

/// A comm, as the list of those that are open at exit sees it.
class ExitHandler {
 public:
  /// Runs on the exiting thread, after the program's own exit handlers and static destructors.
  virtual void at_exit() noexcept = 0;

  Hook<ExitHandler> exit_hook{};

 protected:
  ~ExitHandler() = default;
};

/// Has exit() deliver the comm's ended sends, which over a network may still be in the process,
/// report its unread failure, and tell its peers that the rank has not died.
void deliver_at_exit(ExitHandler& comm) noexcept;
void forget_at_exit(ExitHandler& comm) noexcept;

/// Reports a failure to close that no caller will read. It goes to stderr, and the process will not
/// exit with status 0.
void report_unchecked(int rank, const Error& failure) noexcept;

}  // namespace wpl
