// Numbers as people type and read them.
#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>

namespace warpline::bench {

/// In lower case, without the spaces around it.
std::string folded(std::string_view text);

/// "8", "64K", "64 KiB", "1.5MB": units count in 1024s. Empty unless it is a whole number of bytes.
std::optional<std::size_t> parse_bytes(std::string_view text);

/// "0.5", "2s", "50 ms", "1min": seconds if there is no unit.
std::optional<double> parse_seconds(std::string_view text);

/// A decimal number with no unit.
std::optional<std::size_t> parse_count(std::string_view text);

/// In the largest unit that keeps it exact, such as "64 KiB" or "1025 B".
std::string format_bytes(std::size_t bytes);

}  // namespace warpline::bench
