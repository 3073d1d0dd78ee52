#pragma once

#include <cstddef>
#include <cstring>

namespace wpl {

/// memcpy for at most 48 bytes, as overlapping fixed-size moves: no call and no loop.
[[gnu::always_inline]] inline void copy_small(std::byte* to, const std::byte* from,
                                              std::size_t bytes) noexcept {
  if (bytes - 8 <= 8) [[likely]] {
    std::memcpy(to, from, 8);
    std::memcpy(to + bytes - 8, from + bytes - 8, 8);
  } else if (bytes > 16) {
    std::memcpy(to, from, 16);
    std::memcpy(to + bytes / 2 - 8, from + bytes / 2 - 8, 16);
    std::memcpy(to + bytes - 16, from + bytes - 16, 16);
  } else if (bytes >= 4) {
    std::memcpy(to, from, 4);
    std::memcpy(to + bytes - 4, from + bytes - 4, 4);
  } else if (bytes != 0) {
    to[0] = from[0];
    to[bytes / 2] = from[bytes / 2];
    to[bytes - 1] = from[bytes - 1];
  }
}

}  // namespace wpl
