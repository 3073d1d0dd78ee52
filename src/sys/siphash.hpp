#pragma once

#include <cstddef>
#include <span>

#include "sys/secret.hpp"

namespace wpl {

/// SipHash-2-4 with 128 bits of output (Aumasson and Bernstein): nobody can compute it without the
/// key. The words of the key and of the result are the specification's little-endian halves.
[[nodiscard]] Secret siphash(const Secret& key, std::span<const std::byte> message) noexcept;

}  // namespace wpl
