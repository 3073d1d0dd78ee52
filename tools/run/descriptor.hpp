// An owner for a file descriptor.
#pragma once

#include <fcntl.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <system_error>
#include <utility>

namespace warpline::tool {

class Descriptor {
 public:
  explicit Descriptor(int fd) : fd_(fd) {}
  Descriptor(Descriptor&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  ~Descriptor() { close(); }

  [[nodiscard]] int get() const { return fd_; }

  void close() {
    if (fd_ >= 0) {
      ::close(std::exchange(fd_, -1));
    }
  }

 private:
  int fd_;
};

/// Returns the result of a system call, or throws `failure` with the system's reason.
inline int checked(int result, const char* failure) {
  if (result < 0) {
    throw std::system_error(errno, std::generic_category(), failure);
  }
  return result;
}

/// Both ends close on exec.
struct Pipe {
  Descriptor reader;
  Descriptor writer;

  static Pipe open() {
    std::array<int, 2> ends{};
    checked(pipe2(ends.data(), O_CLOEXEC), "cannot make a pipe");
    return {above_standard_streams(ends[0]), above_standard_streams(ends[1])};
  }

 private:
  /// If the caller closed stderr, a pipe with its number would receive our messages.
  static Descriptor above_standard_streams(int fd) {
    const Descriptor original(fd);
    return Descriptor(checked(fcntl(fd, F_DUPFD_CLOEXEC, STDERR_FILENO + 1), "cannot make a pipe"));
  }
};

}  // namespace warpline::tool
