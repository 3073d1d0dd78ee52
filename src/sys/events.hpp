#pragma once

#include <cstdint>
#include <deque>

#include "sys/fd.hpp"

namespace wpl {

/// Creates an epoll set that is readable while any of `readable` is.
[[nodiscard]] Fd make_epoll(std::initializer_list<int> readable = {});

/// Adds one more descriptor to a set that make_epoll() has made.
void add_to_epoll(const Fd& epoll, int readable);

/// An epoll set whose descriptors each have a handler. It is what a waiting thread sleeps on.
class Events {
 public:
  class Handler {
   public:
    virtual void on_readable(std::uint32_t token) = 0;

   protected:
    ~Handler() = default;
  };

  /// Watches `fd`, level-triggered. The handler must tolerate a call just after remove().
  void add(const Fd& fd, Handler& handler, std::uint32_t token);
  void remove(const Fd& fd) noexcept;

  /// Runs the handlers of what is ready, without waiting. True if there were any.
  bool dispatch();

  [[nodiscard]] int fd() const noexcept { return epoll_.get(); }

 private:
  struct Watch {
    Handler* handler;
    std::uint32_t token;
  };

  Fd epoll_ = make_epoll();
  std::deque<Watch> watches_;
};

}  // namespace wpl
