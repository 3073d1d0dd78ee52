// Raises the soft limit on open files when the library's descriptors would come near it. The limit
// rises only then, and only as far as the hard limit, since some programs loop up to it.
#pragma once

#include <cstddef>

namespace wpl {

/// Returns the hard limit.
[[nodiscard]] std::size_t most_descriptors() noexcept;

/// Makes room for `count` descriptors beside those that are open, and for some of the
/// application's.
void reserve_descriptors(std::size_t count) noexcept;

/// Makes room above a descriptor that has just been opened. The kernel gives out the lowest free
/// number, so at least that many are open.
void keep_room_above(int fd) noexcept;

/// Raises the limit after an EMFILE. False if it can rise no further. Keeps errno.
[[nodiscard]] bool try_raise_file_limit() noexcept;

}  // namespace wpl
