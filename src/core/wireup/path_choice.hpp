#pragma once

#include "core/wireup/port_map.hpp"

namespace wpl {

/// Chooses the paths from `rank` to `peer`, who chooses the same ones. There are none unless the
/// two are joined. It takes the first of these kinds that the map has:
///
/// 1. Between their nearest ports, so that each of those has a path if it can.
/// 2. From each rank's nearest ports to the other's ports on the same networks.
/// 3. One between any two of their ports.
[[nodiscard]] PortPairs choose_paths(const PortMap& map, int rank, int peer);

/// Whether the ports that two ranks prefer to all others are on one network.
[[nodiscard]] bool are_first_ports_joined(const PortMap& map, int rank, int peer);

}  // namespace wpl
