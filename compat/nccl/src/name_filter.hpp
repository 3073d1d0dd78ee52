// The lists of NCCL_SOCKET_IFNAME and NCCL_IB_HCA, such as "eth,ib0", "=mlx5_0:1" and "^docker".
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace warpline::nccl {

/// Returns those of `names` that the list allows, in the list's order. Its entries are prefixes, or
/// whole names if it begins with "=". With a "^" before that, it lists what is not allowed. A name
/// may end with ":PORT", and then an entry with a port must have the same.
[[nodiscard]] std::vector<std::string> filter_names(std::string_view list,
                                                    std::span<const std::string> names);

}  // namespace warpline::nccl
