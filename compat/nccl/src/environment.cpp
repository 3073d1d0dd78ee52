#include "environment.hpp"

#include <ifaddrs.h>
#include <net/if.h>
#include <netinet/in.h>
#include <strings.h>

#include <array>
#include <cctype>
#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <set>

#include "log.hpp"
#include "name_filter.hpp"
#include "variable.hpp"

namespace warpline::nccl {
namespace {

using Names = std::vector<std::string>;

constexpr const char* kLoopback = "lo";
constexpr int kHighestServiceLevel = 15;

/// Warpline cannot use a link-local IPv6 address.
bool has_usable_address(const ifaddrs& interface) {
  const sockaddr* const address = interface.ifa_addr;
  if (address == nullptr || (interface.ifa_flags & IFF_UP) == 0) {
    return false;
  }
  return address->sa_family == AF_INET ||
         (address->sa_family == AF_INET6 &&
          !IN6_IS_ADDR_LINKLOCAL(&reinterpret_cast<const sockaddr_in6*>(address)->sin6_addr));
}

Names list_interfaces() {
  ifaddrs* all = nullptr;
  if (::getifaddrs(&all) != 0) {
    fail(ncclSystemError, "cannot list the network interfaces: ", std::strerror(errno));
  }
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner(all, ::freeifaddrs);
  Names names;
  for (const ifaddrs* each = all; each != nullptr; each = each->ifa_next) {
    if (has_usable_address(*each) && std::ranges::count(names, each->ifa_name) == 0) {
      names.emplace_back(each->ifa_name);
    }
  }
  std::stable_partition(names.begin(), names.end(),
                        [](const std::string& name) { return name != kLoopback; });
  return names;
}

std::string join(const Names& names) {
  std::string text;
  for (const std::string& name : names) {
    text += (text.empty() ? "" : ",") + name;
  }
  return text;
}

/// Returns nothing if the variable is not set, or is negative, which NCCL takes for its default.
std::optional<int> number(const char* name, int most) {
  const std::string text = variable(name);
  if (text.empty()) {
    return std::nullopt;
  }
  char* end = nullptr;
  const std::int64_t value = std::strtoll(text.c_str(), &end, 0);
  if (*end != '\0' || value > most) {
    fail(ncclInvalidUsage, name, " is \"", text, "\"; expected a whole number up to ", most);
  }
  return value >= 0 ? std::optional(static_cast<int>(value)) : std::nullopt;
}

bool is_on(const char* name) { return number(name, INT_MAX).value_or(0) != 0; }

class SettingsText {
 public:
  /// Does nothing if the user has set `name`, or if `value` is empty.
  void add(const char* name, const std::string& value) {
    if (!value.empty() && variable(name).empty()) {
      text_ += concatenate(text_.empty() ? "" : "; ", name, '=', value);
    }
  }
  void add(const char* name, std::optional<int> value) {
    add(name, value ? std::to_string(*value) : "");
  }

  [[nodiscard]] const std::string& text() const noexcept { return text_; }

 private:
  std::string text_;
};

std::string choose_interfaces(const Names& interfaces) {
  const std::string list = variable("NCCL_SOCKET_IFNAME");
  if (list.empty() || !variable("WARPLINE_INTERFACE").empty()) {
    return "";
  }
  const Names chosen = filter_names(list, interfaces);
  if (chosen.empty()) {
    fail(ncclInvalidUsage, "NCCL_SOCKET_IFNAME=", list,
         " allows none of the interfaces that are up, which are: ", join(interfaces));
  }
  return join(chosen);
}

/// NCCL_IB_PKEY is an index into each port's table, where Warpline's setting is the key itself.
std::string choose_partition(const Devices& devices, const Names& ports) {
  const std::optional<int> index = number("NCCL_IB_PKEY", UINT16_MAX);
  if (!index || !variable("WARPLINE_PKEY").empty()) {
    return "";
  }
  std::set<std::uint16_t> partitions;
  for (const std::string& port : ports) {
    if (const auto partition = read_partition(devices.rdma_folder, port, *index)) {
      partitions.insert(*partition);
    }
  }
  if (partitions.empty()) {
    return "";
  }
  partitions.erase(0);  // Warpline passes over a port that lacks the key.
  if (partitions.size() != 1) {
    fail(ncclInvalidUsage, "NCCL_IB_PKEY=", *index, " is the index of ",
         partitions.empty() ? "no partition" : "different partitions", " on the ports ",
         join(ports), "; choose the ports with NCCL_IB_HCA, or give the key in WARPLINE_PKEY");
  }
  std::array<char, 8> key{};
  std::snprintf(key.data(), key.size(), "%#06x", *partitions.begin() | 0x8000U);
  return key.data();
}

/// As in NCCL, the config's traffic class is the service level too, where it can be one.
std::optional<int> choose_service_level(const Config& config) {
  const std::optional<int> level = number("NCCL_IB_SL", kHighestServiceLevel);
  return level || config.traffic_class > kHighestServiceLevel ? level : config.traffic_class;
}

/// Returns nothing if the variables leave every transport.
std::string choose_transports(const Config& config, bool has_no_allowed_port) {
  const std::string named = variable("NCCL_NET");
  const std::string& network = named.empty() ? config.network : named;
  const bool wants_sockets = ::strcasecmp(network.c_str(), "Socket") == 0;
  const bool wants_verbs = ::strcasecmp(network.c_str(), "IB") == 0;
  const bool has_ipc = !is_on("NCCL_P2P_DISABLE");
  const bool has_verbs = !wants_sockets && !is_on("NCCL_IB_DISABLE") && !has_no_allowed_port;
  if (has_ipc && has_verbs && !wants_verbs) {
    return "";
  }
  Names allowed;
  const auto allow = [&](const char* transport, bool is_allowed) {
    if (is_allowed) {
      allowed.emplace_back(transport);
    }
  };
  allow("cuda_ipc", has_ipc);
  allow("shm", !has_ipc && !is_on("NCCL_SHM_DISABLE"));
  allow("tcp", !wants_verbs);
  allow("verbs", has_verbs);
  allow("ofi", !wants_sockets && !wants_verbs);
  if (allowed.empty()) {
    fail(ncclInvalidUsage, "NCCL_NET=IB and the NCCL_*_DISABLE variables leave no transport");
  }
  return join(allowed);
}

std::string choose_log() {
  const Level level = log_level();
  return level == Level::kInfo ? "info" : level == Level::kWarn ? "warn" : "";
}

}  // namespace

Devices Devices::of_this_machine() {
  const bool needs_ports = !variable("NCCL_IB_HCA").empty() || !variable("NCCL_IB_PKEY").empty();
  return {variable("NCCL_SOCKET_IFNAME").empty() ? Names() : list_interfaces(),
          needs_ports ? list_rdma_ports(kRdmaFolder) : Names()};
}

std::string translate_settings(const Config& config, const Devices& devices) {
  const std::string port_list = variable("WARPLINE_NIC").empty() ? variable("NCCL_IB_HCA") : "";
  const Names ports = filter_names(port_list, devices.rdma_ports);
  const std::optional<int> traffic_class = number("NCCL_IB_TC", UINT8_MAX);
  const std::string transports = choose_transports(config, !port_list.empty() && ports.empty());
  SettingsText settings;
  settings.add("WARPLINE_TRANSPORT", transports);
  settings.add("WARPLINE_INTERFACE", choose_interfaces(devices.interfaces));
  settings.add("WARPLINE_NIC", join(ports));
  settings.add("WARPLINE_GID_INDEX", number("NCCL_IB_GID_INDEX", UINT8_MAX));
  settings.add("WARPLINE_TRAFFIC_CLASS", traffic_class ? traffic_class : config.traffic_class);
  settings.add("WARPLINE_SERVICE_LEVEL", choose_service_level(config));
  if (transports.empty() || transports.find("verbs") != std::string::npos) {
    settings.add("WARPLINE_PKEY",
                 choose_partition(devices, port_list.empty() ? devices.rdma_ports : ports));
  }
  settings.add("WARPLINE_LOG", choose_log());
  return settings.text();
}

std::uint32_t max_sms_of(const Config& config) {
  for (const char* const name : {"NCCL_MAX_CTAS", "NCCL_MAX_NCHANNELS"}) {
    if (const int most = number(name, INT_MAX).value_or(0); most != 0) {
      return variable("WARPLINE_MAX_SMS").empty() ? static_cast<std::uint32_t>(most) : 0;
    }
  }
  return config.max_sms;
}

}  // namespace warpline::nccl
