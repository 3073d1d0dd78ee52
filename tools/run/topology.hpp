// The machine's cores, as hwloc sees them.
#pragma once

#include <vector>

namespace warpline::tool {

/// Hardware threads, by the kernel's numbers.
using Threads = std::vector<unsigned>;

/// The threads of each core, with cores that share a cache or a package next to each other.
/// Throws std::runtime_error if hwloc is missing or fails.
std::vector<Threads> discover_cores();

}  // namespace warpline::tool
