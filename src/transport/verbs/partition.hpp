// Chooses among a port's P_Keys.
#pragma once

#include <cstdint>
#include <optional>

#include "transport/verbs/api.hpp"

namespace wpl::verbs {

struct Partition {
  std::uint16_t index = 0;  ///< Its place in the port's P_Key table.
  std::uint16_t key = 0xffff;
};

/// Returns the first P_Key with full membership, of the partition `wanted` if that is given. Two
/// limited members drop each other's packets. RoCE has only the default key. Throws an Error whose
/// text follows the port's name.
[[nodiscard]] Partition choose_partition(ibv_context* device, std::uint8_t port,
                                         const ibv_port_attr& attributes,
                                         std::optional<std::uint16_t> wanted);

}  // namespace wpl::verbs
