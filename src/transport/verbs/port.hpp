#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "base/settings.hpp"
#include "sys/topology.hpp"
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
  PciDevice place;          ///< Its speed is in Mb/s.
  std::string description;  ///< Its name, kind, speed and GID, for the log.
  bool is_bond = false;
};

/// Opens the ports that the settings allow, in the order of their names. If there are more than
/// kMostPorts, it keeps those nearest the GPU with this PCI bus id. Throws an Error that says what
/// is wrong with each port if none will do.
[[nodiscard]] std::vector<Port> open_ports(const Settings& settings, std::string_view gpu_bus_id);

/// Returns the indices of the ports, at most kMostPaths, that are nearest the GPU or, if its bus id
/// is empty, the calling thread's processors. The first is the one to prefer.
[[nodiscard]] std::vector<std::size_t> nearest_ports(std::span<const Port> ports,
                                                     std::string_view gpu_bus_id, const Log& log);

}  // namespace wpl::verbs
