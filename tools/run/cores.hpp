// Divides the cores among the ranks.
#pragma once

#include <cstddef>
#include <vector>

#include "run/topology.hpp"

namespace warpline::tool {

/// Disjoint shares of the threads that this process may use, one for each rank. Empty if the ranks
/// are better left unbound.
std::vector<Threads> share_cores(std::size_t ranks);

/// Confines the calling process to `threads`. Binding only helps speed, so a refusal is ignored.
void bind_to(const Threads& threads);

}  // namespace warpline::tool
