#pragma once

#include <poll.h>
#include <unistd.h>

#include <span>
#include <string_view>
#include <utility>

#include "base/deadline.hpp"

namespace wpl {

/// Owns a file descriptor.
class Fd {
 public:
  Fd() = default;
  explicit Fd(int fd) noexcept : fd_(fd) {}
  Fd(Fd&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  Fd& operator=(Fd&& other) noexcept {
    Fd taken(std::move(other));
    std::swap(fd_, taken.fd_);
    return *this;
  }
  ~Fd() {
    if (fd_ >= 0) {
      ::close(fd_);
    }
  }

  /// Takes a system call's result, or throws "cannot <action>".
  [[nodiscard]] static Fd checked(int fd, std::string_view action);

  [[nodiscard]] int get() const noexcept { return fd_; }
  explicit operator bool() const noexcept { return fd_ >= 0; }

 private:
  int fd_ = -1;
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
