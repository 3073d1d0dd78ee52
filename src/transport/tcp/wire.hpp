// How frames lie in a TCP stream: a header, then the payload. kWireVersion covers it.
#pragma once

#include <bit>
#include <cstdint>

namespace wpl::tcp {

static_assert(std::endian::native == std::endian::little, "the wire format is little-endian");

/// Up to here one more copy costs less than a rendezvous's round trip.
inline constexpr std::uint32_t kLongestFrameBytes = 256 * 1024;

/// Long enough to make the system call's cost small, and short enough that control frames do not
/// wait long behind it.
inline constexpr std::uint32_t kLongestStreamFrameBytes = 1024 * 1024;

enum class Form : std::uint8_t {
  kWhole,
  kStream,    ///< May be handed over in any pieces.
  kFarewell,  ///< The last frame. Its payload says why the sender left.
};

struct WireHeader {
  std::uint32_t bytes;
  std::uint8_t kind;
  Form form;
  std::uint16_t unused;
  std::uint64_t word;
};
static_assert(sizeof(WireHeader) == 16);

}  // namespace wpl::tcp
