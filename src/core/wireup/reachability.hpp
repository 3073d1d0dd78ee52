// Finds out, while a comm is being made, whether its ranks' RDMA ports reach each other.
//
// Addresses cannot tell. Separate InfiniBand rails often have the same subnet prefix, and RoCE
// ports on different IP subnets may or may not have a router between them. So ranks send a packet.
#pragma once

#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "core/wireup/network_info.hpp"

namespace wpl {

/// Returns the pairs of ranks to try. They form a tree that spans all ranks, so if reaching is
/// transitive they speak for every pair. No pair lies within a machine, since such ranks never use
/// the network. `machines` has an id for each rank's machine, and there must be at least two.
[[nodiscard]] std::vector<std::pair<int, int>> pairs_to_probe(std::span<const int> machines);

/// Tries those pairs, collectively. Returns the same obstacle on every rank, or none on any.
[[nodiscard]] std::optional<Error> find_unreachable_ports(Bootstrap& bootstrap, NicLink& link,
                                                          const NetworkInfos& network,
                                                          std::span<const int> machines,
                                                          Duration network_timeout,
                                                          const Deadline& deadline);

}  // namespace wpl
