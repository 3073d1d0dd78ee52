// What this process has learnt of its ports' networks. A split cannot carry the exchanges of
// trials, so its ranks tell each other what the comm that it came from has found.
#pragma once

#include <cstdint>
#include <string_view>

namespace wpl {

/// Ports with the same label were found to be on one network. No network has the label 0.
using NetworkLabel = std::uint32_t;

/// Keeps the label that a comm of `ranks` ranks has given a port, unless a larger comm has given it
/// one. So the ranks of the largest comm, from which others are split, agree. It is thread-safe.
void remember_network(std::string_view fabric, std::string_view address, NetworkLabel label,
                      int ranks);

/// Returns 0 for a port that has no label. It is thread-safe.
[[nodiscard]] NetworkLabel recall_network(std::string_view fabric, std::string_view address);

}  // namespace wpl
