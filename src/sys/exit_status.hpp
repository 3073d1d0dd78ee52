#pragma once

#include <sys/types.h>

namespace wpl {

/// For a process that is known to be ending: whether its exit status is 0. It is false once the
/// parent has reaped it. Freeing a CUDA context delays that by many milliseconds.
[[nodiscard]] bool is_exiting_with_success(pid_t process);

}  // namespace wpl
