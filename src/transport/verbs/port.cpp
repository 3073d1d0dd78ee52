#include "transport/verbs/port.hpp"

#include <fmt/ranges.h>
#include <fnmatch.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cerrno>
#include <system_error>
#include <utility>
#include <vector>

#include "base/error.hpp"
#include "transport/ports.hpp"
#include "transport/verbs/gid.hpp"

namespace wpl::verbs {
namespace {

// ---- Finding the usable ports ------------------------------------------------------------------

struct UsablePort {
  Port port;                     ///< Without its device, which other ports may share.
  std::size_t device_index = 0;  ///< In PortSurvey::devices.
  std::string bus_id;            ///< Empty if unknown.
  bool soft_roce = false;
};

struct PortSurvey {
  std::vector<Owned<ibv_context>> devices;
  std::vector<UsablePort> usable;    ///< By name.
  std::vector<std::string> refused;  ///< "mlx5_1:1 is down".
};

// The checks here throw an Error whose text follows the name of the device or port.

[[noreturn]] void refuse_for(const char* failure, int code) {
  throw Error(WPL_ERR_UNSUPPORTED, "{} ({}{})", failure, std::generic_category().message(code),
              code == ENOMEM ? "; ulimit -l may be too low" : "");
}

/// Without a port, asks whether any port of the device may be named.
void require_named(const Settings& settings, const char* device, std::optional<int> port) {
  const auto matches = [&](const std::string& entry) {
    const std::size_t colon = entry.find(':');
    return ::fnmatch(entry.substr(0, colon).c_str(), device, 0) == 0 &&
           (!port || colon == std::string::npos ||
            ::fnmatch(&entry[colon + 1], std::to_string(*port).c_str(), 0) == 0);
  };
  if (!settings.nics.empty() && std::ranges::none_of(settings.nics, matches)) {
    throw Error(WPL_ERR_UNSUPPORTED, "is not in WARPLINE_NIC={}", fmt::join(settings.nics, ","));
  }
}

/// iWARP can connect only through rdma_cm, and usNIC has only datagrams.
void require_infiniband_transport(const ibv_device& device) {
  if (device.transport_type != IBV_TRANSPORT_IB) {
    throw Error(WPL_ERR_UNSUPPORTED, "is {} InfiniBand nor RoCE",
                device.transport_type == IBV_TRANSPORT_IWARP ? "iWARP, neither" : "neither");
  }
}

template <class Object>
Owned<Object> own_for_trial(Object* object, const char* failure) {
  if (object == nullptr) {
    refuse_for(failure, errno);
  }
  return Owned<Object>(object);
}

/// No attribute says whether a device has them.
void require_reliable_connections(ibv_context* device) {
  const Api& calls = api();
  const auto domain = own_for_trial(calls.alloc_pd(device), "cannot create a protection domain");
  const auto queue = own_for_trial(calls.create_cq(device, 2, nullptr, nullptr, 0),
                                   "cannot create a completion queue");
  ibv_qp_init_attr wanted{};
  wanted.send_cq = wanted.recv_cq = queue.get();
  wanted.cap.max_send_wr = wanted.cap.max_recv_wr = 1;
  wanted.cap.max_send_sge = wanted.cap.max_recv_sge = 1;
  wanted.qp_type = IBV_QPT_RC;
  own_for_trial(calls.create_qp(domain.get(), &wanted), "cannot create an RC queue pair");
}

void require_active(const ibv_port_attr& attributes) {
  if (attributes.state == IBV_PORT_INIT || attributes.state == IBV_PORT_ARMED) {
    throw Error(WPL_ERR_UNSUPPORTED, "is not active (is a subnet manager running?)");
  }
  if (attributes.state != IBV_PORT_ACTIVE) {
    throw Error(WPL_ERR_UNSUPPORTED, "is down");
  }
}

/// What the ports of a device have in common.
struct SurveyedDevice {
  Owned<ibv_context> context;
  ibv_device_attr_ex limits{};
  std::string bus_id;
  bool soft_roce = false;
};

SurveyedDevice survey_device(const Settings& settings, ibv_device& listed) {
  require_named(settings, listed.name, std::nullopt);
  require_infiniband_transport(listed);
  SurveyedDevice device;
  device.context.reset(api().open_device(&listed));
  if (!device.context) {
    refuse_for("cannot be opened", errno);
  }
  if (const int failure = query_device(device.context.get(), device.limits); failure != 0) {
    refuse_for("cannot be queried", failure);
  }
  device.bus_id = pci_bus_id_at(std::string(listed.ibdev_path) + "/device");
  // Older kernels give Soft-RoCE no vendor. The lack of a PCI device alone proves nothing, since a
  // container may hide sysfs.
  constexpr std::uint32_t kSoftRoceVendor = 0xffffff;
  const std::uint32_t vendor = device.limits.orig_attr.vendor_id;
  device.soft_roce = vendor == kSoftRoceVendor || (vendor == 0 && device.bus_id.empty());
  if (device.soft_roce && settings.nics.empty() && (settings.transports & kTcp) != 0) {
    throw Error(WPL_ERR_UNSUPPORTED,
                "is Soft-RoCE, which is slower than TCP (name it in WARPLINE_NIC to use it)");
  }
  require_reliable_connections(device.context.get());
  if (device.limits.orig_attr.max_srq <= 0) {
    throw Error(WPL_ERR_UNSUPPORTED, "has no shared receive queues");
  }
  return device;
}

Port survey_port(const Settings& settings, const SurveyedDevice& device, std::uint8_t number) {
  Port port;
  port.number = number;
  port.limits = device.limits;
  if (const int failure = query_port(device.context.get(), number, port.attributes); failure != 0) {
    refuse_for("cannot be queried", failure);
  }
  require_active(port.attributes);
  const std::uint32_t extended_speed = query_extended_speed(device.context.get(), number);
  port.speed = extended_speed != 0 ? extended_speed : port.attributes.active_speed;
  const ibv_gid_entry entry =
      choose_gid(device.context.get(), number, port.attributes, settings.gid_index);
  port.gid_index = static_cast<std::uint8_t>(entry.gid_index);
  port.gid = entry.gid;
  port.partition =
      choose_partition(device.context.get(), number, port.attributes, settings.partition);
  return port;
}

void add_ports(PortSurvey& survey, const Settings& settings, ibv_device& listed) {
  SurveyedDevice device = survey_device(settings, listed);
  if (device.limits.orig_attr.phys_port_cnt == 0) {
    throw Error(WPL_ERR_UNSUPPORTED, "has no port");
  }
  for (int number = 1; number <= device.limits.orig_attr.phys_port_cnt; ++number) {
    const std::string name = fmt::format("{}:{}", listed.name, number);
    try {
      require_named(settings, listed.name, number);
      Port port = survey_port(settings, device, static_cast<std::uint8_t>(number));
      port.name = name;
      survey.usable.push_back(
          {std::move(port), survey.devices.size(), device.bus_id, device.soft_roce});
    } catch (const Error& error) {
      survey.refused.push_back(fmt::format("{} {}", name, error.what()));
    }
  }
  survey.devices.push_back(std::move(device.context));
}

/// Throws Error if the machine has no RDMA device at all.
PortSurvey survey_ports(const Settings& settings) {
  const Api& calls = api();
  int count = 0;
  const std::unique_ptr<ibv_device*, void (*)(ibv_device**)> list(calls.get_device_list(&count),
                                                                  calls.free_device_list);
  if (!list && errno != ENOSYS) {  // ENOSYS: the kernel has no RDMA module loaded.
    refuse_for("there is no RDMA device that can be listed", errno);
  }
  if (!list || count <= 0) {
    throw Error(WPL_ERR_UNSUPPORTED, "there is no RDMA device");
  }
  // The list's order is not promised, and ties must fall the same way on every machine.
  std::vector<ibv_device*> devices(list.get(), list.get() + count);
  std::sort(devices.begin(), devices.end(),
            [](ibv_device* a, ibv_device* b) { return ::strverscmp(a->name, b->name) < 0; });
  PortSurvey survey;
  for (ibv_device* device : devices) {
    try {
      add_ports(survey, settings, *device);
    } catch (const Error& error) {
      survey.refused.push_back(fmt::format("{} {}", device->name, error.what()));
    }
  }
  return survey;
}

// ---- Choosing some -----------------------------------------------------------------------------

bool is_on_infiniband(const UsablePort& usable) {
  return usable.port.attributes.link_layer != IBV_LINK_LAYER_ETHERNET;
}

/// Zero if unknown, and for Soft-RoCE, which claims the speed of the interface under it.
int port_speed_mbps(const UsablePort& usable) {
  // Both attributes are codes of one bit. Ethernet ports use them too.
  static constexpr std::array kLanes{1, 4, 8, 12, 2, 0, 0, 0, 0};
  static constexpr std::array kLaneMbps{2500,  5000,  10000,  10000,  14000,
                                        25000, 50000, 100000, 200000, 0};
  const ibv_port_attr& attributes = usable.port.attributes;
  const auto speed =
      std::min<std::size_t>(std::countr_zero(usable.port.speed), kLaneMbps.size() - 1);
  return usable.soft_roce ? 0
                          : kLanes[std::countr_zero(attributes.active_width)] * kLaneMbps[speed];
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

std::string describe_port(const UsablePort& usable) {
  const std::string kind =
      usable.soft_roce
          ? "Soft-RoCE"
          : fmt::format("{} at {} Gb/s", is_on_infiniband(usable) ? "InfiniBand" : "RoCE",
                        port_speed_mbps(usable) / 1000);
  return fmt::format("{} ({}, GID {} at index {})", usable.port.name, kind,
                     format_gid(usable.port.gid), usable.port.gid_index);
}

/// Each port gets a context of its own, and so its own asynchronous events.
Port take_port(PortSurvey& survey, UsablePort& usable) {
  ibv_device* const device = survey.devices[usable.device_index]->device;
  usable.port.description = describe_port(usable);
  usable.port.place = {usable.bus_id, port_speed_mbps(usable)};
  // The drivers name a bond's device so: mlx5_bond_0, bnxt_re_bond0, hns_bond_0.
  usable.port.is_bond = usable.port.name.find("bond") != std::string::npos;
  usable.port.device.reset(api().open_device(device));
  if (!usable.port.device) {
    refuse_for((usable.port.name + " cannot be opened").c_str(), errno);
  }
  return std::move(usable.port);
}

void drop_surplus_ports(std::vector<UsablePort>& ports, std::string_view gpu_bus_id,
                        const Log& log) {
  std::vector<PciDevice> places;
  places.reserve(ports.size());
  for (const UsablePort& each : ports) {
    places.push_back({each.bus_id, port_speed_mbps(each)});
  }
  std::vector<std::size_t> nearest = choose_nearest(gpu_bus_id, places, log);
  nearest.resize(std::min(nearest.size(), kMostPaths));
  for (std::size_t index = ports.size(); ports.size() > kMostPorts;) {
    if (std::ranges::find(nearest, --index) == nearest.end()) {
      ports.erase(ports.begin() + static_cast<std::ptrdiff_t>(index));
    }
  }
}

}  // namespace

std::vector<Port> open_ports(const Settings& settings, std::string_view gpu_bus_id) {
  PortSurvey survey = survey_ports(settings);
  if (survey.usable.empty()) {
    throw Error(WPL_ERR_UNSUPPORTED, "no RDMA port can be used: {}",
                fmt::join(survey.refused, "; "));
  }
  const Log log(settings.log);
  if (!survey.refused.empty()) {
    log.info("RDMA ports left out: {}", fmt::join(survey.refused, "; "));
  }
  keep_main_network(survey.usable);
  if (survey.usable.size() > kMostPorts) {
    drop_surplus_ports(survey.usable, gpu_bus_id, log);
  }
  std::vector<Port> ports;
  ports.reserve(survey.usable.size());
  for (UsablePort& each : survey.usable) {
    ports.push_back(take_port(survey, each));
  }
  return ports;
}

std::vector<std::size_t> nearest_ports(std::span<const Port> ports, std::string_view gpu_bus_id,
                                       const Log& log) {
  std::vector<PciDevice> places;
  for (const Port& each : ports) {
    places.push_back(each.place);
  }
  std::vector<std::size_t> nearest = choose_nearest(gpu_bus_id, places, log);
  nearest.resize(std::min(nearest.size(), kMostPaths));
  for (const std::size_t index : nearest) {
    log.info("chose the RDMA port {} out of {}, for {}{}", ports[index].description, ports.size(),
             gpu_bus_id.empty() ? "this thread's processors" : "the GPU at ", gpu_bus_id);
  }
  return nearest;
}

}  // namespace wpl::verbs
