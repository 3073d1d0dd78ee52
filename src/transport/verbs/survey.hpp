// Finds the ports that the transport could use.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "base/settings.hpp"
#include "transport/verbs/port.hpp"

namespace wpl::verbs {

struct UsablePort {
  Port port;                     ///< Without its device, which other ports may share.
  std::size_t device_index = 0;  ///< In PortSurvey::devices.
  std::string bus_id;            ///< Empty if unknown.
  bool soft_roce = false;
};

struct PortSurvey {
  std::vector<std::unique_ptr<ibv_context, CloseDevice>> devices;
  std::vector<UsablePort> usable;    ///< By name.
  std::vector<std::string> refused;  ///< "mlx5_1:1 is down".
};

/// Throws Error if the machine has no RDMA device at all.
[[nodiscard]] PortSurvey survey_ports(const Settings& settings);

}  // namespace wpl::verbs
