#include "sys/file_limit.hpp"

#include <fcntl.h>
#include <sys/resource.h>

#include <algorithm>
#include <cerrno>

namespace wpl {
namespace {

/// The descriptors that stay free for the application: a quarter of the customary limit of 1024.
constexpr rlim_t kSpareDescriptors = 256;

rlimit file_limit() noexcept {
  rlimit limit{RLIM_INFINITY, RLIM_INFINITY};
  ::getrlimit(RLIMIT_NOFILE, &limit);
  return limit;
}

/// The new limit is twice the need, so that a growing process raises it seldom.
bool try_make_room_for(rlim_t descriptors) noexcept {
  rlimit limit = file_limit();
  const rlim_t needed = descriptors + kSpareDescriptors;
  if (limit.rlim_cur >= std::min(needed, limit.rlim_max)) {
    return false;
  }
  limit.rlim_cur = std::min(2 * needed, limit.rlim_max);
  return ::setrlimit(RLIMIT_NOFILE, &limit) == 0;
}

/// Whether the `count` numbers just under the limit are free. Those are the last to be given out,
/// and looking at them alone costs the same however many descriptors are open.
bool is_top_free(rlim_t limit, rlim_t count) noexcept {
  if (count > limit) {
    return false;
  }
  for (rlim_t fd = limit - count; fd < limit; ++fd) {
    if (::fcntl(static_cast<int>(fd), F_GETFD) >= 0) {
      return false;
    }
  }
  return true;
}

}  // namespace

std::size_t most_descriptors() noexcept { return file_limit().rlim_max; }

void reserve_descriptors(std::size_t count) noexcept {
  const rlimit limit = file_limit();
  if (limit.rlim_cur < limit.rlim_max && !is_top_free(limit.rlim_cur, count + kSpareDescriptors)) {
    try_make_room_for(limit.rlim_cur + count);
  }
}

void keep_room_above(int fd) noexcept { try_make_room_for(static_cast<rlim_t>(fd)); }

bool try_raise_file_limit() noexcept {
  const int failure = errno;
  const bool has_risen = try_make_room_for(file_limit().rlim_cur);
  errno = failure;
  return has_risen;
}

}  // namespace wpl
