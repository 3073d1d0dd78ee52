#pragma once

namespace wpl {

/// Makes children of fork() lose `fd`, until release_on_fork(). A peer learns of our death when our
/// sockets close, which a child that never calls exec would otherwise put off for its whole life.
void withhold_on_fork(int fd);
void release_on_fork(int fd) noexcept;

}  // namespace wpl
