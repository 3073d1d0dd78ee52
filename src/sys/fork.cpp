#include "sys/fork.hpp"

#include <fcntl.h>
#include <pthread.h>
#include <unistd.h>

#include <mutex>
#include <unordered_set>

namespace wpl {
namespace {

struct Withheld {
  std::mutex mutex;
  std::unordered_set<int> fds;
};

/// Never destroyed: comms in static objects may outlive any static of ours.
Withheld& withheld() {
  static Withheld& instance = *new Withheld;
  return instance;
}

/// The numbers stay taken, since their owners exist in the child too.
void replace_in_child() {
  const int nothing = ::open("/dev/null", O_RDWR | O_CLOEXEC);
  for (const int fd : withheld().fds) {
    ::dup3(nothing, fd, O_CLOEXEC);
  }
  ::close(nothing);
  withheld().mutex.unlock();
}

}  // namespace

void withhold_on_fork(int fd) {
  Withheld& all = withheld();
  static std::once_flag registered;
  std::call_once(registered, [] {
    ::pthread_atfork([] { withheld().mutex.lock(); }, [] { withheld().mutex.unlock(); },
                     replace_in_child);
  });
  const std::lock_guard lock(all.mutex);
  all.fds.insert(fd);
}

void release_on_fork(int fd) noexcept {
  const std::lock_guard lock(withheld().mutex);
  withheld().fds.erase(fd);
}

}  // namespace wpl
