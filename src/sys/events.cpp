#include "sys/events.hpp"

#include <sys/epoll.h>

#include <array>

#include "base/error.hpp"

namespace wpl {

Fd make_epoll(std::initializer_list<int> readable) {
  Fd epoll = Fd::open([] { return ::epoll_create1(EPOLL_CLOEXEC); }, "create an epoll set");
  for (const int fd : readable) {
    add_to_epoll(epoll, fd);
  }
  return epoll;
}

void add_to_epoll(const Fd& epoll, int readable) {
  epoll_event event{EPOLLIN, {}};
  if (::epoll_ctl(epoll.get(), EPOLL_CTL_ADD, readable, &event) != 0) {
    throw_errno("watch a descriptor");
  }
}

void Events::add(const Fd& fd, Handler& handler, std::uint32_t token) {
  epoll_event event{EPOLLIN, {&watches_.emplace_back(Watch{&handler, token})}};
  if (::epoll_ctl(epoll_.get(), EPOLL_CTL_ADD, fd.get(), &event) != 0) {
    throw_errno("watch a peer's connection");
  }
}

void Events::remove(const Fd& fd) noexcept {
  if (fd) {
    ::epoll_ctl(epoll_.get(), EPOLL_CTL_DEL, fd.get(), nullptr);
  }
}

bool Events::dispatch() {
  std::array<epoll_event, 64> ready;
  const int count = ::epoll_wait(epoll_.get(), ready.data(), ready.size(), 0);
  for (int i = 0; i < count; ++i) {
    const Watch& watch = *static_cast<const Watch*>(ready[static_cast<std::size_t>(i)].data.ptr);
    watch.handler->on_readable(watch.token);
  }
  return count > 0;
}

}  // namespace wpl
