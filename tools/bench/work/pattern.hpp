// The bytes of a validated message. Each depends on its position and on the message's number, so
// stale, swapped, shifted and missing data all show.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace warpline::bench {

/// `part` begins `offset` bytes into message `number`, and `offset` is a multiple of 8.
void write_pattern(std::span<std::byte> part, std::size_t offset, std::uint64_t number);

/// Throws std::runtime_error, naming the first wrong byte.
void check_pattern(std::span<const std::byte> part, std::size_t offset, std::uint64_t number);

}  // namespace warpline::bench
