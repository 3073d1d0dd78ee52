// Chooses among a port's GIDs.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "transport/verbs/api.hpp"

namespace wpl::verbs {

/// The entry at `wanted` or, without one, the entry likeliest to reach other machines. Its index
/// fits in a byte. Throws an Error whose text follows the port's name.
[[nodiscard]] ibv_gid_entry choose_gid(ibv_context* device, std::uint8_t port,
                                       const ibv_port_attr& attributes,
                                       std::optional<std::uint8_t> wanted);

/// Returns the floating LID (FLID) in an InfiniBand GID, or 0 if it has none. A port of another
/// subnet addresses its packets to that, and the routers take them on.
[[nodiscard]] inline std::uint16_t floating_lid(const ibv_gid& gid) noexcept {
  return static_cast<std::uint16_t>(gid.raw[4] << 8 | gid.raw[5]);
}

/// Returns the number of an InfiniBand GID's subnet. The rest of the prefix can differ within a
/// subnet, since it holds the FLID.
[[nodiscard]] inline std::uint16_t subnet_number(const ibv_gid& gid) noexcept {
  return static_cast<std::uint16_t>(gid.raw[6] << 8 | gid.raw[7]);
}

/// "::ffff:192.0.2.1", "fe80::2:c903:0:1".
[[nodiscard]] std::string format_gid(const ibv_gid& gid);

}  // namespace wpl::verbs
