#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "base/settings.hpp"
#include "transport/verbs/api.hpp"
#include "transport/verbs/partition.hpp"

namespace wpl::verbs {

/// An active port of an open device, with the address that we use on it.
struct Port {
  Owned<ibv_context> device;
  std::string name;  ///< "mlx5_0:1".
  std::uint8_t number = 0;
  ibv_device_attr_ex limits{};
  ibv_port_attr attributes{};
  std::uint32_t speed = 0;  ///< The code of its active speed, which may not fit in `attributes`.
  std::uint8_t gid_index = 0;
  ibv_gid gid{};
  Partition partition;
};

/// Opens the port that the settings allow and that is nearest the GPU with this PCI bus id or, if
/// that is empty, the calling thread's processors. Throws an Error that says what is wrong with
/// each port if none will do.
[[nodiscard]] Port open_nearest_port(const Settings& settings, std::string_view gpu_bus_id);

}  // namespace wpl::verbs
