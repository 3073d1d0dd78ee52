#include "transport/ofi/provider.hpp"

#include <fmt/ranges.h>
#include <fnmatch.h>
#include <ifaddrs.h>
#include <net/if.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <thread>
#include <vector>

#include "base/error.hpp"
#include "sys/interfaces.hpp"
#include "sys/topology.hpp"
#include "transport/ofi/hardware.hpp"
#include "transport/ofi/side_effects.hpp"
#include "transport/ofi/wire.hpp"

namespace wpl::ofi {
namespace {

using Infos = std::vector<const fi_info*>;

/// The hints list every mode that we honour, so a provider that needs another is not returned.
Owned<fi_info> make_hints(const std::string& provider, std::uint64_t capabilities) {
  Owned<fi_info> hints = copy_of(nullptr);
  hints->caps = capabilities;
  hints->mode = FI_CONTEXT | FI_CONTEXT2 | FI_ASYNC_IOV;
  hints->ep_attr->type = FI_EP_RDM;
  hints->domain_attr->mr_mode = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY |
                                FI_MR_ENDPOINT | FI_MR_HMEM;
  hints->domain_attr->resource_mgmt = FI_RM_ENABLED;
  hints->fabric_attr->prov_name = provider.empty() ? nullptr : ::strdup(provider.c_str());
  return hints;
}

/// Returns null if nothing matches the hints.
Owned<fi_info> list_infos(const fi_info& hints) {
  const SignalKeeper keeper;
  fi_info* list = nullptr;
  const int code = api().getinfo(api_version(), nullptr, nullptr, 0, &hints, &list);
  if (code != 0 && code != -FI_ENODATA) {
    throw Error(WPL_ERR_UNSUPPORTED, "cannot list libfabric's providers: {}",
                api().strerror(-code));
  }
  return Owned<fi_info>(code == 0 ? list : nullptr);
}

std::vector<std::string> providers_to_try(const Settings& settings) {
  if (!settings.ofi_provider.empty()) {
    return {settings.ofi_provider};
  }
  std::vector<std::string> names{"efa", "cxi", "opx", "psm2"};
  if (is_only_network(settings)) {
    names.insert(names.end(), {"verbs", "tcp"});
  }
  if (std::getenv("FI_PROVIDER") != nullptr && is_only_network(settings)) {
    names.emplace_back();  // Whichever provider FI_PROVIDER leaves.
  }
  return names;
}

/// A pattern may name a port, which libfabric does not. EFA's domains end in "-rdm".
bool is_named(const fi_info& info, const std::string& pattern) {
  const std::string device = pattern.substr(0, pattern.find(':'));
  const char* const domain = info.domain_attr->name;
  return ::fnmatch(device.c_str(), domain, 0) == 0 ||
         ::fnmatch((device + "-rdm").c_str(), domain, 0) == 0;
}

/// The first entry for each allowed domain, among those of the provider's best variant.
Infos allowed_infos(const fi_info& list, const Settings& settings) {
  std::vector<std::string> patterns = uses_sockets(list) ? settings.interfaces : settings.nics;
  if (patterns.empty() || core_name(list) == "shm") {
    patterns = uses_sockets(list) ? preferred_interfaces() : std::vector<std::string>{"*"};
  }
  Infos allowed;
  for (const std::string& pattern : patterns) {
    for (const fi_info* info = &list; info != nullptr; info = info->next) {
      const auto has_same_domain = [&](const fi_info* other) {
        return std::strcmp(other->domain_attr->name, info->domain_attr->name) == 0;
      };
      if (std::strcmp(info->fabric_attr->prov_name, list.fabric_attr->prov_name) == 0 &&
          is_named(*info, pattern) && std::ranges::none_of(allowed, has_same_domain)) {
        allowed.push_back(info);
      }
    }
  }
  return allowed;
}

std::string bus_id_of(const fi_info& info) {
  const fi_bus_attr* const bus = info.nic != nullptr ? info.nic->bus_attr : nullptr;
  if (bus == nullptr || bus->bus_type != FI_BUS_PCI) {
    return pci_bus_id_at(fmt::format("/sys/class/infiniband/{}", info.domain_attr->name));
  }
  const fi_pci_attr& pci = bus->attr.pci;
  return fmt::format("{:04x}:{:02x}:{:02x}.{:x}", pci.domain_id, pci.bus_id, pci.device_id,
                     pci.function_id);
}

/// Interfaces may lead to different networks, so of those every rank takes the first.
const fi_info& nearest_info(const Infos& infos, std::string_view gpu_bus_id, const Log& log) {
  if (infos.size() == 1 || uses_sockets(*infos.front())) {
    return *infos.front();
  }
  std::vector<PciDevice> candidates;
  for (const fi_info* info : infos) {
    candidates.push_back({bus_id_of(*info)});
  }
  return *infos[choose_nearest(gpu_bus_id, candidates, log).front()];
}

/// The kernel's link watch runs at most once a second.
constexpr Duration kComingUpTime = std::chrono::seconds(2);
constexpr Duration kInterfacePollPeriod = std::chrono::milliseconds(20);

/// IFF_LOWER_UP, whose header cannot be included beside net/if.h everywhere.
constexpr unsigned kHasCarrier = 1U << 16;

bool is_any_coming_up() noexcept {
  ifaddrs* all = nullptr;
  if (::getifaddrs(&all) != 0) {
    return false;
  }
  bool found = false;
  for (const ifaddrs* each = all; each != nullptr; each = each->ifa_next) {
    const int family = each->ifa_addr != nullptr ? each->ifa_addr->sa_family : AF_UNSPEC;
    found |= (family == AF_INET || family == AF_INET6) &&
             (each->ifa_flags & (IFF_UP | kHasCarrier | IFF_RUNNING)) == (IFF_UP | kHasCarrier);
  }
  ::freeifaddrs(all);
  return found;
}

/// Waits a limited time for interfaces that have a carrier but are not yet marked as running.
/// libfabric lists only those that are, and the kernel may take a second to mark one.
void await_interfaces() {
  for (const Deadline deadline(kComingUpTime); is_any_coming_up() && !deadline.passed();) {
    std::this_thread::sleep_for(kInterfacePollPeriod);
  }
}

}  // namespace

std::string_view core_name(const fi_info& info) noexcept {
  const std::string_view name = info.fabric_attr->prov_name;
  return name.substr(0, name.find(';'));
}

bool uses_sockets(const fi_info& info) noexcept {
  const std::string_view name = core_name(info);
  return name == "tcp" || name == "net" || name == "udp" || name == "sockets";
}

Owned<fi_info> find_for_frames(const Settings& settings, std::string_view gpu_bus_id) {
  std::vector<std::string> providers = providers_to_try(settings);
  std::string left_out;
  for (const std::string& provider : providers) {
    const Owned<fi_info> hints = make_hints(provider, FI_MSG);
    hints->domain_attr->threading = FI_THREAD_DOMAIN;  // Each link has its own, and needs no locks.
    hints->ep_attr->max_msg_size = kBufferBytes;
    hints->tx_attr->msg_order = FI_ORDER_SAS;
    hints->rx_attr->msg_order = FI_ORDER_SAS;
    Owned<fi_info> list = list_infos(*hints);
    if (list && uses_sockets(*list)) {  // An interface may have come up since, or be about to.
      await_interfaces();
      list = list_infos(*hints);
    }
    if (!list) {
      continue;
    }
    if (const Infos infos = allowed_infos(*list, settings); !infos.empty()) {
      return copy_of(&nearest_info(infos, gpu_bus_id, Log(settings.log)));
    }
    left_out += fmt::format("; {} leaves out {}'s {}",
                            uses_sockets(*list) ? "WARPLINE_INTERFACE" : "WARPLINE_NIC",
                            core_name(*list), list->domain_attr->name);
  }
  std::erase(providers, "");
  throw Error(WPL_ERR_UNSUPPORTED,
              "libfabric has no reliable datagram endpoint from {}{}; see WARPLINE_OFI_PROVIDER, "
              "and fi_info -t FI_EP_RDM",
              fmt::join(providers, ", "), left_out);
}

Owned<fi_info> find_for_transfers(const fi_info& frames, bool with_gpu_memory) {
  const char* const provider = frames.fabric_attr->prov_name;
  // Peers on these providers use process_vm_writev, which goes on after our endpoint is closed.
  if (core_name(frames) == "shm" || core_name(frames) == "sm2") {
    throw Error(WPL_ERR_UNSUPPORTED, "libfabric's {} provider cannot stop a transfer", provider);
  }
  // The progress thread opens and closes endpoints, and a stream may be waiting for it.
  if (with_gpu_memory && std::string_view(provider).ends_with("ofi_rxm")) {
    throw Error(WPL_ERR_UNSUPPORTED, "with FI_HMEM, libfabric's {} calls CUDA for its own buffers",
                provider);
  }
  const Owned<fi_info> hints = make_hints(provider, FI_RMA | (with_gpu_memory ? FI_HMEM : 0));
  hints->addr_format = frames.addr_format;
  hints->domain_attr->threading = FI_THREAD_SAFE;
  hints->tx_attr->op_flags = FI_DELIVERY_COMPLETE;
  const Owned<fi_info> list = list_infos(*hints);
  for (const fi_info* info = list.get(); info != nullptr; info = info->next) {
    if (std::strcmp(info->domain_attr->name, frames.domain_attr->name) == 0 &&
        std::strcmp(info->fabric_attr->name, frames.fabric_attr->name) == 0) {
      return copy_of(info);
    }
  }
  throw Error(WPL_ERR_UNSUPPORTED, "libfabric's {} provider has no {}", provider,
              with_gpu_memory ? "FI_HMEM" : "FI_RMA with FI_DELIVERY_COMPLETE");
}

}  // namespace wpl::ofi
