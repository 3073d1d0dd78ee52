// Finds out, while a comm is being made, which of its ranks' RDMA ports reach each other.
//
// Addresses cannot tell. Separate InfiniBand rails often have the same subnet prefix, and RoCE
// ports on different IP subnets may or may not have a router between them. So ranks send a packet.
#pragma once

#include "core/wireup/port_map.hpp"

namespace wpl {

/// How long a trial waits for its route, and again for its answer. `left` is the time that remains
/// for making the comm.
[[nodiscard]] Duration probe_patience(Duration network_timeout, Duration left) noexcept;

/// Tries ports, collectively, and notes the same outcomes in every rank's `map`. `link` is null on
/// a rank that has none.
void probe_ports(Bootstrap& bootstrap, NicLink* link, PortMap& map, Duration network_timeout,
                 const Deadline& deadline);

}  // namespace wpl
