#pragma once

#include <poll.h>
#include <unistd.h>

#include <span>
#include <string_view>
#include <utility>

#include "base/deadline.hpp"
#include "sys/fork.hpp"

namespace wpl {

/// Owns a file descriptor.
class Fd {
 public:
  Fd() = default;
  explicit Fd(int fd) noexcept : fd_(fd) {}
  Fd(Fd&& other) noexcept
      : fd_(std::exchange(other.fd_, -1)), withheld_(std::exchange(other.withheld_, false)) {}
  Fd& operator=(Fd&& other) noexcept {
    Fd taken(std::move(other));
    std::swap(fd_, taken.fd_);
    std::swap(withheld_, taken.withheld_);
    return *this;
  }
  ~Fd() {
    if (withheld_) {
      release_on_fork(fd_);
    }
    if (fd_ >= 0) {
      ::close(fd_);
    }
  }

  /// Takes a system call's result, or throws "cannot <action>".
  [[nodiscard]] static Fd checked(int fd, std::string_view action);

  /// See withhold_on_fork.
  void withhold_from_children() {
    withhold_on_fork(fd_);
    withheld_ = true;
  }

  [[nodiscard]] int get() const noexcept { return fd_; }
  explicit operator bool() const noexcept { return fd_ >= 0; }

 private:
  int fd_ = -1;
  bool withheld_ = false;
};

/// Sleeps until an fd is ready, a signal arrives or the time is up. True in the first case.
bool poll_for(std::span<pollfd> fds, Duration timeout);

/// An eventfd: readable from ring() until clear().
class Bell {
 public:
  Bell();
  void ring() const noexcept;
  void clear() const noexcept;
  [[nodiscard]] int fd() const noexcept { return fd_.get(); }

 private:
  Fd fd_;
};

}  // namespace wpl
