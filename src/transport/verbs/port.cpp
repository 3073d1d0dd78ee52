#include "transport/verbs/port.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <bit>
#include <utility>
#include <vector>

#include "base/error.hpp"
#include "sys/topology.hpp"
#include "transport/verbs/gid.hpp"
#include "transport/verbs/survey.hpp"

namespace wpl::verbs {
namespace {

bool is_on_infiniband(const UsablePort& usable) {
  return usable.port.attributes.link_layer != IBV_LINK_LAYER_ETHERNET;
}

/// Zero if unknown, and for Soft-RoCE, which claims the speed of the interface under it.
int port_speed_mbps(const UsablePort& usable) {
  // Both attributes are codes of one bit. Ethernet ports use them too.
  static constexpr std::array kLanes{1, 4, 8, 12, 2, 0, 0, 0, 0};
  static constexpr std::array kLaneMbps{2500, 5000, 10000, 10000, 14000, 25000, 50000, 100000, 0};
  const ibv_port_attr& attributes = usable.port.attributes;
  return usable.soft_roce ? 0
                          : kLanes[std::countr_zero(attributes.active_width)] *
                                kLaneMbps[std::countr_zero(attributes.active_speed)];
}

/// Keeps the ports that seem to share a network with the fastest: those on its link layer, with
/// more than half its speed. Where a rank runs plays no part, so like machines agree.
void keep_main_network(std::vector<UsablePort>& ports) {
  std::pair<int, bool> best{};
  for (const UsablePort& each : ports) {
    best = std::max(best, {port_speed_mbps(each), is_on_infiniband(each)});
  }
  std::erase_if(ports, [&](const UsablePort& each) {
    return is_on_infiniband(each) != best.second ||
           (best.first > 0 && 2 * port_speed_mbps(each) <= best.first);
  });
}

/// Of equally near ports, the faster wins.
UsablePort& nearest_port(std::vector<UsablePort>& ports, std::string_view gpu_bus_id,
                         const Log& log) {
  if (ports.size() == 1) {
    return ports.front();
  }
  std::vector<std::string> bus_ids;
  for (const UsablePort& each : ports) {
    bus_ids.push_back(each.bus_id);
  }
  const Nearness nearness = measure_nearness(gpu_bus_id, bus_ids, log);
  const auto cost = [&](std::size_t index) {
    return std::pair(nearness.distances[index], -port_speed_mbps(ports[index]));
  };
  std::vector<std::size_t> best{0};
  for (std::size_t index = 1; index < ports.size(); ++index) {
    if (cost(index) < cost(best.front())) {
      best = {index};
    } else if (cost(index) == cost(best.front())) {
      best.push_back(index);
    }
  }
  return ports[best[nearness.position % best.size()]];
}

std::string describe_port(const UsablePort& usable) {
  const std::string kind =
      usable.soft_roce
          ? "Soft-RoCE"
          : fmt::format("{} at {} Gb/s", is_on_infiniband(usable) ? "InfiniBand" : "RoCE",
                        port_speed_mbps(usable) / 1000);
  return fmt::format("{} ({}, GID {} at index {})", usable.port.name, kind,
                     format_gid(usable.port.gid), usable.port.gid_index);
}

}  // namespace

Port open_nearest_port(const Settings& settings, std::string_view gpu_bus_id) {
  PortSurvey survey = survey_ports(settings);
  if (survey.usable.empty()) {
    throw Error(WPL_ERR_UNSUPPORTED, "no RDMA port can be used: {}",
                fmt::join(survey.refused, "; "));
  }
  const Log log(settings.log);
  if (!survey.refused.empty()) {
    log.info("RDMA ports left out: {}", fmt::join(survey.refused, "; "));
  }
  const std::size_t choices = survey.usable.size();
  keep_main_network(survey.usable);
  UsablePort& chosen = nearest_port(survey.usable, gpu_bus_id, log);
  log.info("chose the RDMA port {} out of {}, for {}{}", describe_port(chosen), choices,
           gpu_bus_id.empty() ? "this thread's processors" : "the GPU at ", gpu_bus_id);
  chosen.port.device = std::move(survey.devices[chosen.device_index]);
  return std::move(chosen.port);
}

}  // namespace wpl::verbs
